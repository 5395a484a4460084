"""Real daemons on a made-up machine with two simulated cards, one of which cannot run Triton."""

import os
from pathlib import Path

import pytest
import torch
import transformers

from tests.machines import Machine

pytestmark = pytest.mark.triton

PROMPT = [9, 1200, 33]


def test_two_cards_and_the_cpu_share_a_model_and_heal_after_a_fault(site, tiny):
    machine = Machine(site.folder)
    machine.become({"GPU-1 compiler": "Failed to find C compiler"}, cards=["Card A", "Card B"])
    paths = [str(Path(__file__).with_name("standin")), os.environ.get("PYTHONPATH", "")]
    site.environment |= machine.environment | {"PYTHONPATH": os.pathsep.join(paths)}
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    ids = model.generate(torch.tensor([PROMPT]), max_new_tokens=4, do_sample=False)[0, 3:]
    expected = transformers.AutoTokenizer.from_pretrained(tiny).decode(ids)

    # After its scratch memory, a card has room for one layer's KV, and the CPU for two of the four.
    sizes = "--memory=640MiB", "--kv-tokens=450560", "--dtype=float32"
    master = site.master(tiny, "--device=auto", "--draft=off", *sizes).healthy()
    stages = master.model()["stages"]
    found = {stage["device"]: (stage["backend"].split(",")[0], stage["notes"]) for stage in stages}
    assert found == {"cuda:0": ("triton", []), "cuda:1": ("torch", []), "cpu": ("numba", [])}
    assert master.complete(PROMPT, max_tokens=4) == expected

    (site.folder / "GPU-1").touch()
    assert master.complete(PROMPT, max_tokens=4) == expected
    assert "illegal memory access" in master.log_text()
    assert len(master.healthy().model()["stages"]) == 3
