"""A master's life once its sockets are open: find the nodes, serve the models, and drain."""

import socket
from pathlib import Path
from typing import Any

# It swaps itself for a lazy module as it loads, so two threads cannot both be first.
import transformers  # noqa: F401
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
from cake.net.identity import Identity, stretch
from cake.service.daemon import Service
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


async def run(
    settings: MasterSettings,
    service: Service,
    folder: Path,
    *,
    key: str,
    keyed: bool,
    local: LocalWorker | None,
    control: socket.socket,
    api: socket.socket,
) -> None:
    """`keyed` is whether other machines have the key too."""
    options, tls = _model_options(settings), tls_context(settings.tls_cert, settings.tls_key)
    identity, state = Identity(await trio.to_thread.run_sync(stretch, key)), State(folder)
    async with background() as nursery:
        nodes = Nodes(settings.name, identity, state.builds, nursery)
        if search := _gather(settings, nodes, local, keyed):
            nursery.start_soon(search.run)
        cluster = Cluster(nodes, search, state, folder, settings.worker_wait, nursery)
        _start_models(cluster, settings, options)
        # A topology is written for one model.
        defaults = options | ({"topology_text": None} if settings.model else {})
        doors = Doors(control, api, tls, settings.allow_origins)
        nursery.start_soon(serve_clients, doors, cluster, defaults, folder, service)
        await service.leaving.wait()
        if not service.stopping.is_set():
            await race(cluster.finish, service.stopping.wait)
        await cluster.drain()
