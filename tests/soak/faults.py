"""What goes wrong. Each fault strikes, lasts for about `seconds`, and is then put right."""

import math
import signal
import time
from contextlib import contextmanager, suppress

import psutil

from tests.daemons import eventually, is_alive
from tests.soak.cluster import BUILDS


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextmanager
def _restarting(cluster, member):
    if member is cluster.master:
        cluster.restarted_at = math.inf
    yield
    eventually(lambda: _is_settled(member.node()))
    if member is cluster.master:
        cluster.restarted_at = time.monotonic()


def _is_settled(node):
    """Another build may serve for a moment, until the chosen one has passed its probe."""
    return node["build"] and node["build_choice"] in ("auto", node["build"])


def _restart(cluster, member, seconds, number):
    """Only the daemon gets the signal. Its children must end by themselves."""
    with _restarting(cluster, member):
        family = member.processes()
        for daemon in member.daemons:
            daemon.process.send_signal(number)
        for daemon in member.daemons:
            daemon.process.wait(60)
        eventually(lambda: not any(map(is_alive, family)))
        time.sleep(seconds / 4)
        for daemon in member.daemons:
            daemon.start()


def kill(cluster, member, seconds):
    _restart(cluster, member, seconds, signal.SIGKILL)


def restart(cluster, member, seconds):
    _restart(cluster, member, seconds, signal.SIGTERM)


def reboot(cluster, member, seconds):
    """It comes back before anyone has heard of its end."""
    cluster.lan.cut(member.host)
    _restart(cluster, member, 0, signal.SIGKILL)
    cluster.lan.mend(member.host)


def freeze(cluster, member, seconds):
    _pause(member.processes(), seconds)


def _pause(processes, seconds):
    _signal(processes, signal.SIGSTOP)
    time.sleep(seconds)
    _signal(processes, signal.SIGCONT)


def _stages(member):
    """With the spare."""
    found = []
    for process in member.processes():
        with suppress(psutil.Error):
            found += [process] * ("cake.worker.stage" in process.cmdline())
    return found


def kill_stages(cluster, member, seconds):
    _signal(_stages(member), signal.SIGKILL)


def freeze_stages(cluster, member, seconds):
    _pause(_stages(member), seconds)


def partition(cluster, member, seconds):
    cluster.lan.cut(member.host)
    time.sleep(seconds)
    cluster.lan.mend(member.host)


def separate_workers(cluster, member, seconds):
    """They lose each other, but not the master."""
    hosts = [worker.host for worker in cluster.workers]
    cluster.lan.separate(*hosts)
    time.sleep(seconds)
    cluster.lan.rejoin(*hosts)


def _choose(cluster, member, build, has_happened):
    eventually(lambda: not cluster.master.ask("engine_build", node=member.name, build=build))
    eventually(lambda: has_happened(member.node()))


def switch_build(cluster, member, seconds):
    with _restarting(cluster, member):
        serving = eventually(lambda: member.node()["build"])
        other = BUILDS[serving == BUILDS[0]]
        _choose(cluster, member, other, lambda node: node["build"] == other)


def drain(cluster, member, seconds):
    _choose(cluster, member, "none", lambda node: node["state"] == "drained")
    time.sleep(seconds / 4)
    _choose(cluster, member, "auto", lambda node: node["state"] == "up")


def decks(cluster):
    """Faults and the machines that each may strike: the master's restarts, and all the others."""
    master, workers = [cluster.master], cluster.workers
    mortal = [worker for worker in workers if worker is not cluster.lasting]
    others = [
        *((fault, mortal) for fault in (kill, restart, reboot)),
        *((fault, workers) for fault in (freeze, partition, separate_workers, drain)),
        *((fault, workers + master) for fault in (kill_stages, freeze_stages)),
        *((fault, master) for fault in (freeze, partition)),
        (switch_build, [worker for worker in workers if len(worker.daemons) > 1]),
    ]
    return [(fault, master) for fault in (kill, restart, switch_build)], others
