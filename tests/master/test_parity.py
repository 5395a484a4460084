"""SmolLM2-135M-Instruct through real processes, against transformers."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers

from cake.checkpoint.catalog import open_checkpoint
from tests.daemons import Site
from tests.models import SMOL

TOKENS = 12
OVERHEAD = 420 << 20  # as docs/performance.md states
QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about snow.",
    "Explain gravity to a child.",
    "def fibonacci(n):",
    "List three primary colours.",
    "Übersetze: guten Morgen 🍰",
    "Summarise this. " + "The river rose in the night, and the mill stood still. " * 12,
    "Say hi.",
]


@pytest.fixture(scope="module")
def expected(smol, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # more would only wait for each other on a busy machine
    model = transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    tokenizer, answers = transformers.PreTrainedTokenizerFast.from_pretrained(smol), []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        length = prompt["input_ids"].shape[1]
        ids = model.generate(**prompt, do_sample=False, max_new_tokens=TOKENS)[0, length:]
        finish = "stop" if ids[-1] == tokenizer.eos_token_id else "length"
        answers.append((tokenizer.decode(ids, skip_special_tokens=True), finish, length, len(ids)))
    return answers


@pytest.fixture(scope="module")
def one(smol):
    with Site() as site:
        yield site.master(SMOL, "--dtype=float32", "--draft=off").healthy()


@pytest.fixture(scope="module")
def three(smol):
    with Site() as site:
        workers = [
            site.worker(name, "--cpus=1", HF_HOME="/nonexistent").healthy() for name in "abc"
        ]
        master = site.master(
            SMOL, "--dtype=float32", "--no-local-worker", "--strategy=proportional", workers=workers
        )
        yield master.healthy(), workers


def ask(master, question):
    messages = [{"role": "user", "content": question}]
    with master.client.chat.completions.stream(
        model="m",
        messages=messages,
        temperature=0,
        max_tokens=TOKENS,
        stream_options={"include_usage": True},
    ) as stream:
        stream.until_done()
        answer = stream.current_completion_snapshot
    choice, usage = answer.choices[0], answer.usage
    return (
        choice.message.content,
        choice.finish_reason,
        usage.prompt_tokens,
        usage.completion_tokens,
    )


def assert_parity(master, expected):
    assert [ask(master, question) for question in QUESTIONS] == expected
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda question: ask(master, question), QUESTIONS)) == expected


def test_one_stage(one, expected):
    assert_parity(one, expected)
    assert one.node("master")["weight_bytes_received"] == 0
    assert not (one.state / "weights").exists()


def test_three_stages(three, expected):
    master, _ = three
    assert sorted(stage["node"] for stage in master.model()["stages"]) == ["a", "b", "c"]
    assert_parity(master, expected)


def test_each_worker_gets_and_holds_only_its_share(three):
    master, workers = three
    checkpoint, _ = open_checkpoint(SMOL, master.state / "catalog", print)
    spec, model = checkpoint.spec, master.model()
    for worker, stage in zip(
        workers, sorted(model["stages"], key=lambda s: s["node"]), strict=True
    ):
        layers = range(stage["first_layer"], stage["last_layer"] + 1)
        share = sum(checkpoint.tensors[name].size for name in spec.shapes(layers))
        kv = model["kv_tokens_touched"] * len(layers) * 2 * spec.key_heads * spec.head_size * 4
        assert master.node(worker.name)["weight_bytes_received"] == share
        assert sum(p.memory_info().rss for p in worker.family()) < 1.15 * share + kv + OVERHEAD


def test_logs_show_each_phase_as_json_and_hold_no_secret_or_prompt(three):
    master, workers = three
    ask(master, "My password is swordfish.")
    for daemon in (master, *workers):
        assert {"checking", "fetching", "loading", "ready"} <= {e["event"] for e in daemon.logs()}
        assert "swordfish" not in daemon.log_text()
        assert daemon.environment["CAKE_CLUSTER_KEY"] not in daemon.log_text()


def test_drafts_and_prefix_hits_change_nothing(one, three):
    prompt, master = "The river rose in the night, and the mill stood still. " * 4, three[0]
    before = master.model()["totals"]
    for options in ({}, {"temperature": 0.8, "seed": 3}):
        expected = one.complete(prompt, max_tokens=24, **options)
        assert master.complete(prompt, max_tokens=24, **options) == expected
    for name in ("accepted_tokens", "cached_tokens"):
        assert master.model()["totals"][name] > before[name]
    assert one.model()["totals"]["drafted_tokens"] == 0
