"""Status as tables. Names and answers come from elsewhere, so they are shown only as text."""

import re
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

Status = dict[str, Any]

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """Without the control characters that a terminal would obey."""
    return _CONTROLS.sub("", str(text))


def table(console: Console, headings: str, rows: Iterable[Iterable[object]]) -> None:
    grid = Table(box=None, pad_edge=False)
    for heading in headings.split():
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable("" if cell is None else cell)) for cell in row))
    console.print(grid)


def progress(report: Status) -> str:
    if report["phase"] == "ready" or not report["total"]:
        return str(report["phase"])
    percent = 100 * report["done"] // report["total"]
    return f"{report['phase']} {percent}% of {decimal(report['total'])}"


def activity(model: Status) -> str:
    """What a model that is not ready is doing."""
    stages = [f"{stage['node']}: {progress(stage)}" for stage in model["stages"]]
    reading = model["progress"] and progress(model["progress"])
    return printable(reading or ", ".join(stages) or model["state"])


def show_nodes(console: Console, nodes: list[Status]) -> None:
    def row(node: Status) -> list[object]:
        devices = [
            f"{d['id']} ({d['tflops']:.2f} TFLOPS, {decimal(d['memory'])})" for d in node["devices"]
        ]
        received = decimal(node["weight_bytes_received"])
        return [node["name"], node["state"], node["resources"], "\n".join(devices), received]

    table(console, "NODE STATE RESOURCES DEVICES RECEIVED", map(row, nodes))
    for node in nodes:
        if node["error"]:
            console.print(Text(printable(f"{node['name']}: {node['error']}"), "red"))


def _show_stages(console: Console, owner: str, stages: list[Status]) -> None:
    rows = (
        [s[owner], s["device"], f"{s['first_layer']}-{s['last_layer']}", progress(s)]
        for s in stages
    )
    if stages:
        table(console, f"{owner.upper()} DEVICE LAYERS STATE", rows)


def show_status(console: Console, status: Status) -> None:
    where = (
        f"API at {status['api']}"
        if status["role"] == "master"
        else f"master: {status['master'] or 'none'}"
    )
    console.print(Text(printable(f"{status['role']}, {status['problem'] or 'healthy'}, {where}\n")))
    show_nodes(console, status["nodes"])
    for model in status["models"]:
        line = f"\n{model['id']}: {activity(model) if model['progress'] else model['state']}"
        if model["context"]:
            line += ", context {context}, {running} running, {waiting} waiting".format(**model)
        console.print(Text(printable(line), "bold"))
        _show_stages(console, "node", model["stages"])
    if status["role"] == "worker":
        console.print()
        _show_stages(console, "model", status["stages"])
