"""The latest commands that changed the cluster, or took long, and how each ended."""

import itertools
import time
from dataclasses import dataclass, field
from typing import Any

from cake.service.control import Handler, Send
from cake.service.errors import CommandError

_KEPT = 8  # that have ended

# What to say of each command while it runs, once it has, and if it fails.
WORDS = {
    "plan": ("Planning {}", "Planned {}", "Could not plan {}"),
    "load": ("Loading {}", "{} is loaded, and answers", "Could not load {}"),
    "unload": ("Unloading {}", "{} is unloaded", "Could not unload {}"),
    "pull": ("Downloading {}", "{} is downloaded", "Could not download {}"),
}


@dataclass
class Action:
    number: int
    command: str
    arguments: dict[str, Any]
    who: str
    text: str
    state: str = "running"  # then "done", "failed", or "left" if its caller hung up
    progress: dict[str, Any] | None = None
    result: Any = None
    at: float = field(default_factory=time.time)


class Actions:
    def __init__(self) -> None:
        self.all: list[Action] = []
        self._numbers = itertools.count(int(time.time()))  # a page may outlast this master

    def add(self, command: str, arguments: dict[str, Any], who: str, done: str = "") -> Action:
        """With `done`, it has already ended, in those words."""
        text = done or WORDS[command][0].format(arguments.get("id"))
        state = "done" if done else "running"
        ended = [action for action in self.all if action.state != "running"]
        self.all = [action for action in self.all if action not in ended[:-_KEPT]]
        self.all.append(Action(next(self._numbers), command, arguments, who, text, state))
        return self.all[-1]

    async def carry_out(self, action: Action, handler: Handler, send: Send | None = None) -> None:
        async def note(reply: dict[str, Any]) -> None:
            if model := reply.get("model"):
                action.progress = model["progress"] or {"phase": model["state"], "total": 0}
            action.result = reply.get("result", action.result)
            if send:
                await send(reply)

        _, done, failed = (w.format(action.arguments.get("id")) for w in WORDS[action.command])
        ending = "left", f"{action.text}: whoever asked did not wait for the end"
        try:
            await handler(action.arguments, note)
            ending = "done", done
        except CommandError as error:
            ending = "failed", f"{failed}: {error}"
            raise
        finally:
            (action.state, action.text), action.progress = ending, None
