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

from benchmarks.peer import Peer
from cake.ctl.client import Client
from cake.net.identity import new_key

_BIN = Path(sys.executable).parent


class Server:
    def __init__(self, stack: ExitStack, work: Path) -> None:
        self._stack, self.work, self.port = stack, work, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = work / "servers.log"
        self.log.write_text("")
        self.cores = sorted(os.sched_getaffinity(0))[:2]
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
            time.sleep(0.05)
        sys.exit(f"a server did not start:\n{self.log.read_text()[-3000:]}")

    def status(self, daemon: str) -> dict[str, Any]:
        return Client(self.work / f"{daemon}.sock").status()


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


def _cake(model: Path, nodes: int, extra: tuple[object, ...], server: Server) -> None:
    def daemon(name: str) -> list[object]:
        places = ["--state-dir", server.work / name, "--socket", server.work / f"{name}.sock"]
        return ["--name", name, *places, "--no-discovery", "--device", "cpu"]

    placement = ["--listen", "127.0.0.1:0"]
    if nodes > 1:
        addresses = [f"127.0.0.1:{free_port()}" for _ in range(nodes)]
        for index, (core, address) in enumerate(zip(server.cores, addresses, strict=True)):
            server.start(
                [core], _BIN / "cake-worker", *daemon(f"worker{index}"), "--listen", address
            )
        placement = ["--no-local-worker", "--workers", ",".join(addresses)]
    served = ["--model", model, "--alias", "model", "--api", f"127.0.0.1:{server.port}", *extra]
    server.start(server.cores, _BIN / "cake-master", *daemon("master"), *served, *placement)


def _llama(
    peer: Peer, model: Path, remote: int, layers: int, extra: list[str], server: Server
) -> None:
    """`remote` RPC servers hold `layers` layers, and llama-server keeps the rest."""
    ports = [free_port() for _ in range(remote)]
    for core, port in zip(reversed(server.cores), ports, strict=False):
        server.start([core], peer.bin / "ggml-rpc-server", "-H", "127.0.0.1", "-p", port, "-t", 1)
        server.wait(partial(_accepts, port))
    options: list[object] = ["-m", model, "--host", "127.0.0.1", "--port", server.port]
    options += ["-np", 8, "-c", 16384, "--cache-ram", 0, "-t", 1 if remote else 2, *extra]
    if remote:
        options += ["--rpc", ",".join(f"127.0.0.1:{port}" for port in ports), "-ngl", layers]
    server.start(
        server.cores[:1] if remote == 1 else server.cores, peer.bin / "llama-server", *options
    )


def _accepts(port: int) -> bool:
    with socket.create_connection(("127.0.0.1", port)):
        return True


def cake_setups(model: Path, *options: object) -> list[Setup]:
    return [Setup("cake", nodes, partial(_cake, model, nodes, options)) for nodes in (1, 2)]


def peer_setups(peer: Peer, model: Path, layers: int) -> list[Setup]:
    splits = [
        ("alone", 1, 0, 0),
        ("one RPC server", 2, 1, layers // 2),
        ("two RPC servers", 2, 2, layers + 1),
    ]
    drafts = [("", []), (", n-gram drafts", ["--spec-type", "ngram-simple"])]
    return [
        Setup(split + draft, nodes, partial(_llama, peer, model, remote, offloaded, extra))
        for split, nodes, remote, offloaded in splits
        for draft, extra in drafts
    ]
