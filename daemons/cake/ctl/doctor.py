"""What is wrong with a daemon, read from its status."""

from collections.abc import Iterator
from typing import Any

Finding = tuple[bool, str]  # whether it is fine, and what it is


def examine(status: dict[str, Any]) -> Iterator[Finding]:
    yield from (_master if status["role"] == "master" else _worker)(status)
    for node in status["nodes"]:
        devices = ", ".join(f"{d['name']} ({d['backend']})" for d in node["devices"])
        fine = node["state"] == "up" and not node["error"]
        yield fine, f"node {node['name']} is {node['state']}: {node['error'] or devices}"
    for model in status["models"]:
        cause = f": {model['error']}" if model["error"] else ""
        yield model["state"] == "ready", f"model {model['id']} is {model['state']}{cause}"


def _master(status: dict[str, Any]) -> Iterator[Finding]:
    if not (search := status["discovery"]):
        yield True, "discovery is off"
    else:
        where = (
            f"discovery listens on UDP port {search['port']} of {', '.join(search['interfaces'])}"
        )
        yield not search["problem"], search["problem"] or where


def _worker(status: dict[str, Any]) -> Iterator[Finding]:
    advert = status["discovery"]
    for interface, error in advert["interfaces"].items() if advert else ():
        yield (
            not error,
            f"advertising to UDP port {advert['port']} on {interface}: {error or 'sent'}",
        )
    if status["master"]:
        yield True, f"serving the master {status['master']}"
    else:
        yield (
            False,
            (
                "no master has connected. It needs the same cluster key and a way through "
                "firewalls "
                f"to {status['listen']}. If broadcasts miss it, name this worker in its --workers"
            ),
        )
