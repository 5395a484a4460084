"""Starting, stopping and losing daemons."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from tests.daemons import eventually, is_alive


def text_of(stream):
    return "".join(chunk.choices[0].text for chunk in stream)


def test_sigterm_lets_a_short_answer_finish_and_ends_a_long_one_with_an_error(site, smol):
    master = site.master(smol).healthy()
    short, long = (master.complete(stream=True, max_tokens=count) for count in (60, 8000))
    family = master.family()
    with ThreadPoolExecutor() as pool:
        cut_off = pool.submit(text_of, long)
        master.process.terminate()
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            master.complete()
        assert master.process.wait(10) == 0
        assert "shutting down" in str(cut_off.exception())
    assert len(family) >= 3
    assert not any(map(is_alive, family))
    assert not master.socket.exists()


def test_a_stopping_worker_finishes_what_is_running(site, tiny):
    worker = site.worker("w")
    master = site.master(tiny, "--no-local-worker", workers=[worker]).healthy()
    stage, family = psutil.Process(worker.status()["stages"][0]["pid"]), worker.family()
    stage.suspend()  # so that the request is still running when the worker is told to stop
    stream = master.complete(stream=True, max_tokens=50)
    eventually(lambda: master.model()["running"])
    worker.process.terminate()
    eventually(lambda: master.node("w")["state"] == "draining")
    stage.resume()
    assert worker.process.wait(10) == 0
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert not any(map(is_alive, family))
    eventually(lambda: httpx.get(f"{master.url}/health").status_code == 503)


def test_children_die_with_a_killed_master_and_its_socket_is_taken_over(site, tiny):
    master = site.master(tiny).healthy()
    family = master.family()
    master.process.kill()
    eventually(lambda: not any(map(is_alive, family)), 10)
    master.start()
    assert master.healthy().complete()


def test_a_stream_survives_a_killed_stage_and_a_killed_worker(site, tiny):
    worker = site.worker("w")
    master = site.master(
        tiny, "--dtype=float32", "--strategy=proportional", workers=[worker]
    ).healthy()
    options = {"max_tokens": 1000, "temperature": 1, "seed": 5}
    expected = master.complete(**options)
    for pid in (lambda: worker.status()["stages"][0]["pid"], lambda: worker.process.pid):
        victim, stream = pid(), master.complete(stream=True, **options)
        first = next(stream).choices[0].text
        os.kill(victim, signal.SIGKILL)
        assert first + text_of(stream) == expected
    assert [stage["node"] for stage in master.model()["stages"]] == ["master"]


def test_a_stream_that_cannot_go_on_ends_with_an_error(site, tiny):
    worker = site.worker("w")
    master = site.master(tiny, "--no-local-worker", workers=[worker]).healthy()
    stream = master.complete(stream=True, max_tokens=8000)
    worker.process.kill()
    with pytest.raises(openai.APIError, match="no worker is up"):
        text_of(stream)


def test_the_plan_waits_for_a_late_worker_but_not_for_ever(site, tiny):
    late = site.worker("late").healthy()
    late.stop()
    master = site.master(tiny, "--strategy=proportional", workers=[late])
    eventually(
        lambda: (
            master.node("master")["state"] == "up"
            and master.model()["state"] == "waiting for workers"
        )
    )
    late.start()
    assert len(master.healthy().model()["stages"]) == 2
    master.stop()
    late.stop()
    assert (
        len(site.master(tiny, "--worker-wait=1", workers=[late]).healthy().model()["stages"]) == 1
    )


def test_what_stops_a_daemon_from_starting(site, tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        cases = [
            (site.worker("a", port=port), 1, "Address already in use; choose another --listen"),
            (site.master(None, name="b", port=port), 1, "choose another --api"),
            (site.worker("c", CAKE_CLUSTER_KEY=""), 2, "cakectl keygen"),
            (
                site.master(None, "--workers=127.0.0.1:1", name="d", CAKE_CLUSTER_KEY=""),
                2,
                "cakectl keygen",
            ),
            (site.master("/no/such/model", name="e"), 1, "cannot serve /no/such/model"),
            (site.master(tiny, "--context=9000", name="f"), 1, "limit of 8192"),
            (site.worker("g", "--device=cuda:99"), 1, "cuda:99 is not on this machine"),
            (site.worker("h", "--nmae=x"), 2, "did you mean '--name'"),
        ]
        for daemon, expected, message in cases:
            status, errors = daemon.refusal()
            assert (status, message in errors) == (expected, True), errors


def test_a_host_name_that_cannot_be_encoded_is_only_that_nodes_error(site):
    master = site.master(None, "--no-local-worker", "--workers=büro_pc:10128")
    assert "not a host name" in eventually(lambda: master.status()["nodes"][0]["error"])


def test_with_no_key_everything_listens_on_loopback(site, tiny):
    master = site.master(tiny, "--listen=0.0.0.0:0", CAKE_CLUSTER_KEY="").healthy()
    connections = [c for process in master.family() for c in process.net_connections("inet")]
    assert {connection.laddr.ip for connection in connections} == {"127.0.0.1"}
