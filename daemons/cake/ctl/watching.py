"""The commands that look at a daemon."""

import json
from typing import Annotated

import typer
from rich.console import Console

from cake.ctl import display
from cake.ctl.client import Client
from cake.ctl.doctor import examine

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def status(context: typer.Context, as_json: AsJson = False) -> None:
    """Show the nodes, and where each model's layers are."""
    display.report(Client(context.obj).status(), as_json, display.show_status)


def nodes(context: typer.Context, as_json: AsJson = False) -> None:
    """Show each node's devices, memory and link."""
    display.report(Client(context.obj).status()["nodes"], as_json, display.show_nodes)


def health(context: typer.Context, as_json: AsJson = False) -> None:
    """Exit with 0 if the daemon can do its job, else 1."""
    problem = Client(context.obj).status()["problem"]
    text = display.printable(f"unhealthy: {problem}" if problem else "healthy")
    print(json.dumps({"healthy": not problem, "problem": problem}) if as_json else text)
    raise typer.Exit(1 if problem else 0)


def doctor(context: typer.Context, as_json: AsJson = False) -> None:
    """Say what is wrong, and what to do about it."""

    def show(console: Console, findings: list[dict[str, object]]) -> None:
        for finding in findings:
            print("ok     " if finding["ok"] else "PROBLEM", display.printable(finding["text"]))

    findings = [{"ok": ok, "text": text} for ok, text in examine(Client(context.obj).status())]
    display.report(findings, as_json, show)
    raise typer.Exit(0 if all(finding["ok"] for finding in findings) else 1)


def logs(
    context: typer.Context,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new lines.")
    ] = False,
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=0, help="How many to start with.")
    ] = 100,
    as_json: Annotated[bool, typer.Option("--json", help="Log lines are always JSON.")] = False,
) -> None:
    """Print the end of the daemon's log, one JSON object per line."""

    def show(batch: list[str]) -> None:
        print("".join(f"{line}\n" for line in batch), end="", flush=True)

    Client(context.obj).stream("logs", show, lines=lines, follow=follow)


COMMANDS = status, nodes, health, doctor, logs
