"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from cake.host.requests import checked_request

MODEL_HELP = "A hub id, REPO:FILE.gguf, a folder or a GGUF file."


def _cpu_request(text: str | None) -> str | None:
    try:
        return None if text is None else checked_request(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


Cpus = Annotated[
    str | None,
    typer.Option(
        metavar="REQUEST",
        callback=_cpu_request,
        help="CPUs of its own on each node: all, N, 'N compact', 'N compact!' or 'N scatter'.",
    ),
]
Pin = Annotated[bool, typer.Option("--pin", help="Bind its threads and memory to those CPUs.")]


def naming(model: str) -> dict[str, str]:
    """A model's `id` and `source`. A path is relative to our folder, not to the master's."""
    path = Path(model).expanduser() if model.startswith("~/") else Path(model)
    return {"id": model, "source": str(path.absolute()) if model and path.exists() else model}
