"""cake-master."""

import importlib
import sys
from functools import partial
from typing import Any

import trio

from cake.cluster.placement import PlanError
from cake.master.cluster import Cluster
from cake.master.commands import Commands
from cake.master.discovery import Search
from cake.master.http import api_key, serve_api, tls_context
from cake.master.local import LocalWorker
from cake.master.nodes import Nodes
from cake.master.planner import read_topology
from cake.master.state import Wanted
from cake.net.address import bound, listen
from cake.net.identity import Identity, new_key, stretch
from cake.service.children import exit_with_parent
from cake.service.control import common_commands, control_socket, serve_control
from cake.service.daemon import Service, home, run_daemon
from cake.service.logs import log
from cake.service.secrets import HOW_TO_MAKE_A_KEY, read_cluster_key
from cake.service.settings import MasterSettings, ModelOptions, UsageError, read_text
from cake.service.tasks import background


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


async def serve(settings: MasterSettings, service: Service) -> None:
    shared_key, options = read_cluster_key(), _model_options(settings)
    if not shared_key and (settings.workers or settings.no_local_worker or settings.topology):
        raise UsageError(f"using other workers needs the cluster key; {HOW_TO_MAKE_A_KEY}")
    key = shared_key or new_key()
    listener = listen(settings.api, "--api")
    api, tls = bound(listener), tls_context(settings.tls_cert, settings.tls_key)
    url = f"{'https' if tls else 'http'}://{api}"
    folder, control_path = home(settings, api, MasterSettings().api.port)
    local = None if settings.no_local_worker else LocalWorker(settings, alone=not shared_key)
    with control_socket(control_path) as control:
        async with background() as machines:  # the local worker outlasts the sessions, to drain
            if local:
                machines.start_soon(local.run, key, folder, service.journal)
            # It swaps itself for a lazy module as it loads, so two threads cannot both be first.
            await trio.to_thread.run_sync(importlib.import_module, "transformers")
            identity = Identity(await trio.to_thread.run_sync(stretch, key))
            async with background() as nursery:
                nodes = Nodes(settings.name, identity, nursery)
                if local:
                    nodes.add(local.address, settings.name, local.owner)
                for address in settings.workers:
                    nodes.add(address)
                search = None
                if shared_key and not settings.no_discovery:
                    nursery.start_soon((search := Search(nodes, settings.interfaces)).run)
                cluster = Cluster(nodes, search, folder, settings.worker_wait, nursery)
                _start_models(cluster, settings, options)
                # A topology is written for one model.
                defaults = options | ({"topology_text": None} if settings.model else {})
                commands = common_commands(
                    lambda: cluster.status() | {"api": url, "state_dir": str(folder)},
                    service.journal,
                )
                nursery.start_soon(
                    serve_control, control, commands | Commands(cluster, defaults).table()
                )
                http = partial(serve_api, origins=settings.allow_origins, tls=tls)
                nursery.start_soon(http, listener, cluster, api_key(api, folder))
                log.info("listening", api=url, socket=str(control_path))
                await service.stopping.wait()
                await cluster.drain()


def main() -> None:
    run_daemon(MasterSettings, serve, sys.argv[1:])


if __name__ == "__main__":  # cakectl's private cluster
    exit_with_parent()
    main()
