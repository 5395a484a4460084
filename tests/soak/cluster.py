"""The soak's machines: a master that also computes, and three workers."""

import math
import threading
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from cake.ctl.client import Client
from cake.service.errors import CommandError
from tests.daemons import eventually
from tests.machines import Machine
from tests.soak.checks import Usage

BUILDS = ("cu13", "cu129")
_MODEL_OPTIONS = "--dtype=float32", "--context=512", "--kv-tokens=2048"  # which pauses requests
# Both models need three machines. Teams of threads would spin, waiting for cores that others have.
_LIMITS = "--memory=3584KiB", "--cpus=1"
_SHAPING = "tbf rate 4mbit burst 8kb latency 200ms"


@dataclass
class Member:
    """A machine. It has one daemon, or as under Compose, a cake-node for each build."""

    name: str
    daemons: list
    busy: threading.Lock = field(default_factory=threading.Lock)  # with a fault
    build: int = 0

    @property
    def host(self):
        return self.daemons[0].host

    def processes(self):
        return [process for daemon in self.daemons for process in daemon.family()]

    def ask(self, command, **arguments):
        return Client(self.daemons[0].socket).ask(command, **arguments)

    def status(self):
        return Client(self.daemons[0].socket).status()

    def node(self):
        return self.status()["nodes"][0]  # a master lists its own machine first


def _images():
    return [{"program": "cake-node", "CAKE_BUILD": b, "STANDIN_BUILD": b} for b in BUILDS]


class Cluster:
    def __init__(self, site, lan, models):
        site.environment |= Machine(site.folder).environment
        self.site, self.lan, self.home = site, lan, lan.host()
        self.home.run("ip link set lo mtu 1500")  # or one packet would fill a client's window
        self.home.run("echo 4096 16384 16384 > /proc/sys/net/ipv4/tcp_wmem || true")
        self.workers = []
        for name, kinds in {"a": [{}], "b": [{}], "c": _images()}.items():
            host = lan.host()
            daemons = [site.worker(name, *_LIMITS, host=host, **kind) for kind in kinds]
            self.workers.append(Member(name, daemons))
        options = None, *_LIMITS, *_MODEL_OPTIONS
        masters = [site.master(*options, port=8080, host=self.home, **k) for k in _images()]
        self.master, self.url = Member("master", masters), masters[0].url
        self.lasting = self.workers[0]  # which is never restarted, so that a leak would show
        self.restarted_at = -math.inf  # infinite while the master is away
        eventually(self._all_up)
        for (name, folder), strategy in zip(models.items(), ("auto", "proportional"), strict=True):
            self.master.ask("load", id=name, source=str(folder), strategy=strategy)

    def slow_the_links(self):
        """So that faults find answers and loads under way, at little cost in CPU."""
        for worker in self.workers:
            self.lan.switch.run(f"tc qdisc add dev {worker.host.port} root {_SHAPING}")

    def _all_up(self):
        return [node["state"] for node in self.master.status()["nodes"]].count("up") == 4

    def is_whole(self):
        return self._all_up() and not self.master.status()["problem"]

    def restarted_since(self, moment):
        return self.restarted_at >= moment

    def holders(self):
        """The machines that hold layers now."""
        with suppress(CommandError):
            models = self.master.status()["models"]
            return {stage["node"] for model in models for stage in model["stages"]}
        return set()

    def usage(self):
        """Of the daemons that are not restarted after the first round."""
        models = self.master.status()["models"]
        nodes = [stage["node"] for m in models for stage in m["stages"] + m["moving_to"]]
        programs = {process.cmdline()[-1]: process for process in _living(self.master.processes())}
        local = programs["cake.worker.main"]
        return {
            "the master": _usage(local.parent(), len(nodes)),
            "its local worker": _usage(local, nodes.count("master")),
            "worker a": _usage(self.lasting.processes()[0], nodes.count(self.lasting.name)),
        }

    def check_daemons(self):
        """None has ended by itself or logged a traceback, and no node is listed twice."""
        for daemon in self.site.daemons:
            assert daemon.process.poll() is None, f"{daemon.name} has ended"
            crashes = [line for line in daemon.log_text().splitlines() if _is_crash(line)]
            assert not crashes, f"{daemon.name} logged {crashes[0]}"
        names = sorted(node["name"] for node in self.master.status()["nodes"])
        assert names == ["a", "b", "c", "master"], f"the master lists {names}"


def _is_crash(line):
    return "Traceback" in line or ' crashed"' in line


def _living(processes):
    for process in processes:
        with suppress(psutil.Error):
            if process.cmdline():
                yield process


def _usage(process, stages):
    return Usage(process.memory_info().rss, process.num_threads(), process.num_fds(), stages)
