"""Real cake-node processes, in pairs as under Compose and alone as under systemd."""

import os
import shutil
import socket
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from cake.host.builds import own_build
from tests.daemons import eventually
from tests.machines import NO_CODE, Machine

SEEDED = {"max_tokens": 200, "temperature": 1, "seed": 3}


@pytest.fixture
def machine(site):
    machine = Machine(site.folder)
    site.environment |= machine.environment
    return machine


def image(build):
    return {"program": "cake-node", "CAKE_BUILD": build, "STANDIN_BUILD": build}


def choose(master, node, build):
    assert master.ctl("engine-build", node, build).returncode == 0


def text_of(stream):
    return "".join(chunk.choices[0].text for chunk in stream)


def test_a_worker_switches_drains_and_hears_a_choice_made_while_it_was_away(site, machine, tiny):
    first = site.worker("w", **image("cu13")).healthy()
    second = site.worker("w", port=first.port, **image("cu129"))
    options = "--dtype=float32", "--strategy=proportional"
    master = site.master(tiny, *options, workers=[first]).healthy()
    expected = master.complete(**SEEDED)
    assert (master.node("w")["build"], len(master.model()["stages"])) == ("cu13", 2)
    assert psutil.Process(second.process.pid).memory_info().rss < 50e6

    machine.become({"cu129 basics": NO_CODE})
    waited = master.ctl("engine-build", "w", "cu129", "--wait")
    assert (waited.returncode, "no code" in waited.stderr) == (1, True)
    assert (master.node("w")["build"], master.node("w")["state"]) == ("cu13", "up")

    machine.become()
    choose(master, "w", "cu129")
    while (master.node("w")["build"], len(master.model()["stages"])) != ("cu129", 2):
        assert text_of(master.complete(stream=True, **SEEDED)) == expected
    assert (len(first.family()), master.node("w")["switching"]) == (1, None)

    choose(master, "w", "none")
    eventually(lambda: master.node("w")["state"] == "drained")
    assert [stage["node"] for stage in master.healthy().model()["stages"]] == ["master"]
    assert not first.status()["problem"]

    assert (first.stop(), second.stop()) == (0, 0)
    choose(master, "w", "cu13")
    assert master.node("w")["switching"] == "waiting for the node to connect"
    first.start()
    eventually(lambda: master.node("w")["state"] == "up")
    assert first.status()["nodes"][0]["build_choice"] == "cu13"
    chosen = [entry for entry in master.logs() if entry["event"] == "build chosen"]
    assert [entry["build"] for entry in chosen] == ["cu129", "cu129", "none", "cu13"]
    assert all("cakectl" in entry["by"] for entry in chosen)
    assert "the nodes are: master, w" in master.ctl("engine-build", "x", "auto").stderr


def test_the_masters_node_finishes_its_requests_and_keeps_its_state(site, machine, tiny):
    master = site.master(None, **image("cu13")).healthy()
    site.master(None, port=master.port, **image("cu129"))
    assert master.ctl("load", tiny, "--alias=m").returncode == 0
    stage = next(p for p in master.family() if "cake.worker.stage" in p.cmdline() and _busy(p))
    stage.suspend()  # so that the request is still running when the switch begins
    stream = master.complete(stream=True, max_tokens=300)
    with ThreadPoolExecutor() as pool:
        chunks = pool.submit(list, stream)
        waited = pool.submit(master.ctl, "engine-build", "master", "cu129", "--wait")
        eventually(lambda: "finishing the running requests" in master.log_text())
        stage.resume()
        assert chunks.result()[-1].choices[0].finish_reason == "length"
    assert (waited.result().returncode, master.node("master")["build"]) == (0, "cu129")
    assert master.healthy().complete()
    assert master.node("master")["build_choice"] == "cu129"


def _busy(stage):
    return bool(stage.net_connections("tcp"))


def health_check(daemon):
    environment = daemon.environment | {"CAKE_SOCKET": str(daemon.socket)}
    return subprocess.call([sys.executable, "-m", "cake.ctl.healthcheck"], env=environment)


