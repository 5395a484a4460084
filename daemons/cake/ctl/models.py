"""The commands that act on models. Those that can, start a private master if none runs."""

import json
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from cake.ctl import display
from cake.ctl.bars import Bars
from cake.ctl.client import Client, find_daemon
from cake.ctl.private import private_cluster
from cake.ctl.watching import AsJson
from cake.service.control import CommandError
from cake.service.settings import Draft, Dtype, Quantize, Strategy, UsageError, read_text

Model = Annotated[str, typer.Argument(help="A hub id, REPO:FILE.gguf, a folder or a GGUF file.")]
Topology = Annotated[
    Path | None, typer.Option(help="A YAML file that says who holds which layers.")
]
Context = Annotated[
    int | None, typer.Option("--context", min=2, help="The longest request, in tokens.")
]
KvTokens = Annotated[
    int | None, typer.Option(min=2, max=1 << 26, help="The KV pool that requests share.")
]


def _master(socket: Path | None, model: str | None = None) -> AbstractContextManager[Client]:
    found = socket or find_daemon(("master",))
    return nullcontext(Client(found)) if found else private_cluster(model)


def _naming(model: str) -> dict[str, Any]:
    """A path is relative to our folder, not to the master's."""
    path = Path(model).expanduser()
    return {"id": model, "source": str(path.absolute()) if path.exists() else model}


def _options(context: typer.Context) -> dict[str, Any]:
    """What `load` and `plan` share."""
    given = context.params
    try:
        text = read_text(Path(given["topology"])) if given["topology"] else None
    except UsageError as error:
        raise typer.BadParameter(str(error), param_hint="--topology") from None
    options = {
        name: given[name] for name in ("strategy", "kv_tokens", "dtype", "quantize", "draft")
    }
    return _naming(given["model"]) | options | {"context": given["length"], "topology_text": text}


def _follow(client: Client, command: str, **arguments: Any) -> Any:
    """Show the command's progress, and return its result."""
    last: dict[str, Any] = {}
    with Bars() as bars:

        def take(reply: dict[str, Any]) -> None:
            last.update(reply)
            if "model" in reply:
                bars.show(reply["model"])

        client.stream(command, take, **arguments)
    return last.get("result")


def load(
    context: typer.Context,
    model: Model,
    alias: Annotated[str | None, typer.Option(help="Its id in the API.")] = None,
    topology: Topology = None,
    strategy: Strategy | None = None,
    length: Context = None,
    kv_tokens: KvTokens = None,
    dtype: Dtype | None = None,
    quantize: Quantize | None = None,
    draft: Draft | None = None,
) -> None:
    """Serve a model, now and after a restart. Returns when it answers."""
    _follow(Client(context.obj), "load", **_options(context) | {"id": alias or model})
    print(display.printable(f"{alias or model} is ready"))


def plan(
    context: typer.Context,
    model: Model,
    topology: Topology = None,
    strategy: Strategy | None = None,
    length: Context = None,
    kv_tokens: KvTokens = None,
    dtype: Dtype | None = None,
    quantize: Quantize | None = None,
    draft: Draft | None = None,
    output: Annotated[
        Path | None, typer.Option(help="Also write the plan as a topology file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show where a model would go and how fast it would run, without loading it."""
    options = _options(context)
    with _master(context.obj) as client:
        result = _follow(client, "plan", **options)
    display.report(result, as_json, display.show_plan)
    if output:
        try:
            output.write_text(result["topology"], "utf-8")
        except OSError as error:
            raise CommandError(f"cannot write {output}: {error.strerror}") from None


def unload(context: typer.Context, model: str) -> None:
    """Stop serving a model, and give its memory back."""
    _follow(Client(context.obj), "unload", id=model)


def pull(context: typer.Context, model: Model) -> None:
    """Download and check a model."""
    with _master(context.obj) as client:
        _follow(client, "pull", **_naming(model))


def models(context: typer.Context, as_json: AsJson = False) -> None:
    """List the models that are loaded or downloaded."""
    with _master(context.obj) as client:
        display.report(_follow(client, "models"), as_json, display.show_models)


def rm(context: typer.Context, model: str) -> None:
    """Delete a downloaded model."""
    with _master(context.obj) as client:
        _follow(client, "rm", id=model)


def run(
    context: typer.Context,
    model: Model,
    prompt: str,
    temperature: Annotated[float | None, typer.Option(min=0, max=2)] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1)] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
) -> None:
    """Stream one answer. A running master loads the model if it must, and keeps it."""
    messages = [{"role": "system", "content": system}] if system is not None else []
    messages.append({"role": "user", "content": prompt})
    body = {
        "model": model,
        "messages": messages,
        "temperature": temperature,
        "max_tokens": max_tokens,
    }
    with _master(context.obj, model) as client:
        if not _wait_for(client, model):
            _follow(client, "load", **_naming(model))
        client.stream("chat", _show_text, body=json.dumps(body).encode())
        print()


def _show_text(text: str) -> None:
    print(display.printable(text), end="", flush=True)


def _wait_for(client: Client, name: str) -> bool:
    """Return whether the master has the model, once that is ready or has failed."""
    with Bars() as bars:
        while model := next((m for m in client.status()["models"] if m["id"] == name), None):
            if model["state"] == "ready" or model["error"]:
                return True
            bars.show(model)
            time.sleep(0.05)
    return False


COMMANDS = run, pull, models, rm, plan, load, unload
