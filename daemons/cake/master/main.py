"""cake-master."""

import gc
import importlib
import sys
from typing import Any

import trio

from cake.cluster.placement import PlanError
from cake.master.clients import Doors, serve_clients
from cake.master.cluster import Cluster
from cake.master.discovery import Search
from cake.master.http import tls_context
from cake.master.local import LocalWorker
from cake.master.nodes import Nodes
from cake.master.planner import read_topology
from cake.master.state import State, Wanted
from cake.net.address import bound, listen
from cake.net.identity import Identity, new_key, stretch
from cake.service.children import exit_with_parent
from cake.service.control import control_socket
from cake.service.daemon import Service, home, run_daemon
from cake.service.secrets import HOW_TO_MAKE_A_KEY, read_cluster_key
from cake.service.settings import MasterSettings, ModelOptions, UsageError, read_text
from cake.service.tasks import background, race


def _model_options(settings: MasterSettings) -> dict[str, Any]:
    text = read_text(settings.topology) if settings.topology else None
    try:
        read_topology(text)
    except PlanError as error:
        raise UsageError(f"{settings.topology}: {error}") from None
    return settings.model_dump(include=set(ModelOptions.model_fields)) | {"topology_text": text}


def _start_models(cluster: Cluster, settings: MasterSettings, options: dict[str, Any]) -> None:
    if settings.model:
        wanted = Wanted(id=settings.alias or settings.model, source=settings.model, **options)
        cluster.start(wanted, vital=True)
    for wanted in cluster.shared.state.models.values():
        if not cluster.find(wanted.id):
            cluster.start(wanted)


def _gather(
    settings: MasterSettings, nodes: Nodes, local: LocalWorker | None, keyed: bool
) -> Search | None:
    if local:
        nodes.add(local.address, settings.name, local.owner)
    for address in settings.workers:
        nodes.add(address)
    return Search(nodes, settings.interfaces) if keyed and not settings.no_discovery else None


async def serve(settings: MasterSettings, service: Service) -> None:
    shared_key, options = read_cluster_key(), _model_options(settings)
    if not shared_key and (settings.workers or settings.no_local_worker or settings.topology):
        raise UsageError(f"using other workers needs the cluster key; {HOW_TO_MAKE_A_KEY}")
    key = shared_key or new_key()
    listener = listen(settings.api, "--api")
    tls = tls_context(settings.tls_cert, settings.tls_key)
    folder, control_path = home(settings, bound(listener).port)
    local = None if settings.no_local_worker else LocalWorker(settings, alone=not shared_key)
    with control_socket(control_path) as control:
        async with background() as machines:  # the local worker outlasts the sessions, to drain
            if local:
                machines.start_soon(local.run, key, folder, service.journal)
            # It swaps itself for a lazy module as it loads, so two threads cannot both be first.
            await trio.to_thread.run_sync(importlib.import_module, "transformers")
            identity, state = Identity(await trio.to_thread.run_sync(stretch, key)), State(folder)
            async with background() as nursery:
                nodes = Nodes(settings.name, identity, state.builds, nursery)
                if search := _gather(settings, nodes, local, keyed=bool(shared_key)):
                    nursery.start_soon(search.run)
                cluster = Cluster(nodes, search, state, folder, settings.worker_wait, nursery)
                _start_models(cluster, settings, options)
                # A topology is written for one model.
                defaults = options | ({"topology_text": None} if settings.model else {})
                doors = Doors(control, listener, tls, settings.allow_origins)
                nursery.start_soon(serve_clients, doors, cluster, defaults, folder, service)
                await service.leaving.wait()
                if not service.stopping.is_set():
                    await race(cluster.finish, service.stopping.wait)
                await cluster.drain()


def main() -> None:
    gc.set_threshold(20_000)  # at 700, a burst of requests brings full passes, which stall streams
    run_daemon(MasterSettings, serve, sys.argv[1:])


if __name__ == "__main__":  # cake-node's child, or cakectl's private cluster
    exit_with_parent()
    main()
