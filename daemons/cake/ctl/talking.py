"""The commands that ask a model. With no master running, they start a private one."""

import json
import readline
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from cake.ctl.bars import Bars, follow
from cake.ctl.client import Client, find_daemon
from cake.ctl.completion import loaded_models
from cake.ctl.display import one_line, printable
from cake.ctl.options import MODEL_HELP, naming
from cake.ctl.private import a_master
from cake.host.folders import state_folder
from cake.service.errors import CommandError

Temperature = Annotated[float | None, typer.Option(min=0, max=2, help="0 is the most likely text.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="The longest answer.")]
System = Annotated[str | None, typer.Option(help="A system prompt.")]

_HINT = "Ctrl-C stops an answer, /clear starts again, and Ctrl-D or /exit leaves."
_HISTORY_LINES = 1000


class _Conversation:
    def __init__(self, client: Client, model: str, given: dict[str, Any]) -> None:
        self._client, system = client, given["system"]
        settings = {name: given[name] for name in ("temperature", "max_tokens")}
        self._body = {"model": model, "stream": True} | settings
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[dict[str, str]] = []

    def ask(self, prompt: str) -> str | None:
        """Print the answer and return why it ended. An interrupted one is a turn too."""
        question, answer, finish = {"role": "user", "content": prompt}, _Answer(), None
        body = json.dumps(self._body | {"messages": [*self._opening, *self.turns, question]})
        try:
            with closing(self._client.replies("chat", body=body.encode())) as chunks:
                for chunk in chunks:
                    for choice in chunk.get("choices", ()):
                        answer.show(choice["delta"])
                        finish = choice.get("finish_reason")
        finally:
            if answer.begun:
                print(flush=True)
            if answer.pieces:
                self.turns += [question, {"role": "assistant", "content": "".join(answer.pieces)}]
        if finish == "length" and not answer.pieces:  # which would otherwise look like success
            raise CommandError("the limit of tokens was reached before the answer began")
        return finish


class _Answer:
    """Reasoning is dim on a terminal, and stays out of a pipe."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.begun = False

    def show(self, delta: dict[str, Any]) -> None:
        if (thought := delta.get("reasoning_content")) and sys.stdout.isatty():
            self.begun = True
            typer.secho(printable(thought), dim=True, nl=False)
        if text := delta.get("content"):
            gap = "\n\n" if self.begun and not self.pieces else ""
            self.begun = True
            self.pieces.append(text)
            print(gap + printable(text), end="", flush=True)


@contextmanager
def _conversation(context: typer.Context, model: str) -> Iterator[_Conversation]:
    with a_master(context.obj, model) as client:
        if not _wait_for(client, model):
            follow(client, "load", **naming(model))
        yield _Conversation(client, model, context.params)


def _wait_for(client: Client, name: str) -> bool:
    """Return whether the master has the model, once that is ready or has failed."""
    with Bars() as bars:
        bars.update({"waiting for the master": (0, 0)})
        while model := next((m for m in client.status()["models"] if m["id"] == name), None):
            if model["state"] in ("ready", "moving") or model["error"]:
                return True
            bars.show(model)
            time.sleep(0.05)
    return False


def run(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help=MODEL_HELP, autocompletion=loaded_models)],
    prompt: Annotated[str, typer.Argument(help="What to ask.")],
    temperature: Temperature = None,
    max_tokens: MaxTokens = None,
    system: System = None,
) -> None:
    """Stream one answer.

    A running master loads the model if it must, and keeps it.

    Examples:
    cakectl run HuggingFaceTB/SmolLM2-360M-Instruct "Why is the sky blue?"
    cakectl run ./model.gguf "$(cat notes.txt)" --system "Summarise this."
    """
    with _conversation(context, model) as conversation:
        conversation.ask(prompt)


def chat(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(
            help=f"{MODEL_HELP} By default, the one that is loaded.", autocompletion=loaded_models
        ),
    ] = None,
    temperature: Temperature = None,
    max_tokens: MaxTokens = None,
    system: System = None,
) -> None:
    """Talk with a model.

    The arrow keys and Ctrl-R recall earlier lines. Ctrl-C stops an answer, and Ctrl-D leaves.

    Examples:
    cakectl chat
    cakectl chat HuggingFaceTB/SmolLM2-360M-Instruct --temperature 0
    """
    model = model or _only_model(context.obj)
    with _conversation(context, model) as conversation:
        if sys.stdin.isatty() and sys.stdout.isatty():
            typer.secho(f"{one_line(model)}\n{_HINT}", dim=True)
            with _line_editing():
                _converse(conversation)
        else:
            for line in sys.stdin.buffer:
                if prompt := line.decode("utf-8-sig", "replace").strip():
                    conversation.ask(prompt)


def _only_model(socket: Path | None) -> str:
    found = socket or find_daemon(("master",))
    loaded: list[str] = [m["id"] for m in Client(found).status()["models"]] if found else []
    if len(loaded) != 1:
        there = f"these are loaded: {one_line(', '.join(loaded))}" if loaded else "none is loaded"
        raise typer.BadParameter(f"name a model; {there}", param_hint="MODEL")
    return loaded[0]


@contextmanager
def _line_editing() -> Iterator[None]:
    """A folder that cannot be written costs only the history."""
    history = state_folder("cakectl") / "history"
    readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one prompt
    readline.set_history_length(_HISTORY_LINES)
    with suppress(OSError):
        history.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        readline.read_history_file(history)
    try:
        yield
    finally:
        with suppress(OSError):
            readline.write_history_file(history)


def _converse(conversation: _Conversation) -> None:
    while True:
        try:
            print()
            prompt = input(">>> ").strip()
            if prompt == "/exit":
                return None
            if prompt == "/clear":
                conversation.turns.clear()
                typer.secho("This is a new conversation.", dim=True)
            elif prompt == "/help":
                typer.secho(_HINT, dim=True)
            elif prompt and conversation.ask(prompt) == "length":
                typer.secho("The answer reached its limit of tokens.", dim=True)
        except KeyboardInterrupt:
            continue
        except EOFError:
            return print()
        except CommandError as error:
            typer.secho(one_line(error), fg="red", err=True)


COMMANDS = run, chat
