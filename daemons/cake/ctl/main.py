"""cakectl. It exits with 0 if done or healthy, 1 if not, and 2 for wrong usage."""

import importlib
import inspect
import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from cake.ctl.display import printable
from cake.service.errors import CommandError

MODULES = "watching", "talking", "managing", "doctor", "models", "jobs"  # the lightest first


class _Commands(TyperGroup):
    """Imports no more modules than it takes to find the command."""

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        for module in MODULES:
            if cmd_name not in self.commands:
                self._add(module)
        return self.commands.get(cmd_name)

    def list_commands(self, ctx: Any) -> list[str]:
        for module in MODULES:
            self._add(module)
        return list(self.commands)

    def _add(self, module: str) -> None:
        app = typer.Typer(rich_markup_mode=None)
        for command in importlib.import_module(f"cake.ctl.{module}").COMMANDS:
            app.command(help=_help(command))(command)
        self.commands.update(typer.main.get_group(app).commands)


def _help(command: Callable[..., None]) -> str:
    """The docstring. Click leaves a paragraph unwrapped if it starts with a backspace."""
    text, heading, examples = (inspect.getdoc(command) or "").partition("Examples:")
    return f"{text}\b\n{heading}" + examples.replace("\n", "\n  ") if heading else text


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version  # slow to import, and needed only here

        print(f"cakectl {version('cake-cluster')}")
        raise typer.Exit


def choose_daemon(
    context: typer.Context,
    socket: Annotated[
        Path | None, typer.Option(envvar="CAKE_SOCKET", help="The daemon's control socket.")
    ] = None,
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Watch and use a cake cluster.

    Examples:
    cakectl chat HuggingFaceTB/SmolLM2-360M-Instruct
    cakectl status --watch
    cakectl load --help
    """
    context.obj = socket


def application() -> typer.Typer:
    app = typer.Typer(
        cls=_Commands,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
    )
    app.callback(help=_help(choose_daemon))(choose_daemon)
    return app


def main() -> None:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a prompt or an answer may not suit the locale
    try:
        application()()
    except (CommandError, OSError) as error:
        sys.exit(f"cakectl: {printable(error)}")