def test_an_unusable_card_makes_any_daemon_unhealthy_but_the_demo(site, machine, tiny):
    machine.become(nvml="LibraryNotFound")
    worker = site.worker("w", "--device=auto")
    demo = site.master(
        None,
        "--device=auto",
        "--alias=m",
        **image("cu13"),
        CAKE_ROLE="",
        CAKE_CLUSTER_KEY="",
        CAKE_DEMO_MODEL=str(tiny),
    )
    assert "Container Toolkit" in eventually(lambda: worker.status()["notice"])
    assert (worker.ctl("health").returncode, worker.status()["nodes"][0]["devices"]) == (1, [])

    assert demo.healthy().complete()
    assert (health_check(demo), health_check(worker)) == (0, 1)
    assert "Container Toolkit" in demo.logs()[0]["error"]
    assert "NVIDIA card" in demo.ctl("status").stdout.splitlines()[0]


def torch_index(folder, index, cuda):
    """A package index with a torch that is only a version."""
    version, files = f"2.13.0+{index}", folder / index / "torch"
    name, about = f"torch-{version}-py3-none-any.whl", f"torch-{version}.dist-info"
    files.mkdir(parents=True)
    (files / "index.html").write_text(f'<!DOCTYPE html><a href="{name}">{name}</a>')
    contents = {
        "torch/__init__.py": "",
        "torch/version.py": f"cuda = {cuda!r}\n",
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
        "Requires-Dist: sympy\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/RECORD": "",
    }
    with zipfile.ZipFile(files / name, "w") as wheel:
        for path, text in contents.items():
            wheel.writestr(path, text)


@pytest.mark.skipif(own_build() != "cpu", reason="this starts from torch's CPU build")
def test_a_native_node_installs_the_build_that_its_driver_can_run(site, machine):
    no_cuda = "AssertionError: Torch not compiled with CUDA enabled"
    machine.become({"cpu basics": no_cuda}, driver="570.133.07")
    index = site.folder / "index"
    site.environment["PIP_CONFIG_FILE"] = os.devnull
    options = "--device=auto", f"--torch-index={index.as_uri()}"
    worker = site.worker("w", *options, program="cake-node")
    notice = eventually(lambda: worker.status()["notice"])
    assert "driver 570 is too old for CUDA 13" in notice
    assert "cannot install the CUDA 12.9 build" in notice

    torch_index(index, "cu129", "12.9")
    eventually(lambda: worker.status()["nodes"][0]["build"] == "cu129")
    assert "cu129-2.13.0" in worker.family()[1].cmdline()[0]
    assert [path.name[:5] for path in (worker.state / "builds").glob("cu*")] == ["cu129"]

    worker.stop()
    shutil.rmtree(index)
    worker.start()
    eventually(lambda: worker.status()["nodes"][0]["build"] == "cu129")


@pytest.mark.parametrize("program", [None, "cake-node"])
def test_systemd_is_told_of_readiness_life_and_the_end(site, program):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{site.folder}")
        systemd.settimeout(60)
        worker = site.worker("w", program=program, NOTIFY_SOCKET=f"@{site.folder}")
        while (told := systemd.recv(4096)) != b"READY=1\nWATCHDOG=1\nSTATUS=healthy":
            assert told.startswith(b"READY=1\nWATCHDOG=1\nSTATUS=the worker is ")
        assert worker.stop() == 0
        while systemd.recv(4096) != b"STOPPING=1":
            pass


def test_cake_node_ends_as_its_daemon_does(site):
    status, errors = site.worker("w", program="cake-node", CAKE_CLUSTER_KEY="").refusal()
    assert (status, "cakectl keygen" in errors) == (2, True)
    unnamed = site.worker("x", program="cake-node", CAKE_ROLE="")
    assert (unnamed.process.wait(60), "master or worker" in unnamed.log_text()) == (2, True)
