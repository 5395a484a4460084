"""Both images under a real Docker engine, in a network namespace. `make test-compose` runs this."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import pytest

from tests.daemons import eventually
from tests.deploy import supplies
from tests.lan import open_lan
from tests.machines import NO_CODE, STANDINS, Machine
from tests.models import SMOL

pytestmark = pytest.mark.timeout(3600)

_DOCKERD = """
mount -t tmpfs tmpfs /run
exec dockerd -H "unix://$0/docker.sock" --data-root "$0/data" --exec-root /run/docker \\
    --pidfile "$0/pid" --iptables=false --bridge=none --ip-forward=false
"""


class Stack:
    """One machine's checkout and its Compose project."""

    def __init__(self, engine, name):
        self.folder = supplies.checkout(engine.folder / name)
        self.environment = engine.environment | {"COMPOSE_PROJECT_NAME": name}
        self._engine = engine

    def run(self, *command, check=True, **environment):
        done = subprocess.run(
            [*self._engine.host.prefix, *command],
            cwd=self.folder,
            env=self.environment | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert not (check and done.returncode), done.stdout + done.stderr + self.logs()
        return done.stdout

    def compose(self, *arguments, **options):
        return self.run("docker", "compose", *arguments, **options)

    def logs(self):
        return self.compose("logs", "--no-log-prefix", check=False)

    def status(self):
        return json.loads(self.run("scripts/cakectl", "status", "--json", check=False) or "{}")

    def containers(self):
        lines = self.compose("ps", "--format=json").splitlines()
        return {(found := json.loads(line))["Service"]: found for line in lines}

    def give_model(self, snapshot):
        """The namespace cannot reach the hub, so the volume gets what a download would leave."""
        self.compose("create")
        volume = f"{self.environment['COMPOSE_PROJECT_NAME']}_models"
        place = self.run("docker", "volume", "inspect", "--format={{.Mountpoint}}", volume).strip()
        repository = snapshot.parents[1]
        shutil.copytree(repository, Path(place, "hub", repository.name))
        self.run("chown", "-R", "10128", place)

    def give_card(self):
        machine = Machine(standins := shutil.copytree(STANDINS, self.folder / "standins"))
        given = {"PYTHONPATH": "/standins", "STANDIN_MACHINE": "/standins/machine.json"}
        services = {
            build: {
                "volumes": [f"{standins}:/standins:ro"],
                "environment": given | {"STANDIN_BUILD": build},
            }
            for build in ("cu13", "cu129")
        }
        (self.folder / "compose.override.yaml").write_text(json.dumps({"services": services}))
        return machine


class Engine:
    def __init__(self, stack):
        self.folder = Path(stack.enter_context(TemporaryDirectory(prefix="cake-")))
        self.host = stack.enter_context(open_lan()).host()
        (plugins := self.folder / "client" / "cli-plugins").mkdir(parents=True)
        if compose := shutil.which("docker-compose"):
            (plugins / "docker-compose").symlink_to(compose)
        self.environment = {
            "PATH": os.environ["PATH"],
            "DOCKER_HOST": f"unix://{self.folder}/docker.sock",
            "DOCKER_CONFIG": str(plugins.parent),
            "DOCKER_BUILDKIT": "0",  # Debian 12's engine is too old for buildx
            "BASE": "base:local",
            "TORCH_BUILD": "cpu",
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": "http://127.0.0.1:8000/",
        }
        if self._docker("compose", "version", check=False).returncode:
            pytest.skip("this needs Docker Compose 2.24 or later")
        serve = [sys.executable, "-m", "http.server", "-b", "127.0.0.1", "-d", supplies.wheels()]
        self._start(stack, *serve)
        dockerd = self._start(stack, "unshare", "--mount", "sh", "-ec", _DOCKERD, self.folder)
        eventually(lambda: dockerd.poll() or not self._docker("info", check=False).returncode)
        if dockerd.poll():
            pytest.skip(f"dockerd cannot run here: {(self.folder / 'log').read_text()[-500:]}")
        with subprocess.Popen(
            ["tar", "-cC", supplies.debian(), "."], stdout=subprocess.PIPE
        ) as tar:
            self._docker("import", "-", "base:local", stdin=tar.stdout)

    def _start(self, stack, *command):
        log = stack.enter_context((self.folder / "log").open("ab"))
        process = subprocess.Popen([*self.host.prefix, *command], stdout=log, stderr=log)
        stack.enter_context(process)
        stack.callback(process.terminate)
        return process

    def _docker(self, *arguments, check=True, **options):
        command = ["docker", *arguments]
        return subprocess.run(
            command, env=self.environment, capture_output=True, check=check, **options
        )


@pytest.fixture(scope="module")
def engine():
    supplies.require("dockerd", "docker", "make")
    with ExitStack() as stack:
        engine = Engine(stack)
        for service in ("cu13", "cu129"):  # in turn, so that they share their layers
            Stack(engine, "build").compose("build", service)
        yield engine


@pytest.fixture
def stack(engine):
    made = []

    def make(name):
        made.append(Stack(engine, name))
        return made[-1]

    with engine.host.entered():
        yield make
    for each in made:
        print(each.logs())
        each.compose("down", "--volumes")


def answer(model=SMOL):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 10}
    response = httpx.post("http://127.0.0.1:8080/v1/chat/completions", json=body, timeout=300)
    return response.raise_for_status().json()["choices"][0]["message"]["content"]


