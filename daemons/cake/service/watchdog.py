"""Readiness, the watchdog and the line that `systemctl status` shows."""

import os
from collections.abc import Callable
from typing import Any

import trio

from cake.host.systemd import notify, watchdog_seconds

Status = dict[str, Any]

_HEALTHY, _QUIET_SECONDS = "healthy", 10  # between reports that have nothing to follow


async def keep_systemd_told(status: Callable[[], Status]) -> None:
    """Ready means that the daemon listens. A model may take hours more, and STATUS follows it."""
    while os.environ.get("NOTIFY_SOCKET"):
        notify("READY=1", "WATCHDOG=1", f"STATUS={(text := headline(status()))}")
        await trio.sleep(min(watchdog_seconds(), _QUIET_SECONDS if text == _HEALTHY else 1))


def headline(status: Status) -> str:
    models, stages = status["models"], status.get("stages", [])
    work = [*stages, *(p for model in models for p in (model["progress"], *model["stages"]))]
    parts = [
        status["notice"],
        status["problem"] or _HEALTHY,
        *(f"{node['name']}: {node['switching']}" for node in status["nodes"] if node["switching"]),
        *(
            f"{job['phase']} {100 * job['done'] // job['total']}%"
            for job in work
            if job and job["total"] and job["phase"] != "ready"
        ),
    ]
    return "; ".join(dict.fromkeys(filter(None, parts)))[:1000]
