"""What a request asks for must not depend on what else happens to the engine."""

import json
from contextlib import ExitStack, nullcontext
from functools import partial

import numba
import psutil
import pytest
import torch
import transformers
import trio
from tokenizers import Tokenizer

from cake.api.errors import ApiError
from cake.master.drafting import Pair, following
from cake.master.engine import MOST_REQUESTS, Engine
from cake.scheduling.drafts import Lookup, RowCost
from cake.service.tasks import background
from tests.families import random_model
from tests.master.rings import Ring, answer, answers, request, serving
from tests.models import save, tiny_model

FEW = 1024
WARM = {"temperature": 0.9, "top_p": 0.95, "seed": 5}
PENALIZED = WARM | {"repetition_penalty": 1.3, "frequency_penalty": 0.4}
SCHEMA = {
    "type": "object",
    "properties": {
        "words": {
            "type": "array",
            "items": {"enum": ["rain", "snow"]},
            "minItems": 8,
            "maxItems": 10,
        },
        "name": {"type": "string", "maxLength": 12},
    },
    "required": ["words", "name"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    return tmp_path_factory.mktemp("catalog")


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    threads = numba.get_num_threads()
    numba.set_num_threads(1)
    yield
    numba.set_num_threads(threads)


@pytest.fixture(scope="module")
def small(smol, tmp_path_factory):
    """With few tokens, for speed."""
    model = tiny_model(vocab_size=FEW, max_position_embeddings=1024)
    return save(model, tmp_path_factory.mktemp("small"), smol)


@pytest.fixture(scope="module")
def roomy(small, catalog):
    return Ring(small, catalog)


@pytest.fixture(scope="module")
def cramped(small, catalog):
    return Ring(small, catalog, ("float32",) * 2, kv_tokens=256)


class Oracle:
    """Guesses a known text, but for every `spoiled`th token."""

    def __init__(self, text, spoiled):
        self._text = [7 if place % spoiled == 0 else token for place, token in enumerate(text)]

    def prepare(self, tokens, most):
        return True

    def propose(self, tokens, draft, most, sure):
        return self._text[len(tokens) + len(draft) :][:most]

    def learn(self, right):
        pass


def guessing(texts, spoiled):
    engine = Engine()
    engine.guessers = lambda asked: nullcontext(Oracle(texts[asked.prompt[0]], spoiled))
    return engine


async def one_by_one(ring, requests, engine=None):
    async with serving(engine or Engine(), ring) as engine:
        return [await answer(engine, asked) for asked in requests]


async def disturbed(engine, rings, requests):
    """All at once, on a ring that is too small for them, and is lost every so many steps."""

    async def keep_healing():
        for ring in rings:
            async with serving(engine, ring):
                steps = engine.totals["steps"] + 25
                await engine.changes.until(lambda: engine.totals["steps"] > steps)  # noqa: B023
            engine.count_failure()
        async with serving(engine, rings[0]):
            await trio.sleep_forever()

    async with background() as nursery:
        nursery.start_soon(keep_healing)
        return await answers(engine, requests)


def texts_of(generations):
    return {g.request.prompt[0]: g.request.prompt + g.text for g in generations}


async def test_scores_are_transformers_through_drafts_preemption_and_healing(small, roomy, cramped):
    options = {"sampling": PENALIZED, "logprobs": 3, "prompt_logprobs": True}
    requests = [request(range(n, n + 70 + n), 40, **options) for n in range(20, 24)]
    plain = await one_by_one(roomy, requests)
    engine = guessing(texts_of(plain), 5)
    results = await disturbed(engine, [cramped, roomy], [*requests, requests[0]])
    assert engine.totals["preemptions"] and engine.totals["accepted_tokens"]
    model = transformers.AutoModelForCausalLM.from_pretrained(small).requires_grad_(False)
    for result, alone in zip(results, [*plain, plain[0]], strict=True):
        assert result.text == alone.text
        tokens = result.request.prompt + result.text
        expected = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
        scores = [*result.prompt_logprobs, *result.logprobs]
        for row, token, (logprob, top) in zip(expected, tokens[1:], scores, strict=True):
            assert logprob == pytest.approx(row[token].item(), abs=1e-3)
            assert [value for _, value in top] == pytest.approx(row.topk(3)[0].tolist(), abs=1e-3)
            assert top[0][1] == pytest.approx(row[top[0][0]].item(), abs=1e-3)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe"])
async def test_windows_and_states_survive_preemption_and_healing(smol, catalog, tmp_path, family):
    model = random_model(family, vocab_size=FEW, max_position_embeddings=1024)
    ring = Ring(save(model, tmp_path, smol), catalog, ("float32",) * 2, kv_tokens=320)
    shared, engine = [*range(100, 170)], Engine()
    prompts = [[n] * 3 + shared for n in range(3)] + [[*shared, n] for n in range(3)]
    requests = [request(prompt, 70, sampling=WARM, logprobs=0) for prompt in prompts]
    for result in await disturbed(engine, [ring, ring], requests):
        tokens = torch.tensor([result.request.prompt + result.text])
        expected = model(tokens).logits[0, -71:-1].log_softmax(-1)[range(70), result.text]
        assert [s.logprob for s in result.logprobs] == pytest.approx(expected.tolist(), abs=1e-3)
    assert engine.totals["preemptions"] and engine.totals["cached_tokens"]


async def test_a_prompt_can_be_scored_with_no_answer(roomy):
    asked = request(range(100), 0, prompt_logprobs=True)
    for result in await one_by_one(roomy, [asked, asked]):
        assert (result.text, len(result.prompt_logprobs), result.logprobs) == ([], 99, [])


@pytest.mark.parametrize("sampling", [None, PENALIZED])
async def test_three_stages_and_a_draft_that_is_wrong_at_each_index(roomy, sampling):
    asked = request([9, 8, 7], 30, sampling=sampling)
    (plain,) = await one_by_one(roomy, [asked])
    for spoiled in (1, 2, 3, 5, 7, 8, 9, 10, 12, 17, 99):
        engine = guessing(texts_of([plain]), spoiled)
        assert (await one_by_one(roomy, [asked], engine))[0].text == plain.text
    assert (roomy.deepest, engine.totals["accepted_tokens"]) == (3, 29)


async def test_choices_differ_repeat_and_share_their_prompt(roomy):
    requests = [request(range(200), sampling=WARM, choice=choice) for choice in range(3)]
    async with serving(Engine(), roomy) as engine:
        together = await answers(engine, requests)
    assert sorted(result.cached_tokens for result in together) == [0, 192, 192]
    assert [r.text for r in together] == [r.text for r in await one_by_one(roomy, requests)]
    assert len({tuple(result.text) for result in together}) == 3


async def test_a_bias_forces_and_forbids(roomy):
    (plain,) = await one_by_one(roomy, [request([5], 3)])
    biases = [{77: 100}, {plain.text[0]: -100}]
    forced, spared = await one_by_one(roomy, [request([5], 3, logit_bias=b) for b in biases])
    assert forced.text == [77] * 3
    assert plain.text[0] not in spared.text


async def test_grammars(tiny, catalog, nursery):
    """One test, because the process that follows them takes a second to start."""
    roomy, cramped = Ring(tiny, catalog), Ring(tiny, catalog, ("float32",), kv_tokens=256)
    engine, tokenizer = Engine(), Tokenizer.from_file(str(tiny / "tokenizer.json"))
    before = set(psutil.Process().children())
    with pytest.raises(ApiError, match="no longer loaded"):
        await engine.guides.compile('start: "yes"')
    nursery.start_soon(engine.guides.run, roomy.vocabulary)
    await trio.testing.wait_all_tasks_blocked()
    for lark, cause in [("start: nothing", "nothing"), ('start: %json {"type": "odd"}', "odd")]:
        with pytest.raises(ApiError, match=cause) as refusal:
            await engine.guides.compile(lark)
        assert refusal.value.status == 400
    grammar = await engine.guides.compile(f"start: %json {json.dumps(SCHEMA)}")
    requests = [request(range(n, n + 50), 150, {2}, WARM, grammar=grammar) for n in range(20, 24)]
    requests.append(request(range(30, 80), 40, sampling=WARM))
    plain = await one_by_one(roomy, requests, engine)
    for result in plain[:-1]:
        assert result.text[-1] == 2
        value = json.loads(tokenizer.decode(result.text))
        assert set(value["words"]) <= {"rain", "snow"} and len(value["name"]) <= 12
    expected = [result.text for result in plain]
    for guessers in (
        guessing(texts_of(plain), 11).guessers,
        lambda _: nullcontext(Lookup(RowCost())),
    ):
        engine.guessers, accepted = guessers, engine.totals["accepted_tokens"]
        assert (await one_by_one(roomy, requests[:1], engine))[0].text == expected[0]
        assert [r.text for r in await disturbed(engine, [cramped, roomy], requests)] == expected
        assert engine.totals["accepted_tokens"] > accepted
    assert engine.totals["preemptions"]

    (follower,) = set(psutil.Process().children()) - before
    follower.kill()
    with pytest.raises(ApiError, match="grammars ended"):
        await one_by_one(roomy, requests[:1], engine)
    grammar = await engine.guides.compile('start: "yes"')
    (result,) = await one_by_one(roomy, [request([1], 9, {2}, grammar=grammar)], engine)
    assert tokenizer.decode(result.text) == "yes"


def changed(small, smol, folder, change):
    model = transformers.AutoModelForCausalLM.from_pretrained(small).requires_grad_(False)
    change(model.model)
    return save(model, folder, smol)


@pytest.mark.parametrize("kind", ["alike", "unrelated"])
async def test_a_draft_model_changes_nothing_and_is_used_while_it_helps(
    small, smol, roomy, catalog, tmp_path, kind, monkeypatch, autojump_clock
):
    if kind == "alike":
        changed(small, smol, tmp_path, lambda model: model.layers[1].mlp.up_proj.weight.mul_(0.98))
    else:
        save(tiny_model(seed=1, vocab_size=FEW, max_position_embeddings=1024), tmp_path, smol)
    drafter = Ring(tmp_path, catalog, ("float32",))
    requests = [request(range(40), 150), request(range(9), 150, sampling=WARM)]
    expected = [result.text for result in await one_by_one(roomy, requests)]
    engine, helper = Engine(), Engine()
    pair = Pair(engine, helper, FEW)
    engine.guessers = partial(following, pair)
    drafter.seconds = 0.002
    monkeypatch.setattr(roomy, "seconds", 0.03)
    async with serving(helper, drafter):
        assert [r.text for r in await one_by_one(roomy, requests, engine)] == expected
        if kind == "alike":
            assert engine.totals["accepted_tokens"] > 200 and roomy.deepest > 1
        else:
            assert 0 < helper.totals["generated_tokens"] < 40
        assert [r.text for r in await disturbed(engine, [roomy], requests)] == expected
        assert helper.status()["kv_tokens_used"] == 0
    assert [r.text for r in await one_by_one(roomy, requests, engine)] == expected


async def test_a_draft_model_that_never_answers_is_seldom_waited_for(roomy, autojump_clock):
    engine, helper = Engine(), Engine()
    helper.context = 1024  # as if its ring were up, and frozen
    engine.guessers = partial(following, Pair(engine, helper, FEW))
    (result,) = await one_by_one(roomy, [request(range(9), 200, sampling=WARM)], engine)
    assert len(result.text) == 200
    assert 0 < trio.current_time() < 5 * 0.45


async def test_stages_of_different_precision_work_together(small, catalog, roomy):
    asked = request(range(50), 1, logprobs=1)
    (exact,) = await one_by_one(roomy, [asked])
    (mixed,) = await one_by_one(Ring(small, catalog, ("bfloat16", "float32")), [asked])
    assert mixed.logprobs[0].logprob == pytest.approx(exact.logprobs[0].logprob, abs=0.1)


@pytest.mark.parametrize("layer", [1, 3])
async def test_an_overflow_names_its_stage(small, smol, catalog, tmp_path, layer):
    changed(small, smol, tmp_path, lambda m: m.layers[layer].self_attn.v_proj.weight.mul_(1e5))
    async with serving(Engine(), Ring(tmp_path, catalog, ("float16",) * 4)) as engine:
        with pytest.raises(ApiError, match=f"stage {layer} produced values that are not numbers"):
            await answer(engine, request(range(100)))


async def test_jobs_do_not_use_up_the_queue():
    engine = Engine()
    with ExitStack() as stack:
        for background_ in (True, False):
            asked = request([1], background=background_)
            for _ in range(MOST_REQUESTS):
                stack.enter_context(engine.generate(asked))
            with pytest.raises(ApiError, match="queue is full"):
                stack.enter_context(engine.generate(asked))
    assert (engine.status()["waiting"], engine.status()["background"]) == (0, 0)
