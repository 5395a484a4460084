"""Status as tables. Names and answers come from elsewhere, so they are shown only as text."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from cake.cluster.costs import ANSWER_TOKENS, PROMPT_TOKENS
from cake.cluster.placement import size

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
    return f"{report['phase']} {percent}% of {size(report['total'])}"


def report(data: Any, as_json: bool, show: Callable[[Console, Any], None]) -> None:
    if as_json:
        print(json.dumps(data, indent=2))
    else:
        show(Console(), data)


def show_models(console: Console, models: list[Status]) -> None:
    table(
        console,
        "MODEL STATE SIZE",
        ([m["id"], m["state"], m["size"] and size(m["size"])] for m in models),
    )


def show_plan(console: Console, plan: Status) -> None:
    rows = (
        [s["node"], s["device"], _layers(s), *map(size, s["memory"].values())]
        for s in plan["stages"]
    )
    table(console, "NODE DEVICE LAYERS WEIGHTS KV SCRATCH OFFERED", rows)
    print("\ncontext {context} tokens, KV pool {kv_tokens} tokens".format(**plan))
    speeds = "predicted: prompt {prompt:.0f} tokens/s, decoding {decode:.1f} tokens/s".format(
        **plan["predicted"]
    )
    print(f"{speeds}, for {PROMPT_TOKENS} tokens in and {ANSWER_TOKENS} out")


def _layers(stage: Status) -> str:
    return f"{stage['first_layer']}-{stage['last_layer']}"


def show_nodes(console: Console, nodes: list[Status]) -> None:
    def row(node: Status) -> list[object]:
        devices = [
            f"{d['id']} ({d['tflops']:.2f} TFLOPS, {size(d['memory'])})" for d in node["devices"]
        ]
        link = (
            node.get("bandwidth")
            and f"{node['round_trip'] * 1e3:.1f} ms, {size(node['bandwidth'])}/s"
        )
        received = size(node["weight_bytes_received"])
        return [node["name"], node["state"], node["resources"], "\n".join(devices), link, received]

    table(console, "NODE STATE RESOURCES DEVICES LINK RECEIVED", map(row, nodes))
    for node in nodes:
        if node["error"]:
            console.print(Text(printable(f"{node['name']}: {node['error']}"), "red"))


def _show_stages(console: Console, owner: str, stages: list[Status]) -> None:
    rows = ([s[owner], s["device"], _layers(s), progress(s)] for s in stages)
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
        doing = progress(model["progress"]) if model["progress"] else model["state"]
        line = f"\n{model['id']}: {doing}"
        if model["context"]:
            line += ", context {context}, {running} running, {waiting} waiting".format(**model)
        console.print(Text(printable(line), "bold"))
        _show_stages(console, "node", model["stages"])
    if status["role"] == "worker":
        console.print()
        _show_stages(console, "model", status["stages"])
