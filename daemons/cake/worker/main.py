"""cake-worker. Run as a module, it is cake-node's child, or a master's local worker."""

import os
import secrets
import socket
import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

import trio

from cake.host.cpus import detect_cpus
from cake.net.address import accepting, bound, listen
from cake.net.discovery import PORT
from cake.net.identity import Identity, stretch
from cake.service.builds.board import Board
from cake.service.children import exit_with_parent
from cake.service.control import common_commands, control_socket, serve_control
from cake.service.daemon import DRAIN_SECONDS, FatalError, Service, home, run_daemon
from cake.service.logs import log
from cake.service.secrets import HOW_TO_MAKE_A_KEY, read_cluster_key
from cake.service.settings import UsageError, WorkerSettings
from cake.service.tasks import background
from cake.service.watchdog import keep_systemd_told
from cake.worker.advertising import Advertiser
from cake.worker.cache import CacheError, WeightCache
from cake.worker.devices import Devices
from cake.worker.offering import Offering
from cake.worker.processes import Processes
from cake.worker.shares import offer_cpus
from cake.worker.store import Store
from cake.worker.supervisor import Node, Supervisor


async def serve(settings: WorkerSettings, service: Service, owner: str | None = None) -> None:
    """A local worker has an `owner`, and gets its listening socket from that master."""
    if not (key := read_cluster_key()):
        raise UsageError(f"a worker needs the cluster key; {HOW_TO_MAKE_A_KEY}")
    cpus = offer_cpus(detect_cpus(), settings.cpus, settings.pin)
    inherited = owner and socket.socket(fileno=int(os.environ["CAKE_LISTENER"]))
    listener = inherited or listen(settings.listen, "--listen")
    state, control_path = home(settings, bound(listener).port)
    try:
        store = Store(None if owner else WeightCache(state / "weights", settings.cache_size))
        board = Board(state)
    except (CacheError, OSError) as error:
        raise FatalError(str(error)) from None
    address, identity = bound(listener), Identity(stretch(key))
    node = Node(
        secrets.token_hex(8),
        settings.name,
        cpus,
        state,
        address,
        settings.interfaces,
        identity,
        owner,
    )
    advertiser = (
        None
        if settings.no_discovery
        else Advertiser(node.worker, address, node.interfaces, identity)
    )

    def status() -> dict[str, Any]:
        discovery = advertiser and {"port": PORT, "interfaces": advertiser.tried}
        places = {"listen": str(address), "state_dir": str(state), "discovery": discovery}
        return supervisor.status() | places

    with ExitStack() as stack:
        control = None if owner else stack.enter_context(control_socket(control_path))
        async with background() as nursery:
            processes = Processes(nursery, service.journal, cpus)
            devices = Devices(settings.memory, state, processes)
            offering = Offering(board, settings.device, cpus, devices, processes)
            supervisor = Supervisor(node, offering, store, processes, nursery)
            if control:
                nursery.start_soon(serve_control, control, common_commands(status, service.journal))
            if advertiser:
                nursery.start_soon(advertiser.run, supervisor.report, lambda: supervisor.told)
            listeners = [accepting(listener)]
            nursery.start_soon(trio.serve_listeners, supervisor.serve, listeners)
            log.info("listening", name=settings.name, address=str(address))
            nursery.start_soon(offering.run)
            nursery.start_soon(keep_systemd_told, status)
            await service.leaving.wait()
            with trio.move_on_after(DRAIN_SECONDS + 1):
                await supervisor.drain()


def main() -> None:
    run_daemon(WorkerSettings, serve, sys.argv[1:])


if __name__ == "__main__":
    exit_with_parent()
    run_daemon(WorkerSettings, partial(serve, owner=os.environ.get("CAKE_OWNER")), sys.argv[1:])
