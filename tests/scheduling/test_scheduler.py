"""The scheduler against a make-believe pipeline that really reads and writes its pages."""

from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from cake.scheduling.pages import Pages
from cake.scheduling.scheduler import Scheduler, Sequence

SIZE = 4


def next_token(tokens):
    return hash(tuple(tokens)) % 50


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
        places = [(chunk.sequence.pages[p // SIZE], p % SIZE) for p in range(chunk.end)]
        for position in range(chunk.start, chunk.end):
            self.slots[places[position]] = chunk.sequence.tokens[position]
        return [next_token([self.slots[place] for place in places])] if chunk.samples else []

    def receive(self):
        if self.results:
            self.scheduler.apply(self.results.popleft())

    def fill(self):
        return list(iter(self.send, []))


REQUESTS = st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=20), st.integers(1, 12))
EVENTS = st.one_of(REQUESTS, st.sampled_from(["send", "send", "receive"]), st.integers(0, 9))


@given(st.integers(1, 4), st.integers(1, 16), st.integers(8, 30), st.lists(EVENTS, max_size=80))
def test_every_sequence_gets_what_it_would_alone(stages, budget, pages, events):
    scheduler = Scheduler(Pages(pages, SIZE), stages, budget)
    pipeline, expected = Pipeline(scheduler), {}
    for event in events:
        if isinstance(event, tuple):
            sequence = Sequence(list(event[0]), len(event[0]) + event[1], frozenset({0}))
            expected[sequence] = alone(event[0], sequence.limit)
            scheduler.add(sequence)
        elif event == "send":
            assert sum(chunk.end - chunk.start for chunk in pipeline.send()) <= budget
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
    assert [(chunk.start, chunk.end) for (chunk,) in steps] == [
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
