"""The commands that look at a daemon. They import little, since scripts poll them."""

import json
import sys
import time
from typing import Annotated

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from cake.ctl import display, views
from cake.ctl.client import Client
from cake.service.errors import CommandError

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def status(
    context: typer.Context,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Show it anew every second, until Ctrl-C.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the nodes, and where each model's layers are.

    Examples:
    cakectl status --watch
    cakectl status --json | jq '.nodes[].name'
    """
    client = Client(context.obj)
    if not watch:
        display.report(client.status(), as_json, views.show_status)
    elif sys.stdout.isatty() and not as_json:
        _watch_on_screen(client)
    else:
        _watch_in_lines(client, as_json)


def _watch_on_screen(client: Client) -> None:
    """Outlasts a restart of the daemon."""
    console = Console()
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            page = Console(width=console.width, force_terminal=True)
            with page.capture() as output:
                try:
                    views.show_status(page, client.status())
                except CommandError as error:
                    page.print(display.styled(error, "red"))
                page.print(display.styled(f"{time.strftime('%X')}, Ctrl-C to leave", "dim"))
            live.update(Text.from_ansi(output.get()), refresh=True)
            time.sleep(1)


def _watch_in_lines(client: Client, as_json: bool) -> None:
    while True:
        if as_json:
            print(json.dumps(client.status()), flush=True)
        else:
            display.report(client.status(), False, views.show_status)
            print(flush=True)
        time.sleep(1)


def nodes(context: typer.Context, as_json: AsJson = False) -> None:
    """Show each node's CPUs, build, devices, memory and link.

    Examples:
    cakectl nodes
    cakectl --socket /run/cake-worker/worker.sock nodes --json
    """
    display.report(Client(context.obj).status()["nodes"], as_json, views.show_nodes)


def health(context: typer.Context, as_json: AsJson = False) -> None:
    """Exit with 0 if the daemon can do its job, else 1.

    Examples:
    until cakectl health; do sleep 1; done
    """
    problem = Client(context.obj).status()["problem"]
    text = display.one_line(f"unhealthy: {problem}" if problem else "healthy")
    print(json.dumps({"healthy": not problem, "problem": problem}) if as_json else text)
    raise typer.Exit(1 if problem else 0)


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
    """Print the end of the daemon's log, one JSON object per line.

    Examples:
    cakectl logs -f
    cakectl logs -n 5000 | jq 'select(.level == "error")'
    """
    for batch in Client(context.obj).replies("logs", lines=lines, follow=follow):
        print("".join(f"{display.printable(line)}\n" for line in batch), end="", flush=True)


COMMANDS = status, nodes, health, logs
