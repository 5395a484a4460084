"""The commands for setting a cluster up: its key, its page and its nodes' builds."""

import sys
import time
from typing import Annotated, Any, Literal

import typer

from cake.ctl.bars import Bars
from cake.ctl.client import Client
from cake.ctl.completion import node_names
from cake.ctl.display import one_line
from cake.host.builds import CHOICES
from cake.net.identity import new_key
from cake.service.errors import CommandError

_PASSING = "probing", "measuring", "draining"
_RESTART_SECONDS = 180  # for which a node, or the master, may be away while it switches


def keygen() -> None:
    """Print a new cluster key.

    Examples:
    cakectl keygen > cluster.key
    """
    print(new_key())


def admin(context: typer.Context) -> None:
    """Print a link that signs you in to the cluster page, once.

    Examples:
    xdg-open "$(cakectl admin)"
    """
    link = Client(context.obj).ask("admin_link")
    print(one_line(link["url"]))
    if sys.stdout.isatty():
        print(f"It works once, within {link['seconds'] // 60} minutes.", file=sys.stderr)


def engine_build(
    context: typer.Context,
    node: Annotated[str, typer.Argument(help="A node's name.", autocompletion=node_names)],
    build: Annotated[
        Literal[CHOICES],  # type: ignore[valid-type]
        typer.Argument(help="With none, the node stays a member but holds no layers."),
    ],
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait until the node has switched, or has failed to.")
    ] = False,
) -> None:
    """Choose a node's build.

    The old build serves until the new one has passed its probe.

    Examples:
    cakectl engine-build attic cu129 --wait
    cakectl engine-build attic none
    """
    client = Client(context.obj)
    client.ask("engine_build", node=node, build=build)
    if not wait:
        return print(one_line(f"{node} is set to {build}; follow it with `cakectl status --watch`"))
    if not _reachable(client, node):
        return print(one_line(f"{node} is not connected; it will be told when it next is"))
    settled = _until_settled(client, node)
    if error := settled["switch_error"] or (settled["state"] != "up" and settled["error"]):
        raise CommandError(one_line(f"{node} did not take {build}: {error}"))
    doing = "is drained" if settled["state"] == "drained" else f"runs {settled['build']}"
    return print(one_line(f"{node} {doing}"))


def _reachable(client: Client, name: str) -> dict[str, Any] | None:
    """The node's status, unless it is down. A master that is restarting is asked again."""
    deadline = time.monotonic() + _RESTART_SECONDS
    while True:
        try:
            nodes = client.status()["nodes"]
            return next((n for n in nodes if n["name"] == name and n["state"] != "down"), None)
        except CommandError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def _until_settled(client: Client, name: str) -> dict[str, Any]:
    with Bars() as bars:
        seen_at = time.monotonic()
        while time.monotonic() < seen_at + _RESTART_SECONDS:
            doing = "restarting"
            if node := _reachable(client, name):
                if not node["switching"] and node["state"] not in _PASSING:
                    return node
                seen_at, doing = time.monotonic(), node["switching"] or node["state"]
            bars.update({f"{name}: {doing}": (0, 0)})
            time.sleep(0.2)
    raise CommandError(one_line(f"{name} has not come back; run `cakectl doctor` on that node"))


COMMANDS = admin, engine_build, keygen
