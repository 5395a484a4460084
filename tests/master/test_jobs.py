"""Batch jobs on a real master, through cakectl."""

import json

import httpx
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from cake.ctl.client import Client
from cake.service.errors import CommandError
from tests.daemons import Site, eventually


@pytest.fixture(scope="module")
def master(tiny):
    with Site() as site:
        yield site.master(tiny, "--dtype=float32", "--context=2048").healthy()


def request(name, model="m", url="/v1/completions", **body):
    body = {"model": str(model), "max_tokens": 4, "temperature": 0, "ignore_eos": True} | body
    body = body if "messages" in body else {"prompt": f"Story {name}"} | body
    return {"custom_id": str(name), "method": "POST", "url": url, "body": body}


@pytest.fixture
def submit(master, tmp_path):
    def submit(requests, *options):
        path = tmp_path / "mes requêtes.jsonl"
        path.write_text("".join(f"{json.dumps(one)}\r\n\r\n" for one in requests), "utf-8-sig")
        result = master.ctl("submit", path, "--json", *options)
        return json.loads(result.stdout)["id"] if result.returncode == 0 else result.stderr

    return submit


def job(master, id, wait=False):
    return Client(master.socket).ask("job", id=id, wait=wait)


def results(master, id):
    data = b"".join(Client(master.socket).replies("job_results", id=id))
    return [json.loads(line) for line in data.splitlines()]


def loaded(master):
    return [model["id"] for model in master.status()["models"]]


def test_results_are_what_http_gives_and_a_bad_request_fails_alone(master, submit, tmp_path):
    chat = {"url": "/v1/chat/completions", "messages": [{"role": "user", "content": "Hi"}]}
    requests = [request("a", stream=True), request("long", prompt=[1] * 3000), request("é", **chat)]
    id = submit([request("skipped"), *requests], "--array=2-4", "--name=night\x1b[2J")
    shown = master.ctl("job", str(id), "--wait", "--output", tmp_path / "out")
    assert (shown.returncode, "3 of 3 done, 1 failed" in shown.stdout) == (0, True)
    listed = master.ctl("jobs").stdout
    assert "night" in listed
    assert "\x1b" not in listed + shown.stdout
    lines = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    assert [(line["custom_id"], line["error"]) for line in lines] == [
        (name, None) for name in ("a", "long", "é")
    ]
    assert all(line["id"].startswith("batch_req_") for line in lines)
    for line, sent, shape in zip(lines, requests, (Completion, None, ChatCompletion), strict=True):
        direct = httpx.post(master.url + sent["url"], json=sent["body"] | {"stream": False})
        response = line["response"]
        assert response.keys() == {"status_code", "request_id", "body"}
        assert response["status_code"] == direct.status_code == (200 if shape else 400)
        key = "choices" if shape else "error"
        assert response["body"][key] == direct.json()[key]
        assert not shape or shape.model_validate(response["body"])
    assert loaded(master) == ["m"]

    assert master.ctl("job", str(id), "--delete").returncode == 0
    with pytest.raises(CommandError, match="there is no job"):
        job(master, id)


def test_nothing_of_a_bad_file_runs(master, submit):
    before = Client(master.socket).ask("jobs")
    requests = [request(n) for n in range(1500)]
    assert "line 3001: custom_id '7' repeats line 15" in submit([*requests, request(7)])
    assert "holds no requests" in submit([])
    assert "already loaded with no CPU request" in submit([request(1)], "--cpus=1")
    assert "no node could ever meet" in submit([request(1)], "--cpus=100000")
    assert Client(master.socket).ask("jobs") == before


def test_a_job_loads_its_model_and_the_last_one_unloads_it(master, submit, tiny):
    first = submit([request(n, tiny, max_tokens=2000) for n in range(200)], "--pin")
    second = submit([request(1, tiny)])
    eventually(lambda: job(master, first)["state"] == "running")
    assert job(master, first)["cpu_request"] == "shared [pin]"
    assert job(master, second)["state"] == "queued"
    with pytest.raises(CommandError, match=f"job {first} is using"):
        Client(master.socket).ask("unload", id=str(tiny))
    with pytest.raises(CommandError, match="has not ended"):
        Client(master.socket).ask("job_delete", id=first)
    assert master.ctl("cancel", str(first)).returncode == 0
    assert job(master, second, wait=True)["state"] == "completed"
    assert loaded(master) == ["m"]
    assert master.ctl("job", str(first), "--wait").returncode == 1


def test_a_job_shows_the_cpus_that_it_waits_for_and_gets(master, submit, tiny):
    id = submit([request(1, tiny)], "--cpus=all")
    eventually(lambda: "m keeps at least 1" in job(master, id)["waiting_for"])
    assert httpx.get(f"{master.url}/health").status_code == 200
    Client(master.socket).ask("unload", id="m")
    try:
        done = job(master, id, wait=True)
        assert (done["state"], list(done["cpus"]), loaded(master)) == ("completed", ["master"], [])
    finally:
        Client(master.socket).ask("load", id="m", source=str(tiny))


def test_a_job_whose_model_cannot_be_read_fails_with_the_reason(master, submit, tmp_path):
    (tmp_path / "empty").mkdir()
    done = job(master, submit([request(1, tmp_path / "empty")]), wait=True)
    assert (done["state"], "empty" in done["error"], loaded(master)) == ("failed", True, ["m"])


def test_a_job_fills_the_pipeline_and_yields_to_a_client(master, submit):
    id = submit([request(n, max_tokens=2000) for n in range(300)])
    eventually(lambda: master.model()["running"] >= 8)
    assert master.complete(max_tokens=20)
    assert job(master, id)["done"] == 0
    Client(master.socket).ask("cancel", id=id)
    eventually(lambda: master.model()["running"] + master.model()["waiting"] == 0)


def test_each_line_has_one_result_after_the_master_is_killed(master, submit):
    id = submit([request(n, max_tokens=8) for n in range(600)])
    early = eventually(lambda: results(master, id))
    master.process.kill()
    master.process.wait()
    master.start()
    assert eventually(lambda: job(master, id))["done"] < 600
    done, lines = job(master, id, wait=True), results(master, id)
    assert (done["state"], done["done"], done["failed"]) == ("completed", 600, 0)
    assert [line["custom_id"] for line in lines] == [str(n) for n in range(600)]
    assert all(line in lines for line in early)
