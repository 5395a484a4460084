"""What is wrong with a running daemon and its cluster, or with this machine if none runs."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from cake.ctl import display, findings
from cake.ctl.bars import Bars
from cake.ctl.client import Client, find_daemon
from cake.ctl.findings import Finding
from cake.ctl.watching import AsJson
from cake.service.errors import CommandError

Status = dict[str, Any]


def doctor(context: typer.Context, as_json: AsJson = False) -> None:
    """Say what is wrong, and what to do about it.

    With a daemon running it checks that daemon's cluster. Otherwise it checks this machine, with
    the CAKE_ variables that are set. It exits with 1 if it finds a fault.

    Examples:
    cakectl doctor
    CAKE_ROLE=worker CAKE_CLUSTER_KEY_FILE=cluster.key cakectl doctor
    """
    with Bars() as bars:
        bars.update({"checking": (0, 0)})
        found = [finding.as_json() for finding in _examine(context.obj)]
    display.report(found, as_json, _show)
    raise typer.Exit(0 if all(finding["ok"] for finding in found) else 1)


def _show(console: Console, found: list[Status]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(no_wrap=True, style="dim")
    grid.add_column(overflow="fold")
    for finding in found:
        verdict = Text("ok", "green") if finding["ok"] else Text("PROBLEM", "bold red")
        grid.add_row(verdict, finding["check"], display.styled(finding["text"]))
        if finding["remedy"]:
            grid.add_row("", "remedy", display.styled(finding["remedy"], "yellow"))
    console.print(grid)


def _examine(socket: Path | None) -> Iterator[Finding]:
    try:
        if found := socket or find_daemon():
            yield from _daemon(Client(found))
            return
        yield Finding("daemon", "none is running here, so this checks whether one could")
    except CommandError as error:
        remedy = "start the daemon, check --socket, or join the group that owns the socket"
        yield Finding("daemon", str(error), remedy)
    yield from importlib.import_module("cake.ctl.machine").examine()  # slow to import


def _daemon(client: Client) -> Iterator[Finding]:
    status = client.status()
    yield from _master(status) if status["role"] == "master" else _worker(status)
    for node in status["nodes"]:
        yield from _node(node)
    if status["role"] == "master" and (
        joined := sum(n["state"] != "down" for n in status["nodes"])
    ):
        yield Finding(
            "key", f"{joined} of {len(status['nodes'])} nodes have proved that they hold it"
        )
    if status["role"] == "master" and sum(n["state"] == "up" for n in status["nodes"]) > 1:
        yield from _links(client.ask("links"))
    yield from map(_model, status["models"])


def _master(status: Status) -> Iterator[Finding]:
    yield Finding("ports", f"the master serves {status['api']}")
    if not (search := status["discovery"]):
        yield Finding("discovery", "it is off")
    elif search["problem"]:
        fault, _, remedy = search["problem"].rpartition(". ")
        yield Finding("discovery", fault, remedy)
    else:
        where = f"UDP port {search['port']} of {', '.join(search['interfaces'])}"
        yield Finding("discovery", f"listening on {where}")


def _worker(status: Status) -> Iterator[Finding]:
    yield Finding("ports", f"the worker listens on {status['listen']}")
    by_name = "name this worker in the master's --workers"
    advert = status["discovery"]
    for interface, error in advert["interfaces"].items() if advert else ():
        text = f"advertising to UDP port {advert['port']} on {interface}: {error or 'sent'}"
        remedy = f"let it through the firewall, leave it out with --interfaces, or {by_name}"
        yield Finding("discovery", text, remedy if error else None)
    if status["master"]:
        yield Finding("key", f"the master {status['master']} has the same key, and is connected")
    else:
        remedy = (
            f"give the master the same cluster key and a way through firewalls to "
            f"{status['listen']}. If broadcasts miss it, {by_name}"
        )
        yield Finding("master", "no master has connected", remedy)


def _node(node: Status) -> Iterator[Finding]:
    name, error = node["name"], node["error"]
    if node["state"] == "down":
        yield _lost(node)
        return
    text = f"{name} is {node['state']}" + (
        f": {error}" if error and error != node["notice"] else ""
    )
    remedy = "see `cakectl logs` on that node" if error else None
    yield Finding("node", text, node["notice"] or remedy)
    yield from findings.builds(name, node["driver"], node["probes"])
    if node["switch_error"]:
        text = f"{name} did not take {node['build_choice']}: {node['switch_error']}"
        yield Finding("build", text, "mend that, or choose auto with `cakectl engine-build`")
    for device in node["devices"]:
        yield findings.memory(f"{name}, {device['id']} ({device['name']})", device["memory"])
    if node["disk_free"] is not None:
        yield findings.disk(name, node["disk_free"])


def _lost(node: Status) -> Finding:
    text = f"{node['name']} is down: {node['error'] or 'it has not answered yet'}"
    if "cluster key" in text:
        return Finding("key", text, "give every node the same CAKE_CLUSTER_KEY")
    remedy = f"run `cakectl doctor` on it, and let TCP through to {node['address']}"
    return Finding("node", text, remedy)


def _links(links: list[Status]) -> Iterator[Finding]:
    """Stages send straight to each other, so every pair must connect."""
    for link in links:
        if link["error"]:
            remedy = f"let {link['from']} through to the --listen port of {link['to']}"
            yield Finding("links", "{from} cannot reach {to}: {error}".format(**link), remedy)
    if working := [link["seconds"] for link in links if not link["error"]]:
        text = f"{len(working)} of {len(links)} links between workers open"
        yield Finding("links", f"{text}, the slowest in {max(working) * 1e3:.0f} ms")


def _model(model: Status) -> Finding:
    text = f"{model['id']} is {model['state']}" + (f": {model['error']}" if model["error"] else "")
    if model["state"] in ("ready", "moving"):
        return Finding("model", text)
    if model["state"] == "waiting for capacity":
        return Finding("model", text, "add a node, or load it with --quantize or less --context")
    if model["state"] == "waiting for CPUs":
        return Finding("model", text, "unload what holds them, or load it with fewer --cpus")
    if model["error"]:
        return Finding("model", text, "mend that, or give it up with `cakectl unload`")
    return Finding("model", text, "wait, and follow it with `cakectl status --watch`")


COMMANDS = (doctor,)
