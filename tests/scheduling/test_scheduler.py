"""The scheduler against a make-believe pipeline that really reads and writes its pages."""

import random
from collections import deque

import pytest

from cake.scheduling.drafts import Lookup, RowCost
from cake.scheduling.pages import Pages
from cake.scheduling.scheduler import Scheduler
from cake.scheduling.sequence import Sequence
from tests.scheduling.pipeline import SIZE, Pipeline, alone, next_token

KINDS = {"full": (0, 0), "windowed": (1, 0), "recurrent": (0, 1), "both": (1, 1)}


def tight_pipeline(rng, windowed, recurrent):
    """With as little memory as is allowed, or a little more."""
    budget = rng.randint(1, 16)
    longest = rng.choice([budget, 2 * budget])
    window = windowed * rng.randint(1, 13)
    window_pages = windowed * (-(-(window + longest) // SIZE) + rng.choice([3, 3, 5, 30]))
    pages = Pages(rng.randint(20, 60), SIZE, window, window_pages, recurrent * rng.randint(2, 9))
    scheduler = Scheduler(pages, rng.randint(1, 4), budget, longest, None, rng.choice([0, 16]))
    return Pipeline(scheduler, window), longest


def new_sequence(rng, earlier, drafts):
    """Often another turn of an earlier one, or the same again."""
    beginnings = [[1], [2] * 9, [1, 2, 3] * 5, *(s.tokens[: rng.randint(1, 45)] for s in earlier)]
    prompt = rng.choice(beginnings) + rng.choices([1, 2, 3], k=rng.choice([0, 1, 5]))
    guesser = Lookup(RowCost()) if drafts and rng.random() < 0.6 else None
    limit = len(prompt) + rng.randint(1, 28)
    return Sequence(prompt, limit, frozenset({0}), guesser, background=rng.random() < 0.3)


@pytest.mark.parametrize("kind", KINDS)
def test_every_sequence_gets_what_it_would_alone(kind):
    totals = []
    for seed in range(150):
        rng, expected = random.Random(seed), {}
        pipeline, longest = tight_pipeline(rng, *KINDS[kind])
        scheduler = pipeline.scheduler
        for event in rng.choices(["add", "send", "receive", "abort"], [3, 12, 9, 1], k=120):
            if event == "add":
                sequence = new_sequence(rng, expected, drafts=not KINDS[kind][1])
                expected[sequence] = alone(sequence.tokens, sequence.limit)
                scheduler.add(sequence)
            elif event == "send":
                assert sum(len(chunk.ids) for chunk in pipeline.send()) <= longest
            elif event == "receive":
                pipeline.receive()
            elif expected:
                scheduler.finish(rng.choice(list(expected)), "aborted")
        pipeline.drain()
        for sequence, tokens in expected.items():
            if sequence.finish == "aborted":
                assert sequence.tokens == tokens[: len(sequence.tokens)], seed
            else:
                assert sequence.tokens == tokens, seed
                assert sequence.finish == ("length" if tokens[-1] else "stop")
        assert not scheduler.running
        totals.append(scheduler.totals)
    assert all(sum(t[name] > 0 for t in totals) > 30 for name in ("preemptions", "cached_tokens"))


@pytest.mark.parametrize("windowed", [0, 1])
def test_a_draft_models_sequence_follows_corrections_and_shares_only_what_is_settled(windowed):
    for seed in range(60):
        rng = random.Random(seed)
        pages = Pages(60, SIZE, 6 * windowed, 9 * windowed)
        pipeline = Pipeline(Scheduler(pages, rng.randint(1, 3), 12), 6 * windowed)
        texts = {Sequence([1, 2, 3], 99): [1, 2, 3] for _ in range(3)}
        for sequence, text in texts.items():
            sequence.follow(text, 4)
            pipeline.scheduler.add(sequence)
        for _ in range(25):
            sequence, text = rng.choice(list(texts.items()))
            text += [*sequence.tokens[len(text) :][: rng.randint(0, 2)], rng.randint(1, 3)]
            sequence.follow(text, len(text) + rng.randint(1, 6))
            for action in rng.choices([pipeline.send, pipeline.receive], k=8):
                action()
        pipeline.drain()
        for sequence in pipeline.scheduler.running:
            ends = range(sequence.settled, len(sequence.tokens))
            assert len(sequence.tokens) >= sequence.horizon
            assert sequence.tokens == texts[sequence] + [
                next_token(sequence.tokens[:end]) for end in ends
            ]


def started(stages, budget, *prompts, pages=None, window=0):
    pipeline = Pipeline(Scheduler(pages or Pages(2000, SIZE), stages, budget), window)
    return pipeline, [add(pipeline, prompt) for prompt in prompts]


def add(pipeline, prompt, answer=300, **options):
    pipeline.scheduler.add(sequence := Sequence(list(prompt), len(prompt) + answer, **options))
    return sequence


def run(pipeline, steps):
    for _ in range(steps):
        pipeline.fill()
        pipeline.receive()


def test_chunks_of_one_prompt_fill_every_stage():
    steps = started(3, 10, [1] * 100)[0].fill()
    assert [(chunk.start, len(chunk.ids)) for (chunk,) in steps] == [
        (start, 10) for start in (0, 10, 20, 30)
    ]


def test_decoding_spreads_evenly_over_the_stages():
    pipeline, _ = started(2, 64, *([n] for n in range(8)))
    run(pipeline, 1)
    assert [len(step) for step in pipeline.fill()] == [4, 4]


@pytest.mark.parametrize("stages", [1, 3])
def test_streams_keep_getting_tokens_while_a_long_prompt_arrives(stages):
    pipeline, streams = started(stages, 16, [1], [2], [3], [4])
    long = add(pipeline, [2] * 600)
    while long.gap > 1:
        before = [len(stream.tokens) for stream in streams]
        run(pipeline, stages + 2)
        assert all(len(s.tokens) > length for s, length in zip(streams, before, strict=True))


def test_a_short_prompt_overtakes_a_long_one_but_cannot_starve_it():
    pipeline, (long,) = started(1, 16, [2] * 800)
    run(pipeline, 2)
    short = [add(pipeline, [3 + n] * 30, answer=1) for n in range(50)]
    run(pipeline, 6)
    assert short[0].finish
    run(pipeline, 20)
    assert long.computed >= 14 * 16


def test_aborting_frees_pages_while_steps_are_in_flight():
    pipeline, (sequence,) = started(2, 8, [1] * 50)
    pipeline.fill()
    pipeline.scheduler.finish(sequence, "aborted")
    assert pipeline.scheduler.pages.full.free == 2000


def test_a_later_prompt_computes_only_what_is_new():
    pipeline, _ = started(1, 64)
    add(pipeline, [7] * 18, answer=1)
    pipeline.drain()
    for prompt in ([7] * 18 + [8], [7] * 16, [8] + [7] * 18):
        add(pipeline, prompt)
    add(pipeline, [7] * 18, reusable=5)
    assert [chunk.start for chunk in pipeline.send()] == [16, 12, 0, 4]


def scarce(kind):
    windowed, recurrent = KINDS[kind]
    pages = Pages(2000, SIZE, 8 * windowed, 24 * windowed, 8 * recurrent)
    return started(2, 16, pages=pages, window=8 * windowed)[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("answer", "answer_kept"), [(50, True), (50, False), (1, True)])
def test_the_next_turn_reuses_its_prefix_after_another_long_request(kind, answer, answer_kept):
    pipeline, prompt = scarce(kind), [*range(10, 211)]
    first = add(pipeline, prompt, answer=answer)
    pipeline.drain()
    add(pipeline, range(500, 900), answer=50)
    pipeline.drain()
    history = first.tokens if answer_kept else prompt[:-2]
    second = add(pipeline, [*history, 7, 7, 7, 7, 7], answer=1)
    pipeline.drain()
    assert second.cached >= len(history) - SIZE


@pytest.mark.parametrize("kind", KINDS)
def test_choices_share_their_prompt(kind):
    pipeline = scarce(kind)
    choices = [add(pipeline, range(10, 211), answer=5) for _ in range(4)]
    pipeline.drain()
    assert min(choice.cached for choice in choices[1:]) >= 201 - 2 * SIZE


@pytest.mark.parametrize("kind", KINDS)
def test_a_shared_system_prompt_is_found_by_the_third_request(kind):
    pipeline = scarce(kind)
    for user in (300, 500, 700):
        last = add(pipeline, [*range(10, 110), *range(user, user + 150)], answer=5)
        pipeline.drain()
    assert last.cached == 100


def test_a_windowed_layer_holds_only_its_window():
    pipeline = scarce("windowed")
    add(pipeline, range(10, 400))
    run(pipeline, 100)
    windowed = pipeline.scheduler.pages.windowed
    assert windowed.total - windowed.free <= 8 // SIZE + 2


def test_background_fills_the_pipeline_and_then_yields():
    pipeline, _ = started(1, 32, pages=Pages(300, SIZE))
    jobs = [add(pipeline, [n] * 30, answer=30, background=True) for n in range(1, 61)]
    run(pipeline, 20)
    assert len(pipeline.scheduler.running) >= 10
    chat = add(pipeline, [99] * 1000, answer=10)  # which needs most of the pages
    run(pipeline, 2 + 1000 // 32 + 10)
    assert chat.finish
    assert pipeline.scheduler.totals["preemptions"]
    pipeline.drain()
    assert all(len(job.tokens) == 60 for job in jobs)


def test_background_takes_only_the_free_rows_beside_a_stream():
    pipeline, _ = started(1, 64, [1])
    for n in range(20):
        add(pipeline, [n] * 30, background=True)
    for _ in range(20):
        assert sum(len(chunk.ids) for chunk in pipeline.send()) == 4
        pipeline.receive()


@pytest.mark.parametrize("wrong", range(25))
def test_three_stages_check_drafts_at_once_and_a_wrong_one_changes_nothing(wrong):
    text = [*range(100, 140), *range(100, 110 + wrong), *range(500, 540)][:80]
    scheduler = Scheduler(Pages(100, SIZE), 3, 64)
    scheduler.add(sequence := Sequence(text[:49], 80, guesser=Lookup(RowCost())))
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


@pytest.mark.parametrize(("allowed", "rows"), [(0, 8), (5, 8), (16, 16)])
def test_a_plan_may_allow_longer_drafts(allowed, rows):
    scheduler = Scheduler(Pages(100, SIZE), 1, 64, draft_rows=allowed)
    scheduler.add(Sequence([*range(100, 140), *range(100, 110)], 80, guesser=Lookup(RowCost())))
    scheduler.schedule()
    scheduler.apply([110])
    assert [chunk.ids for chunk in scheduler.schedule()] == [[*range(110, 110 + rows)]]
