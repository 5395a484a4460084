"""Everyone who asks things of a master: cakectl, HTTP clients, batch jobs and systemd."""

import socket
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import trio

from cake.master.admin import Admin
from cake.master.cluster import Cluster
from cake.master.commands import Commands
from cake.master.http import api_key, serve_api
from cake.master.jobs.commands import JobCommands
from cake.master.jobs.queue import Jobs
from cake.net.address import bound
from cake.service.control import common_commands, serve_control
from cake.service.daemon import Service
from cake.service.logs import log
from cake.service.tasks import background
from cake.service.watchdog import keep_systemd_told


@dataclass(frozen=True)
class Doors:
    control: socket.socket
    api: socket.socket
    tls: ssl.SSLContext | None
    origins: Sequence[str]


async def serve_clients(
    doors: Doors, cluster: Cluster, defaults: dict[str, Any], folder: Path, service: Service
) -> None:
    """`defaults` are the model options that the master was started with."""
    api, jobs = bound(doors.api), Jobs(cluster, folder)
    url = f"{'https' if doors.tls else 'http'}://{api}"

    def status() -> dict[str, Any]:
        return cluster.status() | {"jobs": jobs.status(), "api": url, "state_dir": str(folder)}

    commands = common_commands(status, service.journal)
    commands |= Commands(cluster, defaults).table() | JobCommands(jobs, defaults).table()
    async with background() as nursery:
        admin = Admin(cluster, commands, status, folder, nursery)
        cluster.observe = admin.metrics.observe
        http = partial(
            serve_api,
            routes=admin.routes(),
            observe=cluster.observe,
            origins=doors.origins,
            tls=doors.tls,
            answering=cluster.answering,
        )
        nursery.start_soon(jobs.run, service.leaving)
        nursery.start_soon(serve_control, doors.control, admin.commands())
        nursery.start_soon(http, doors.api, cluster, api_key(api, folder))
        nursery.start_soon(keep_systemd_told, status)
        log.info("listening", api=url, socket=doors.control.getsockname())
        await trio.sleep_forever()