def holders(status):
    ready = [model for model in status.get("models", ()) if model["state"] == "ready"]
    return sorted(stage["node"] for model in ready for stage in model["stages"])


def test_with_no_env_file_there_is_a_demo(stack, smol):
    demo = stack("demo")
    demo.give_model(smol)
    demo.compose("up", "--wait")
    assert "Paris" in answer()
    assert "<script" in httpx.get("http://127.0.0.1:8080").text  # so the wheel has the pages
    containers = demo.containers()
    assert {name: found["Health"] for name, found in containers.items()} == {
        "cu13": "healthy",
        "cu129": "healthy",
    }
    standby = ({"cu13", "cu129"} - {demo.status()["nodes"][0]["build"]}).pop()
    for service in containers:
        assert "ready" in demo.compose("exec", service, "cakectl", "status")
    assert demo.compose("exec", standby, "id", "-u").strip() != "0"
    resident = demo.compose("exec", standby, "grep", "VmRSS", "/proc/1/status").split()[1]
    print(f"the standby holds {resident} KiB")
    assert int(resident) * 1024 < 50e6
    demo.compose("stop")
    stopped = demo.compose("ps", "--all", "--format={{.ExitCode}}").split()
    assert stopped == ["0", "0"]

    demo.compose("up", "--wait", "cu129")
    assert (list(demo.containers()), "Paris" in answer()) == (["cu129"], True)


def test_a_master_and_a_worker_share_a_model_and_a_restart_loses_nothing(stack, smol):
    master, worker = stack("master"), stack("worker")
    master.run("make", "node")
    key = (master.folder / ".env").read_text().partition("CAKE_CLUSTER_KEY='")[2][:64]
    worker.run("make", "node", CAKE_CLUSTER_KEY=key)
    for node, extra in ((master, "STRATEGY=proportional"), (worker, "DEVICE=cpu")):
        with (node.folder / ".env").open("a") as file:
            file.write(f"CAKE_NAME={node.folder.name}\nCAKE_{extra}\n")
    master.give_model(smol)
    machine = worker.give_card()
    worker.compose("up", "--wait")
    master.compose("up", "--wait")
    master.run("scripts/cakectl", "load", SMOL)
    eventually(lambda: holders(master.status()) == ["master", "worker"], 300)
    expected = answer()
    assert "Paris" in expected

    def node():
        return next(node for node in master.status()["nodes"] if node["name"] == "worker")

    assert node()["weight_bytes_received"] > 0
    other = ({"cu13", "cu129"} - {node()["build"]}).pop()
    machine.become({"basics": NO_CODE})
    master.run("scripts/cakectl", "engine-build", "worker", other)
    assert "no code" in eventually(lambda: node()["switch_error"])
    machine.become()
    master.run("scripts/cakectl", "engine-build", "worker", other)
    eventually(lambda: node()["build"] == other, 300)
    assert answer() == expected

    for each in (master, worker):
        each.compose("down")
    for each in (worker, master):
        each.compose("up", "--wait")
    eventually(lambda: holders(master.status()) == ["master", "worker"], 300)
    assert answer() == expected
    assert (node()["build"], node()["build_choice"]) == (other, other)
    assert node()["weight_bytes_received"] == 0
