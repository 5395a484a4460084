"""Planning, loading and removing several models with cakectl."""

import json
import os
import pty
import subprocess

import openai
import pytest
import yaml

from tests.daemons import BIN, eventually
from tests.hub import hub
from tests.models import save, tiny_model


def states(master):
    return {model["id"]: model["state"] for model in master.status()["models"]}


def layout(model):
    return [(s["node"], s["first_layer"], s["last_layer"]) for s in model["stages"]]


def test_models_share_memory_fail_apart_and_outlast_the_master(site, tiny):
    master = site.master(None, "--memory=60MiB", "--context=1024", "--kv-tokens=1024").healthy()
    for alias in "ma":
        assert master.ctl("load", tiny, "--alias", alias).stdout == f"{alias} is ready\n"
    answer = master.complete()
    refused = master.ctl("load", tiny, "--alias=b")
    assert (refused.returncode, "short by" in refused.stderr) == (1, True), refused.stderr
    assert "unload it first" in master.ctl("load", tiny, "--alias=a", "--dtype=float32").stderr

    stages = [p for p in master.family()[2:] if p.net_connections("tcp")]
    stages[1].kill()
    assert master.complete() == answer
    eventually(lambda: "model recovering" in master.log_text() and not master.status()["problem"])
    assert stages[0].is_running()

    assert master.ctl("unload", "a").returncode == 0
    assert master.ctl("load", tiny, "--alias=b").returncode == 0
    master.process.kill()
    master.start()
    eventually(lambda: states(master) == {"m": "ready", "b": "ready"})
    assert master.complete() == answer


@pytest.mark.parametrize(("text", "message"), [('{"format": 2}', "newer cake"), ("{", "repair")])
def test_state_that_cannot_be_read_is_left_alone(site, text, message):
    (site.folder / "master").mkdir()
    (path := site.folder / "master/master.json").write_text(text)
    status, errors = site.master(None, "--no-local-worker").refusal()
    assert (status, message in errors, path.read_text()) == (1, True, text)


def test_state_in_format_1_still_opens(site, tiny):
    wanted = {"id": "m", "source": str(tiny), "strategy": "auto", "context": 300, "kv_tokens": None}
    wanted |= {"dtype": "float32", "quantize": None, "draft": "off", "topology_text": None}
    saved = {"format": 1, "models": {"m": wanted}, "layouts": {"auto m": [["local", "cpu", 0, 3]]}}
    (site.folder / "master").mkdir()
    (site.folder / "master/master.json").write_text(json.dumps(saved))
    assert site.master(None).healthy().model()["context"] == 300


def test_pull_models_and_rm(site, tiny, tmp_path):
    with hub({"org/tiny": tiny}, "t") as (url, sent):
        master = site.master(None, HF_ENDPOINT=url, HF_HOME=str(tmp_path), HF_TOKEN="t").healthy()
        with pytest.raises(openai.NotFoundError):
            master.client.completions.create(model="org/tiny", prompt="no download")
        assert sent == []
        reader, terminal = pty.openpty()
        subprocess.run(
            [BIN / "cakectl", "--socket", master.socket, "pull", "org/tiny"],
            stderr=terminal,
            env={"TERM": "xterm"},
            check=True,
        )
        assert "━" in os.read(reader, 4000).decode(errors="ignore")

    def listed():
        return json.loads(master.ctl("models", "--json").stdout)

    size = sum(path.stat().st_size for path in tiny.iterdir())
    assert listed() == [{"id": "org/tiny", "state": "downloaded", "size": size}]
    assert master.ctl("run", "org/tiny", "hi", "--max-tokens=2").returncode == 0
    assert "ready" in master.ctl("models").stdout
    assert "in use" in master.ctl("rm", "org/tiny").stderr
    assert (
        master.ctl("unload", "org/tiny").returncode == master.ctl("rm", "org/tiny").returncode == 0
    )
    assert listed() == []
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size > 1000
    ]
    assert (master.ctl("rm", tiny).returncode, tiny.exists()) == (1, True)


def test_topologies_and_plans(site, tiny, tmp_path):
    a, b = site.worker("a"), site.worker("b")
    workers = {
        "left": {"host": a.address, "layers": ["model.layers.0", "model.layers.2-2"], "tflops": 3},
        "right": {"host": b.address, "layers": ["model.layers.3"], "description": "the attic"},
    }
    (path := tmp_path / "topology.yml").write_text(yaml.safe_dump(workers))
    master = site.master(tiny, "--dtype=float32", "--topology", path, workers=[b]).healthy()
    expected = [("left", 0, 0), ("master", 1, 1), ("left", 2, 2), ("right", 3, 3)]
    assert layout(master.model()) == expected
    answer = master.complete()
    b.stop()
    assert master.complete() == answer
    assert master.ctl("unload", "m").returncode == 0

    b.start()
    assert [node["name"] for node in master.status()["nodes"]] == ["master", "b"]
    eventually(lambda: master.node("b")["state"] == "up")
    arguments = ["plan", tiny, "--strategy=proportional"]
    planned = json.loads(master.ctl(*arguments, "--json", "--output", path).stdout)
    assert len(planned["stages"]) == 2
    assert "predicted: prompt" in master.ctl(*arguments).stdout
    assert (master.status()["models"], b.status()["stages"]) == ([], [])
    assert master.ctl("load", tiny, "--alias=m", "--topology", path).returncode == 0
    assert (layout(master.model()), master.complete()) == (layout(planned), answer)

    path.write_text(f"left: {{host: '{a.address}', layers: [model.layers.0-4]}}")
    assert "'model.layers.0-4'" in master.ctl("plan", tiny, "--topology", path).stderr
    path.write_text(f"left: {{host: '{a.address}', layers: [model.layers.0-3]}}")
    assert layout(json.loads(master.ctl("plan", tiny, "--topology", path, "--json").stdout)) == [
        ("left", 0, 3)
    ]
    assert [node["name"] for node in master.status()["nodes"]] == ["master", "b"]


def test_a_model_whose_file_was_replaced_heals_with_the_new_one(site, smol, tmp_path):
    master = site.master(save(tiny_model(1), tmp_path, smol)).healthy()
    before = master.complete()
    save(tiny_model(2), tmp_path, smol)
    next(p for p in master.family()[2:] if p.net_connections("tcp")).kill()
    eventually(lambda: "changed while" in master.errors())
    assert master.healthy().complete() != before


def test_a_refusal_comes_before_any_transfer_and_its_remedies_work(site, smol):
    workers = [site.worker(name, "--memory=180MiB") for name in "ab"]
    master = site.master(None, "--no-local-worker", workers=workers).healthy()
    refusal = master.ctl("load", smol, "--context=4096").stderr
    assert [node["weight_bytes_received"] for node in master.status()["nodes"]] == [0, 0]
    assert "--quantize q8_0" in refusal, refusal
    context = int(refusal.partition("--context ")[2].split()[0])
    assert master.ctl("plan", smol, f"--context={context + 32}").returncode == 1
    assert master.ctl("load", smol, "--alias=m", f"--context={context}").returncode == 0

    master.complete([50] * (context - 20), max_tokens=20)
    for worker in workers:
        (device,) = worker.status()["nodes"][0]["devices"]
        assert device["held"] < device["memory"] + device["overhead"]

    assert master.ctl("unload", "m").returncode == 0
    assert (
        master.ctl("load", smol, "--alias=m", "--context=4096", "--quantize=q8_0").returncode == 0
    )
    assert master.complete("The capital of France is").startswith(" Paris")
