"""cake-master. It imports little until its local worker is starting, so that the two overlap."""

import gc
import importlib
import sys

import trio

from cake.master.local import LocalWorker
from cake.net.address import bound, listen
from cake.net.identity import new_key
from cake.service.children import exit_with_parent
from cake.service.control import control_socket
from cake.service.daemon import Service, home, run_daemon
from cake.service.secrets import HOW_TO_MAKE_A_KEY, read_cluster_key
from cake.service.settings import MasterSettings, UsageError
from cake.service.tasks import background


async def serve(settings: MasterSettings, service: Service) -> None:
    shared_key = read_cluster_key()
    if not shared_key and (settings.workers or settings.no_local_worker or settings.topology):
        raise UsageError(f"using other workers needs the cluster key; {HOW_TO_MAKE_A_KEY}")
    key = shared_key or new_key()
    listener = listen(settings.api, "--api")
    folder, control_path = home(settings, bound(listener).port)
    local = None if settings.no_local_worker else LocalWorker(settings, alone=not shared_key)
    with control_socket(control_path) as control:
        async with background() as machines:  # the local worker outlasts the sessions, to drain
            if local:
                machines.start_soon(local.run, key, folder, service.journal)
            await trio.to_thread.run_sync(importlib.import_module, "cake.master.running")
            from cake.master.running import run

            keyed = bool(shared_key)
            await run(
                settings,
                service,
                folder,
                key=key,
                keyed=keyed,
                local=local,
                control=control,
                api=listener,
            )


def main() -> None:
    gc.set_threshold(20_000)  # at 700, a burst of requests brings full passes, which stall streams
    run_daemon(MasterSettings, serve, sys.argv[1:])


if __name__ == "__main__":  # cake-node's child, or cakectl's private cluster
    exit_with_parent()
    main()
