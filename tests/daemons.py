"""Real daemons for tests. Each is on loopback without discovery, or on a host in a namespace."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import openai
import psutil

from cake.checkpoint.catalog import open_checkpoint
from cake.cluster.costs import ATTENTION
from cake.ctl.client import Client
from cake.host.cpus import detect_cpus
from cake.kernels.formats import DENSE_BITS, LAYOUTS
from cake.net.identity import new_key
from cake.service.errors import CommandError

BIN = Path(sys.executable).parent
SPEEDS = "speeds-v1.json"


@cache
def _stated_speeds():
    """So that plans do not depend on how busy the machine is, and no test waits for timings."""
    kinds, cpus = [*DENSE_BITS, *LAYOUTS, ATTENTION], detect_cpus()
    keys = [f"{kind} {dtype}" for kind in kinds for dtype in ("bfloat16", "float16", "float32")]
    return {
        f"cpu {cpus.name}, {threads} threads numba {version('cake-cluster')}": {
            "backend": "numba",
            "rates": dict.fromkeys(keys, (1e10 * threads, 1e11 * threads)),
        }
        for threads in range(1, cpus.threads + 1)
    }


_entries = {}


def described(model, catalog):
    """Masters that serve this model get its description ready made, which saves each 2 s."""
    _entries[model] = open_checkpoint(str(model), catalog, lambda *progress: None)[1]
    return model


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(probe, seconds=180):
    """Return `probe`'s first true result."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(CommandError, httpx.TransportError):
            if result := probe():
                return result
        time.sleep(0.05)
    raise AssertionError(f"not true within {seconds} s")


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Daemon:
    def __init__(self, site, role, name, port, host, options, environment):
        self.name, self.port, self.host, self.address = name, port, host, f"127.0.0.1:{port}"
        self.state, self.socket = site.folder / name, site.folder / f"{name}.sock"
        command = BIN / (environment.pop("program", None) or f"cake-{role}")
        self._log = site.folder / f"{name}-{len(site.daemons)}.log"
        self.environment = site.environment | {"CAKE_ROLE": role} | environment
        program = [*host.prefix, command] if host else [command, "--no-discovery"]
        places = [f"--state-dir={self.state}", f"--socket={self.socket}"]
        self._command = [*program, "--device=cpu", f"--name={name}", *places, *map(str, options)]
        self.state.mkdir(exist_ok=True)
        (self.state / SPEEDS).write_text(json.dumps(_stated_speeds()))
        self.start()

    def start(self):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def stop(self):
        self.process.terminate()
        return self.process.wait(10)

    def log_text(self):
        return self._log.read_text()

    def logs(self):
        return [json.loads(line) for line in self.log_text().splitlines()]

    def errors(self):
        return "\n".join(entry.get("error", "") for entry in self.logs())

    def refusal(self):
        """The exit status and the errors of a daemon that should not stay up."""
        return self.process.wait(120), self.errors()

    def status(self):
        assert self.process.poll() is None, self.log_text()
        return Client(self.socket).status()

    def ctl(self, *arguments):
        command = [BIN / "cakectl", "--socket", self.socket, *arguments]
        return subprocess.run(command, capture_output=True, text=True, env=self.environment)

    def healthy(self):
        eventually(lambda: not self.status()["problem"])
        return self


class Master(Daemon):
    @property
    def url(self):
        return f"http://{self.address}"

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def model(self):
        return self.status()["models"][0]

    def node(self, name):
        return next(node for node in self.status()["nodes"] if node["name"] == name)

    def complete(self, prompt="Once upon a time", **options):
        """Greedy unless told otherwise, and never ended by a stop id."""
        options = {"temperature": 0, "max_tokens": 12, "ignore_eos": True} | options
        stream = options.pop("stream", False)
        result = self.client.completions.create(
            model="m", prompt=prompt, stream=stream, extra_body=options
        )
        return result if stream else result.choices[0].text


class Site:
    """A folder, a key and the daemons that use them. Leaving the block kills them all."""

    def __init__(self):
        self._temporary = TemporaryDirectory(prefix="cake-")  # short enough for Unix sockets
        self.folder, self.key, self.daemons = Path(self._temporary.name), new_key(), []
        self.environment = {n: v for n, v in os.environ.items() if not n.startswith("CAKE_")}
        self.environment["CAKE_CLUSTER_KEY"] = self.key
        self.environment["XDG_RUNTIME_DIR"] = self.environment["XDG_STATE_HOME"] = str(self.folder)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for daemon in self.daemons:
            status = daemon.process.poll()
            with suppress(psutil.NoSuchProcess):
                for process in daemon.family() if status is None else ():
                    process.kill()
            daemon.process.wait()
            print(f"--- {daemon.name}, with the exit status {status}\n{daemon.log_text()}")
        self._temporary.cleanup()

    def worker(self, name, *options, port=None, host=None, **environment):
        port = port or (10128 if host else free_port())
        options = [f"--listen={'0.0.0.0' if host else '127.0.0.1'}:{port}", *options]
        self.daemons.append(Daemon(self, "worker", name, port, host, options, environment))
        return self.daemons[-1]

    def master(
        self, model, *options, workers=(), name="master", port=None, host=None, **environment
    ):
        port = port or free_port()
        options = [
            f"--api=127.0.0.1:{port}",
            f"--listen={'0.0.0.0' if host else '127.0.0.1'}:0",
            *options,
        ]
        if model:
            options += [f"--model={model}", "--alias=m"]
        if entry := _entries.get(model):
            shutil.copytree(entry, self.folder / name / "catalog" / entry.name, dirs_exist_ok=True)
        if workers:
            options += ["--workers", ",".join(worker.address for worker in workers)]
        self.daemons.append(Master(self, "master", name, port, host, options, environment))
        return self.daemons[-1]
