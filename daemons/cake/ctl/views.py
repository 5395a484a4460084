"""How nodes, models, plans and a whole daemon's status are laid out."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from cake.cluster.costs import ANSWER_TOKENS, PROMPT_TOKENS
from cake.cluster.placement import size
from cake.ctl.display import state, styled, table

Status = dict[str, Any]


def _progress(report: Status) -> Text:
    if report["phase"] == "ready" or not report["total"]:
        return state(report["phase"])
    percent = 100 * report["done"] // report["total"]
    return state(report["phase"], f"{report['phase']} {percent}% of {size(report['total'])}")


def _layers(stage: Status) -> str:
    return f"{stage['first_layer']}-{stage['last_layer']}"


def _milliseconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds * 1e3:.1f} ms"


def show_models(console: Console, models: list[Status]) -> None:
    rows = ([m["id"], state(m["state"]), m["size"] and size(m["size"])] for m in models)
    table(console, "MODEL STATE SIZE", rows)


def show_plan(console: Console, plan: Status) -> None:
    def row(stage: Status) -> list[object]:
        memory = [size(stage["memory"][part]) for part in ("weights", "kv", "scratch", "offered")]
        return [stage["node"], stage["device"], _layers(stage), stage["cpus"], *memory]

    table(console, "NODE DEVICE LAYERS CPUS? WEIGHTS KV SCRATCH? OFFERED", map(row, plan["stages"]))
    speeds = "prompt {prompt:.0f} tokens/s, decoding {decode:.1f} tokens/s"
    console.print()
    console.print(styled("context {context} tokens, KV pool {kv_tokens} tokens".format(**plan)))
    if plan["cpu_request"]:
        console.print(styled(f"CPUs: {plan['cpu_request']}"))
    typical = f"for {PROMPT_TOKENS} tokens in and {ANSWER_TOKENS} out"
    console.print(styled(f"predicted: {speeds.format(**plan['predicted'])}, {typical}"))


def _node_rows(node: Status) -> Iterator[list[object]]:
    """One for each device."""
    build, choice = node["build"] or "", node["build_choice"]
    trip, bandwidth = _milliseconds(node.get("round_trip")), node.get("bandwidth")
    link = bandwidth and f"{trip}, {size(bandwidth)}/s"
    before = [node["name"], state(node["state"]), node["resources"], f"{build} ({choice})".strip()]
    after = [link, size(node["weight_bytes_received"])]
    devices = [[d["id"], size(d["memory"]), f"{d['tflops']:.2f}"] for d in node["devices"]]
    for own in devices or [[""] * 3]:
        yield [*before, *own, *after]
        before, after = [""] * len(before), [""] * len(after)


def show_nodes(console: Console, nodes: list[Status], but: Mapping[str, str] = {}) -> None:
    """`but` has the text, for some nodes, that has been shown already."""
    headings = "NODE STATE RESOURCES BUILD? DEVICE MEMORY TFLOPS? LINK? RECEIVED?"
    table(console, headings, (row for node in nodes for row in _node_rows(node)))
    for node in nodes:
        name, refused = node["name"], node["switch_error"]
        refusal = refused and f"it did not take {node['build_choice']}: {refused}"
        for text, colour in (
            (node["error"], "red"),
            (refusal, "red"),
            (node["switching"], "yellow"),
        ):
            if text and text != but.get(name):
                console.print(styled(f"{name}: {text}", colour))


def _show_stages(console: Console, owner: str, stages: list[Status]) -> None:
    def row(stage: Status) -> list[object]:
        weights = "memory" in stage and size(stage["memory"]["weights"])
        times = [_milliseconds(stage.get(f"{part}_seconds")) for part in ("step", "link")]
        place = [stage[owner], stage["device"], _layers(stage), _progress(stage)]
        return [*place, stage.get("cpus"), *times, weights or None]

    if stages:
        headings = f"{owner.upper()} DEVICE LAYERS STATE CPUS? STEP? LINK? WEIGHTS?"
        table(console, headings, map(row, stages))
    for stage in stages:
        for note in stage.get("notes", ()):
            console.print(styled(f"{stage[owner]}: {note}", "yellow"))


def _show_model(console: Console, model: Status) -> None:
    doing = _progress(model["progress"]) if model["progress"] else state(model["state"])
    line = Text.assemble("\n", styled(model["id"], "bold"), ": ", doing)
    if model["context"]:
        line += ", context {context}, {running} running, {waiting} waiting".format(**model)
    if model["cpu_request"]:
        line += styled(f", CPUs {model['cpu_request']}")
    console.print(line)
    if model["error"]:
        console.print(styled(model["error"], "red" if model["state"] == "failed" else "yellow"))
    _show_stages(console, "node", model["stages"])
    if model["moving_to"]:
        console.print("moving to:")
        _show_stages(console, "node", model["moving_to"])


def show_jobs(console: Console, jobs: list[Status]) -> None:
    def row(job: Status) -> list[object]:
        counts = [f"{job['done']}/{job['total']}", job["failed"] or None]
        names = [job["id"], job["name"], job["model"]]
        return [*names, state(job["state"]), *counts, job["cpu_request"]]

    table(console, "JOB NAME? MODEL? STATE DONE FAILED? CPUS?", map(row, jobs))


def show_status(console: Console, status: Status) -> None:
    notices = {node["name"]: node["notice"] for node in status["nodes"] if node["notice"]}
    for name, notice in notices.items():
        console.print(styled(f"{name}: {notice}", "bold yellow"), end="\n\n")
    is_master = status["role"] == "master"
    where = f"API at {status['api']}" if is_master else f"master: {status['master'] or 'none'}"
    problem = "unhealthy" if status["problem"] in notices.values() else status["problem"]
    health = styled(problem or "healthy", "red" if problem else "green")
    console.print(Text.assemble(status["role"], ", ", health, ", ", styled(where), "\n"))
    show_nodes(console, status["nodes"], but=notices)
    for model in status["models"]:
        _show_model(console, model)
    if status.get("jobs"):
        console.print()
        show_jobs(console, status["jobs"])
    if not is_master and status["stages"]:
        console.print()
        _show_stages(console, "model", status["stages"])
