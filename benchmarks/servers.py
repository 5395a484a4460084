"""Starting each set-up on loopback. One node has two cores; each of two nodes has one."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.peer import Peer
from cake.checkpoint.gguf_header import read_header
from cake.ctl.client import Client
from cake.net.identity import new_key

_BIN, _DELAY = Path(sys.executable).parent, Path(__file__).with_name("delay.py")
_NUMBA_AVX2 = "NUMBA_CPU_NAME=haswell", "NUMBA_CPU_FEATURES=+avx2,+fma,+f16c"


class Server:
    def __init__(self, stack: ExitStack, work: Path) -> None:
        self._stack, self.work, self.port = stack, work, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = work / "servers.log"
        self.log.write_text("")
        self.cores = sorted(os.sched_getaffinity(0))[:2]
        self.launched = time.perf_counter()
        self.processes: list[subprocess.Popen[bytes]] = []
        self._environment = {n: v for n, v in os.environ.items() if not n.startswith("CAKE_")}
        self._environment |= {"CAKE_CLUSTER_KEY": new_key(), "GGML_RPC_NO_RDMA": "1"}

    def start(self, cores: list[int], *command: object) -> None:
        pinned = ["taskset", "-c", ",".join(map(str, cores)), *map(str, command)]
        with self.log.open("ab") as log:
            process = subprocess.Popen(pinned, env=self._environment, stdout=log, stderr=log)
        self.processes.append(self._stack.enter_context(process))
        self._stack.callback(process.terminate)

    def wait(self, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + 600
        while time.monotonic() < deadline and all(p.poll() is None for p in self.processes):
            with suppress(OSError, httpx.TransportError):
                if ready():
                    return
            time.sleep(0.02)
        sys.exit(f"a server did not start:\n{self.log.read_text()[-3000:]}")

    def kill(self) -> None:
        """For llama.cpp, which would finish its batch before it took a hint."""
        for process in self.processes:
            process.kill()

    def cpu_seconds(self) -> list[float]:
        """Of each program that was started, with its children."""
        return [_cpu_seconds(psutil.Process(process.pid)) for process in self.processes]

    def model(self) -> dict[str, Any]:
        (model,) = self.status("master")["models"]
        return dict(model)

    def status(self, daemon: str) -> dict[str, Any]:
        return Client(self.work / f"{daemon}.sock").status()


def _cpu_seconds(process: psutil.Process) -> float:
    seconds = 0.0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(member.cpu_times()[:4])  # which counts the children that have ended
    return seconds


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@dataclass(frozen=True)
class Setup:
    name: str
    nodes: int
    launch: Callable[[Server], None]

    @contextmanager
    def running(self, work: Path) -> Iterator[Server]:
        with ExitStack() as stack, httpx.Client() as client:
            self.launch(server := Server(stack, work))
            server.wait(lambda: client.get(f"{server.url}/health").status_code == 200)
            yield server


@dataclass(frozen=True)
class Machines:
    """What both servers run on."""

    nodes: int
    avx2: bool = False
    delay: float = 0  # milliseconds each way, between the second node and all else

    def reach(self, server: Server, node: int, port: int) -> str:
        """The address at which others find the node's `port`."""
        if node and self.delay:
            behind, port = port, free_port()
            server.start(server.cores, sys.executable, _DELAY, self.delay, port, behind)
            server.wait(partial(_accepts, port))
        return f"127.0.0.1:{port}"


def cake(machines: Machines, model: Path, *options: object) -> Setup:
    def launch(server: Server) -> None:
        def start(program: str, name: str, cores: list[int], *own: object) -> None:
            places = ["--state-dir", server.work / name, "--socket", server.work / f"{name}.sock"]
            common = ["--name", name, *places, "--no-discovery", "--device", "cpu"]
            server.start(cores, *limits, _BIN / program, *common, *own)

        placement = ["--listen", "127.0.0.1:0"]
        if machines.nodes > 1:
            ports = [free_port() for _ in range(machines.nodes)]
            for node, (core, port) in enumerate(zip(server.cores, ports, strict=True)):
                start("cake-worker", f"worker{node}", [core], "--listen", f"127.0.0.1:{port}")
            workers = [machines.reach(server, node, port) for node, port in enumerate(ports)]
            placement = ["--no-local-worker", "--workers", ",".join(workers)]
        served = ["--model", model, "--alias", "model", "--api", f"127.0.0.1:{server.port}"]
        start("cake-master", "master", server.cores, *served, *options, *placement)

    limits = ["env", *_NUMBA_AVX2] if machines.avx2 else []
    return Setup("cake", machines.nodes, launch)


def llama(machines: Machines, peer: Peer, model: Path, remote: int, *options: object) -> Setup:
    """One `remote` RPC server holds half the layers, and two hold them all."""

    def launch(server: Server) -> None:
        addresses = []
        for node in range(machines.nodes - remote, machines.nodes):
            listen = ["-H", "127.0.0.1", "-p", port := free_port(), "-t", 1]
            server.start([server.cores[node]], *limits, peer.bin / "ggml-rpc-server", *listen)
            server.wait(partial(_accepts, port))
            addresses.append(machines.reach(server, node, port))
        own: list[object] = ["-m", model, "--host", "127.0.0.1", "--port", server.port]
        own += ["--cache-ram", 0, "-t", 1 if remote else 2, *options]
        if remote:
            own += [
                "--rpc",
                ",".join(addresses),
                "-ngl",
                layers // 2 if remote == 1 else layers + 1,
            ]
        cores = server.cores[:1] if remote == 1 else server.cores
        server.start(cores, *limits, peer.bin / "llama-server", *own)

    with model.open("rb") as file:
        fields = read_header(file, str(model)).fields
    layers = fields[f"{fields['general.architecture']}.block_count"]
    limits = ["env", f"LD_PRELOAD={peer.avx2_kernels()}"] if machines.avx2 else []
    return Setup(("alone", "one RPC server", "two RPC servers")[remote], machines.nodes, launch)


def _accepts(port: int) -> bool:
    with socket.create_connection(("127.0.0.1", port)):
        return True
