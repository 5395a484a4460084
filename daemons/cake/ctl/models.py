"""The commands that act on models. Those that can, start a private master if none runs."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from cake.ctl import display, views
from cake.ctl.bars import follow
from cake.ctl.client import Client
from cake.ctl.completion import loaded_models
from cake.ctl.options import MODEL_HELP, Cpus, Pin, naming
from cake.ctl.private import a_master
from cake.ctl.watching import AsJson
from cake.service.errors import CommandError
from cake.service.settings import ModelOptions, UsageError, read_text

Model = Annotated[str, typer.Argument(help=MODEL_HELP)]
Topology = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A YAML file that says who holds which layers.")
]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Turn the command's `**options` into one option for each that the master declares."""
    *parameters, _ = inspect.signature(command).parameters.values()
    for name, field in ModelOptions.model_fields.items():
        text = field.description or ""
        option = typer.Option(
            None, _flag(name), metavar=field.title, help=f"{text[:1].upper()}{text[1:]}."
        )
        parameters.append(
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=str | None
            )
        )
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


def _arguments(parameters: dict[str, Any]) -> dict[str, Any]:
    """Checked here, so that a mistake is a usage error. What is left out, the master decides."""
    given = {n: parameters[n] for n in ModelOptions.model_fields if parameters[n] is not None}
    topology = parameters["topology"]
    if given.get("draft", "off") not in ("off", "ngram"):
        given["draft"] = naming(given["draft"])["source"]
    try:
        checked = ModelOptions.model_validate(given).model_dump(mode="json", exclude_unset=True)
        text = read_text(Path(topology)) if topology else None
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        raise typer.BadParameter(reason, param_hint=_flag(str(problem["loc"][0]))) from None
    except UsageError as error:
        raise typer.BadParameter(str(error), param_hint="--topology") from None
    cpus = {name: parameters[name] for name in ("cpus", "pin")}
    return naming(parameters["model"]) | checked | cpus | {"topology_text": text}


@_with_model_options
def load(
    ctx: typer.Context,
    model: Model,
    alias: Annotated[str | None, typer.Option(metavar="NAME", help="Its id in the API.")] = None,
    topology: Topology = None,
    cpus: Cpus = None,
    pin: Pin = False,
    **options: Any,
) -> None:
    """Serve a model, now and after a restart.

    It returns when the model answers.

    Examples:
    cakectl load HuggingFaceTB/SmolLM2-1.7B-Instruct --alias smol
    cakectl load ./model.gguf --context 8192 --cpus '8 compact' --pin
    """
    arguments = _arguments(ctx.params) | {"id": alias or model}
    follow(Client(ctx.obj), "load", **arguments)
    print(display.one_line(f"{alias or model} is ready"))


@_with_model_options
def plan(
    ctx: typer.Context,
    model: Model,
    topology: Topology = None,
    cpus: Cpus = None,
    pin: Pin = False,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the plan as a topology file.")
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Show where a model would go, and how fast it would run.

    Examples:
    cakectl plan HuggingFaceTB/SmolLM3-3B --quantize q4_0
    cakectl plan ./model.gguf --output plan.yaml
    """
    arguments = _arguments(ctx.params)
    with a_master(ctx.obj) as client:
        result = follow(client, "plan", **arguments)
    display.report(result, as_json, views.show_plan)
    if output:
        try:
            output.write_text(result["topology"], "utf-8")
        except OSError as error:
            raise CommandError(f"cannot write {output}: {error.strerror}") from None


def unload(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="Its id.", autocompletion=loaded_models)],
) -> None:
    """Stop serving a model, and give its memory back.

    Examples:
    cakectl unload smol
    """
    follow(Client(context.obj), "unload", id=model)


def pull(context: typer.Context, model: Model) -> None:
    """Download and check a model.

    Examples:
    cakectl pull HuggingFaceTB/SmolLM2-1.7B-Instruct
    """
    with a_master(context.obj) as client:
        follow(client, "pull", **naming(model))


def models(context: typer.Context, as_json: AsJson = False) -> None:
    """List the models that are loaded or downloaded.

    Examples:
    cakectl models --json | jq '.[].id'
    """
    with a_master(context.obj) as client:
        display.report(follow(client, "models"), as_json, views.show_models)


def rm(context: typer.Context, model: Annotated[str, typer.Argument(help="Its hub id.")]) -> None:
    """Delete a downloaded model.

    Examples:
    cakectl rm HuggingFaceTB/SmolLM2-1.7B-Instruct
    """
    with a_master(context.obj) as client:
        follow(client, "rm", id=model)


COMMANDS = models, pull, plan, load, unload, rm
