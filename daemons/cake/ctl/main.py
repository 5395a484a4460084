"""cakectl's commands. It exits with 0 if done or healthy, 1 if not, and 2 for wrong usage."""

import json
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from cake.ctl import display
from cake.ctl.client import Client, find_daemon
from cake.ctl.private import private_cluster
from cake.net.identity import new_key
from cake.service.control import CommandError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.callback()
def choose_daemon(
    context: typer.Context,
    socket: Annotated[
        Path | None, typer.Option(envvar="CAKE_SOCKET", help="The daemon's control socket.")
    ] = None,
) -> None:
    """Watch and use a cake cluster."""
    context.obj = socket


@app.command()
def keygen() -> None:
    """Print a new cluster key."""
    print(new_key())


@app.command()
def status(context: typer.Context, as_json: AsJson = False) -> None:
    """Show the nodes, and where each model's layers are."""
    report = Client(context.obj).status()
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        display.show_status(Console(), report)


@app.command()
def health(context: typer.Context, as_json: AsJson = False) -> None:
    """Exit with 0 if the daemon can do its job, else 1."""
    problem = Client(context.obj).status()["problem"]
    text = display.printable(f"unhealthy: {problem}" if problem else "healthy")
    print(json.dumps({"healthy": not problem, "problem": problem}) if as_json else text)
    raise typer.Exit(1 if problem else 0)


@app.command()
def logs(
    context: typer.Context,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new lines.")
    ] = False,
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=0, help="How many to start with.")
    ] = 100,
    as_json: Annotated[bool, typer.Option("--json", hidden=True)] = False,
) -> None:
    """Print the end of the daemon's log, one JSON object per line."""

    def show(batch: list[str]) -> None:
        print("".join(f"{line}\n" for line in batch), end="", flush=True)

    Client(context.obj).stream("logs", show, lines=lines, follow=follow)


@app.command()
def run(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(help="A hub id, REPO:FILE.gguf, a folder or a GGUF file.")
    ],
    prompt: str,
    temperature: Annotated[float | None, typer.Option(min=0, max=2)] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1)] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
) -> None:
    """Stream one answer. If no master runs, start a private one for it."""
    messages = [{"role": "system", "content": system}] if system is not None else []
    messages.append({"role": "user", "content": prompt})
    body = {
        "model": model,
        "messages": messages,
        "temperature": temperature,
        "max_tokens": max_tokens,
    }
    with _master(context.obj, model) as client:
        _wait_until_ready(client, model)
        client.stream("chat", _show_text, body=json.dumps(body).encode())
        print()


def _master(socket: Path | None, model: str) -> AbstractContextManager[Client]:
    found = socket or find_daemon(("master",))
    return nullcontext(Client(found)) if found else private_cluster(model)


def _show_text(text: str) -> None:
    print(display.printable(text), end="", flush=True)


def _wait_until_ready(client: Client, name: str) -> None:
    def current() -> dict[str, Any] | None:
        return next((model for model in client.status()["models"] if model["id"] == name), None)

    with Console(stderr=True).status("starting") as spinner:
        while (model := current()) and model["state"] != "ready" and not model["error"]:
            spinner.update(Text(display.activity(model)))
            time.sleep(0.05)


def main() -> None:
    try:
        app()
    except CommandError as error:
        sys.exit(f"cakectl: {display.printable(error)}")
