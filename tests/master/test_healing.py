"""SmolLM2-135M on three hosts in network namespaces, while they fail."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import openai
import pytest

from tests.daemons import eventually

REQUESTS = [{"max_tokens": 100}, {"max_tokens": 100, "temperature": 1, "seed": 11}]


def start(site, lan, home, model, *options, count=3):
    hosts = {name: lan.host() for name in "abc"[:count]}
    workers = {name: site.worker(name, *options, host=host) for name, host in hosts.items()}
    for worker in workers.values():
        worker.healthy()
    master = site.master(
        model, "--dtype=float32", "--no-local-worker", "--strategy=proportional", host=home
    )
    return master.healthy(), workers


def holders(master):
    model = master.model()
    return [stage["node"] for stage in model["stages"]] if model["state"] == "ready" else []


def read(stream):
    pieces = [(time.monotonic(), chunk.choices[0].text) for chunk in stream]
    pause = max(later - earlier for (earlier, _), (later, _) in pairwise(pieces))
    return "".join(text for _, text in pieces), pause


def disturbed(master, fault):
    """The answers, greedy and seeded, when `fault` strikes mid-stream, and the longest pause."""
    streams = [master.complete(stream=True, **request) for request in REQUESTS]
    with ThreadPoolExecutor() as pool:
        results = pool.map(read, streams)
        time.sleep(0.3)
        assert master.model()["running"] == 2
        fault()
        texts, pauses = zip(*results, strict=True)
    return list(texts), max(pauses)


def within(seconds):
    """The bound holds on a machine with cores to spare, and stretches as other tests crowd it."""
    return seconds * max(1, os.getloadavg()[0] / len(os.sched_getaffinity(0)))


def freeze(worker, number=signal.SIGSTOP):
    for process in worker.family():
        process.send_signal(number)


def test_streams_carry_on_through_a_kill_a_freeze_and_a_partition(site, lan, home, smol):
    master, workers = start(site, lan, home, smol)
    expected = [master.complete(**request) for request in REQUESTS]

    middle = workers[holders(master)[1]]
    texts, pause = disturbed(master, middle.process.kill)
    print(f"kill: {pause:.1f} s")
    assert (texts, middle.name in holders(master)) == (expected, False)
    assert pause < within(5)

    middle.start()
    while len(holders(master)) < 3:  # it is given layers again, and no request fails meanwhile
        assert master.complete(**REQUESTS[1]) == expected[1]

    frozen = workers[holders(master)[1]]
    texts, pause = disturbed(master, lambda: freeze(frozen))
    freeze(frozen, signal.SIGCONT)
    print(f"freeze: {pause:.1f} s")
    assert (texts, pause < within(15)) == (expected, True)

    eventually(lambda: len(holders(master)) == 3)
    texts, pause = disturbed(master, lambda: lan.cut(workers[holders(master)[1]].host))
    print(f"partition: {pause:.1f} s")
    assert (texts, pause < within(15)) == (expected, True)


def test_two_workers_that_lose_only_each_other(site, lan, home, smol):
    master, workers = start(site, lan, home, smol, count=2)
    expected = [master.complete(**request) for request in REQUESTS]
    texts, pause = disturbed(master, lambda: lan.separate(*(w.host for w in workers.values())))
    assert (texts, pause < within(15), len(holders(master))) == (expected, True, 1)


def test_a_model_that_needs_all_three_workers(site, lan, home, smol):
    master, workers = start(site, lan, home, smol, "--memory=160MiB")
    assert len(holders(master)) == 3
    assert master.model()["context"] < 8192
    expected = master.complete()

    stream = master.complete(stream=True, max_tokens=900)
    workers["b"].process.kill()
    with pytest.raises(openai.APIError, match="short by"):
        list(stream)
    assert httpx.get(f"{master.url}/health").status_code == 503
    with pytest.raises(openai.InternalServerError, match=r"503.*short by"):
        master.complete()

    workers["b"].start()
    assert master.healthy().complete() == expected


def test_a_master_that_restarts_sends_no_weights_again(site, lan, home, tiny):
    master, workers = start(site, lan, home, tiny, count=2)

    def received():
        return [worker.status()["nodes"][0]["weight_bytes_received"] for worker in workers.values()]

    before, answer = received(), master.complete()
    for number in (signal.SIGTERM, signal.SIGKILL):
        master.process.send_signal(number)
        master.process.wait()
        master.start()
        assert master.healthy().complete() == answer
    options = [
        "--dtype=float32",
        "--no-local-worker",
        "--strategy=proportional",
        f"--state-dir={master.state}",
    ]
    successor = site.master(tiny, *options, host=home, name="successor")
    eventually(lambda: "already serves the master 'master'" in successor.errors())
    master.stop()
    assert successor.healthy().complete() == answer
    assert (received(), len(holders(successor))) == (before, 2)


def test_faults_during_a_slow_load_and_a_prompt(site, lan, home, tiny):
    """The slow link makes a load last three times the silence that ends a session."""
    hosts = {name: lan.host() for name in ("slow", "killed", "frozen")}
    for host in hosts.values():
        lan.switch.run(
            f"tc qdisc add dev {host.port} root tbf rate 3500kbit burst 16kb latency 100ms"
        )
    workers = {name: site.worker(name, host=host) for name, host in hosts.items()}
    for worker in workers.values():
        worker.healthy()
    master = site.master(tiny, "--no-local-worker", "--strategy=proportional", host=home)
    eventually(lambda: any(stage["phase"] == "fetching" for stage in master.model()["stages"]))
    began = time.monotonic()
    workers["killed"].process.kill()
    freeze(workers["frozen"])
    assert master.healthy().complete()
    assert time.monotonic() - began > 18
    assert not [e for e in master.logs() if e["event"] == "worker down" and e["node"] == "slow"]

    expected = master.complete([7] * 8000)
    for number in (signal.SIGSTOP, signal.SIGKILL):  # for the stage alone, not its worker
        stream = master.complete([7] * 8000, stream=True)
        os.kill(workers["slow"].status()["stages"][0]["pid"], number)
        assert "".join(chunk.choices[0].text for chunk in stream) == expected
    assert "frozen" in master.errors()


def test_a_flapping_worker_causes_no_storm_of_plans(site, tiny):
    worker = site.worker("w")
    master = site.master(tiny, "--strategy=proportional", workers=[worker]).healthy()
    for _ in range(4):
        worker.process.kill()
        eventually(lambda: master.node("w")["state"] == "down")
        worker.start()
        eventually(lambda: master.node("w")["state"] == "up")
        time.sleep(1.5)
    assert [entry["event"] for entry in master.logs()].count("planned") == 2
