"""A model and its draft model on two real workers: what crosses the ring, and what is counted."""

import json
import os

import pytest
import transformers

from tests.daemons import Site, eventually
from tests.families import random_model, save_bare
from tests.models import VOCABULARY, save

FORMAT = {
    "type": "json_schema",
    "json_schema": {
        "name": "weather",
        "schema": {"type": "array", "items": {"enum": ["rain", "snow"]}, "maxItems": 5},
    },
}
# Makes a worker's stages behave like a card's: with a note, and with a fault when it is told to.
FAULTY = """
import pathlib, sys
if "cake.worker.stage" in sys.orig_argv:
    from cake.worker import compute
    def step(self, step, works=compute.Runner.compute):
        if (fault := pathlib.Path(__file__).with_name("fault")).exists():
            fault.unlink()
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return works(self, step)
    compute.Runner.compute, compute.notes = step, lambda ops: ["attention fell back"]
"""


@pytest.fixture(scope="module")
def daemons(tiny):
    with Site() as site:
        (site.folder / "sitecustomize.py").write_text(FAULTY)
        path = os.pathsep.join(filter(None, [str(site.folder), os.getenv("PYTHONPATH")]))
        workers = [site.worker("a"), site.worker("b", PYTHONPATH=path)]
        options = "--dtype=float32", "--no-local-worker", "--strategy=proportional"
        yield site.master(tiny, *options, f"--draft={tiny}", workers=workers).healthy(), site


@pytest.fixture
def master(daemons):
    return daemons[0]


@pytest.fixture(scope="module")
def expected(tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tiny)
    prompt = tokenizer("Once upon a time", return_tensors="pt")
    ids = model.generate(**prompt, do_sample=False, max_new_tokens=40)
    return tokenizer.decode(ids[0, 4:], skip_special_tokens=True)


def test_a_draft_model_guesses_and_everything_is_counted(master, expected):
    before = master.model()
    assert master.complete(max_tokens=40) == expected
    model = master.model()
    gained = {name: count - before["totals"][name] for name, count in model["totals"].items()}
    assert [gained[name] for name in ("requests", "prompt_tokens", "generated_tokens")] == [
        1,
        4,
        40,
    ]
    assert 0 < gained["accepted_tokens"] <= gained["drafted_tokens"]
    assert model["draft"]["state"] == "ready"
    assert model["kv_tokens_used"] == model["draft"]["kv_tokens_used"] == 0
    first, last = model["stages"]
    assert first["steps"] == last["steps"] > 0
    assert first["bytes_sent"] >= 43 * 48 * 4 > last["bytes_sent"] > 0
    for stage in model["stages"]:
        assert 0 < stage["step_seconds"] < stage["busy_seconds"]
        assert 0 < stage["link_seconds"] < 1
        assert stage["backend"].startswith("numba")
        assert list(stage["notes"]) == ["attention fell back"] * (stage["node"] == "b")


def test_masks_reach_the_last_stage_and_a_faulty_stage_is_named_and_replaced(daemons, expected):
    master, site = daemons

    def weather():
        messages = [{"role": "user", "content": "Weather?"}]
        answer = master.client.chat.completions.create(
            model="m", messages=messages, response_format=FORMAT, seed=1, temperature=1
        )
        return json.loads(answer.choices[0].message.content)

    before = weather()
    assert set(before) <= {"rain", "snow"}
    (site.folder / "fault").touch()
    assert weather() == before
    assert "on b: RuntimeError: CUDA error: an illegal memory access" in master.errors()
    assert master.model()["totals"]["replans"] == 1
    eventually(lambda: master.model()["draft"]["state"] == "ready")
    assert master.complete(max_tokens=40) == expected


def test_a_draft_that_cannot_work_is_refused_by_name(master, tiny, smol, tmp_path):
    foreign = save_bare(random_model("llama"), tmp_path / "foreign")
    recurrent = save(random_model("qwen3_5", vocab_size=VOCABULARY), tmp_path / "recurrent", smol)
    for draft, cause in ((foreign, "another vocabulary"), (recurrent, "recurrent layers")):
        refusal = master.ctl("load", str(tiny), "--draft", str(draft))
        assert refusal.returncode == 1
        assert cause in " ".join(refusal.stderr.split())
