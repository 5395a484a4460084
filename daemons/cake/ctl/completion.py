"""Names that the shell can complete, asked of the running daemon."""

import re
from contextlib import suppress

import typer

from cake.ctl.client import Client
from cake.service.errors import CommandError

_HARMLESS = re.compile(r"[\w@:./+-]+")  # some shells evaluate what they are offered


def _names(context: typer.Context, group: str, field: str) -> list[str]:
    with suppress(CommandError):
        status = Client(context.find_root().params.get("socket")).status()
        return [entry[field] for entry in status[group] if _HARMLESS.fullmatch(entry[field])]
    return []


def node_names(context: typer.Context) -> list[str]:
    return _names(context, "nodes", "name")


def loaded_models(context: typer.Context) -> list[str]:
    return _names(context, "models", "id")
