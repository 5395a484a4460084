"""The scheduler against a make-believe pipeline that really reads and writes its pages."""

from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake.scheduling.drafts import Lookup
from cake.scheduling.pages import Pages
from cake.scheduling.scheduler import Scheduler, Sequence

SIZE = 4


def next_token(tokens):
    """Mostly a cycle, which drafts can guess, but thrown off now and then by any earlier token."""
    whole = hash(tuple(tokens))
    return whole % 5 if whole % 11 == 0 else tokens[-1] % 3 + 1


def alone(prompt, limit):
    tokens = list(prompt)
    while len(tokens) < limit and (len(tokens) == len(prompt) or tokens[-1] != 0):
        tokens.append(next_token(tokens))
    return tokens


class Pipeline:
    def __init__(self, scheduler):
        self.scheduler, self.slots, self.results = scheduler, {}, deque()

    def send(self):
        if step := self.scheduler.schedule():
            self.results.append([token for chunk in step for token in self._run(chunk)])
        return step

    def _run(self, chunk):
        end, pages = chunk.start + len(chunk.ids), chunk.sequence.table.pages
        places = [(pages[position // SIZE], position % SIZE) for position in range(end)]
        self.slots |= dict(zip(places[chunk.start :], chunk.ids, strict=True))
        seen = [self.slots[place] for place in places]
        return [next_token(seen[: end - back]) for back in reversed(range(chunk.samples))]

    def receive(self):
        if self.results:
            self.scheduler.apply(self.results.popleft())

    def fill(self):
        return list(iter(self.send, []))


BEGINNINGS = st.sampled_from([[1], [2] * 9, [1, 2, 3] * 5])
PROMPTS = st.builds(list.__add__, BEGINNINGS, st.lists(st.integers(1, 3), max_size=5))
REQUESTS = st.tuples(PROMPTS, st.integers(1, 28), st.booleans())
EVENTS = st.one_of(REQUESTS, st.sampled_from(["send", "send", "receive"]), st.integers(0, 9))


@settings(max_examples=300)
@given(st.integers(1, 4), st.integers(1, 16), st.integers(12, 40), st.lists(EVENTS, max_size=80))
def test_every_sequence_gets_what_it_would_alone(stages, budget, pages, events):
    scheduler = Scheduler(Pages(pages, SIZE), stages, budget)
    pipeline, expected = Pipeline(scheduler), {}
    for event in events:
        if isinstance(event, tuple):
            sequence = Sequence(list(event[0]), len(event[0]) + event[1], frozenset({0}))
            sequence.lookup = Lookup() if event[2] else None
            expected[sequence] = alone(event[0], sequence.limit)
            scheduler.add(sequence)
        elif event == "send":
            assert sum(len(chunk.ids) for chunk in pipeline.send()) <= budget
        elif event == "receive":
            pipeline.receive()
        elif event < len(expected):
            scheduler.finish(list(expected)[event], "aborted")
    while pipeline.send() or pipeline.results:
        pipeline.receive()
    for sequence, tokens in expected.items():
        if sequence.finish == "aborted":
            assert sequence.tokens == tokens[: len(sequence.tokens)]
        else:
            assert (sequence.tokens, sequence.finish) == (
                tokens,
                "length" if tokens[-1] else "stop",
            )
    assert scheduler.pages.free == pages


def started(stages, budget, *prompts):
    scheduler = Scheduler(Pages(1000, SIZE), stages, budget)
    for prompt in prompts:
        scheduler.add(Sequence(prompt, 1000))
    return Pipeline(scheduler)


def test_chunks_of_one_prompt_fill_every_stage():
    steps = started(3, 10, [1] * 100).fill()
    assert [(chunk.start, chunk.start + len(chunk.ids)) for (chunk,) in steps] == [
        (0, 10),
        (10, 20),
        (20, 30),
        (30, 40),
    ]


def test_decoding_spreads_evenly_over_the_stages():
    pipeline = started(2, 64, *([n] for n in range(8)))
    pipeline.fill()
    pipeline.receive()
    assert [len(step) for step in pipeline.fill()] == [4, 4]


def test_a_running_stream_gets_a_token_in_each_step_of_a_long_prompt():
    pipeline = started(1, 16, [1], [2] * 200)
    stream = pipeline.scheduler.waiting[0]
    for _ in range(10):
        pipeline.send()
        pipeline.receive()
    assert len(stream.tokens) == 11


def test_aborting_frees_pages_while_steps_are_in_flight():
    pipeline = started(2, 8, [1] * 50)
    pipeline.fill()
    pipeline.scheduler.finish(pipeline.scheduler.running[0], "aborted")
    assert pipeline.scheduler.pages.free == 1000


def test_a_later_prompt_computes_only_what_is_new():
    pipeline = started(1, 64, [7] * 18)
    pipeline.fill()
    pipeline.scheduler.finish(pipeline.scheduler.running[0], "aborted")
    pipeline.receive()
    for prompt in ([7] * 18 + [8], [7] * 16, [8] + [7] * 18):
        pipeline.scheduler.add(Sequence(prompt, 99))
    assert [(chunk.start, chunk.sequence.cached) for chunk in pipeline.send()] == [
        (16, 16),
        (12, 12),
        (0, 0),
    ]


@pytest.mark.parametrize("wrong", range(25))
def test_three_stages_check_drafts_at_once_and_a_wrong_one_changes_nothing(wrong):
    text = [*range(100, 140), *range(100, 110 + wrong), *range(500, 540)][:80]
    scheduler = Scheduler(Pages(100, SIZE), 3, 64)
    scheduler.add(sequence := Sequence(text[:49], 80, lookup=Lookup()))
    results, deepest = deque(), 0
    while not sequence.finish:
        for (chunk,) in iter(scheduler.schedule, []):
            end = chunk.start + len(chunk.ids)
            seen = (sequence.tokens + sequence.draft)[:end]
            positions = range(end - chunk.samples + 1, end + 1)
            results.append([text[p] if seen[:p] == text[:p] else 999 for p in positions])
        deepest = max(deepest, len(results))
        scheduler.apply(results.popleft())
    assert (sequence.tokens, deepest) == (text, 3)
