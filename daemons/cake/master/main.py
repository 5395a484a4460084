"""cake-master."""

import sys

import trio

from cake.checkpoint.spec import CheckpointError
from cake.cluster.placement import PlanError
from cake.master.cluster import Cluster
from cake.master.deployment import Deployment
from cake.master.http import api_key, serve_api
from cake.master.local import LocalWorker
from cake.master.nodes import Node, Nodes
from cake.net.address import bound, listen
from cake.net.identity import Identity, new_key, stretch
from cake.service.children import exit_with_parent
from cake.service.control import common_commands, control_socket, serve_control
from cake.service.daemon import FatalError, Service, home, run_daemon
from cake.service.logs import log
from cake.service.secrets import HOW_TO_MAKE_A_KEY, read_cluster_key
from cake.service.settings import MasterSettings, UsageError
from cake.service.tasks import background


async def serve(settings: MasterSettings, service: Service) -> None:
    shared_key = read_cluster_key()
    if not shared_key and (settings.workers or settings.no_local_worker):
        raise UsageError(f"using other workers needs the cluster key; {HOW_TO_MAKE_A_KEY}")
    key = shared_key or new_key()
    listener = listen(settings.api, "--api")
    api = bound(listener)
    state, control_path = home(settings, api, MasterSettings().api.port)
    local = None if settings.no_local_worker else LocalWorker(settings, alone=not shared_key)
    with control_socket(control_path) as control:
        async with background() as machines:
            if local:
                machines.start_soon(local.run, key, state, service.journal)
            dialled = [Node(address) for address in dict.fromkeys(settings.workers)]
            identity = Identity(await trio.to_thread.run_sync(stretch, key))
            nodes = Nodes(settings.name, identity, [local.node, *dialled] if local else dialled)
            wanted = [settings.model] if settings.model else []
            models = [Deployment(model, settings, nodes, state / "catalog") for model in wanted]
            cluster = Cluster(nodes, models, f"http://{api}")
            commands = common_commands(cluster.status, service.journal) | {"chat": cluster.chat}
            async with background() as nursery:
                nursery.start_soon(serve_api, listener, cluster, api_key(api, state))
                nursery.start_soon(serve_control, control, commands)
                for node in nodes.all:
                    nursery.start_soon(nodes.keep_connected, node)
                for model in models:
                    nursery.start_soon(_deploy, model)
                log.info("listening", api=f"http://{api}", socket=str(control_path))
                await service.stopping.wait()
                await cluster.drain()


async def _deploy(model: Deployment) -> None:
    try:
        await model.run()
    except (CheckpointError, PlanError) as error:
        raise FatalError(str(error)) from None


def main() -> None:
    run_daemon(MasterSettings, serve, sys.argv[1:])


if __name__ == "__main__":  # cakectl's private cluster
    exit_with_parent()
    main()
