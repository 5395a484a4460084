"""cakectl. It exits with 0 if done or healthy, 1 if not, and 2 for wrong usage."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from cake.ctl import models, watching
from cake.ctl.display import printable
from cake.net.identity import new_key
from cake.service.control import CommandError


def choose_daemon(
    context: typer.Context,
    socket: Annotated[
        Path | None, typer.Option(envvar="CAKE_SOCKET", help="The daemon's control socket.")
    ] = None,
) -> None:
    """Watch and use a cake cluster."""
    context.obj = socket


def keygen() -> None:
    """Print a new cluster key."""
    print(new_key())


def main() -> None:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(choose_daemon)
    for command in (*watching.COMMANDS, keygen, *models.COMMANDS):
        app.command()(command)
    try:
        app()
    except CommandError as error:
        sys.exit(f"cakectl: {printable(error)}")
