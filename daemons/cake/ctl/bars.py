"""Progress bars on standard error, if that is a terminal. They leave nothing behind."""

import sys
from collections.abc import Mapping
from typing import Any, Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Column
from rich.text import Text

from cake.ctl.client import Client
from cake.ctl.display import one_line


class _Amount(ProgressColumn):
    """How much is done and the time left, or without a total, the time so far."""

    def __init__(self, in_bytes: bool) -> None:
        super().__init__(Column(no_wrap=True))
        self._count = DownloadColumn(binary_units=True) if in_bytes else MofNCompleteColumn()

    def render(self, task: Task) -> Text:
        if task.total is None:
            return TimeElapsedColumn().render(task)
        return Text.assemble(self._count.render(task), " ", TimeRemainingColumn().render(task))


class Bars:
    def __init__(self, in_bytes: bool = True) -> None:
        self._progress = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
            BarColumn(bar_width=24),
            _Amount(in_bytes),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            disable=not sys.stderr.isatty(),
        )
        self._tasks: dict[str, TaskID] = {}

    def __enter__(self) -> Self:
        if not self._progress.disable:
            self._progress.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def update(self, bars: Mapping[str, tuple[int, int]]) -> None:
        """Show just these labels, each with what is done and its total, or 0 if none is known."""
        for label in self._tasks.keys() - bars.keys():
            self._progress.remove_task(self._tasks.pop(label))
        for label, (done, total) in bars.items():
            if label not in self._tasks:
                self._tasks[label] = self._progress.add_task(one_line(label), total=None)
            self._progress.update(self._tasks[label], completed=done, total=total or None)

    def show(self, model: dict[str, Any]) -> None:
        """One bar for each of a model's stages, or for whatever comes before it has any."""
        reading = model["progress"] or {"phase": "", "done": 0, "total": 0}
        waiting = ": ".join(filter(None, (model["state"], model["error"])))
        reports = {
            f"{s['node']}, layers {s['first_layer']}-{s['last_layer']}: {s['phase']}": s
            for s in model["stages"]
        } or {reading["phase"] or waiting: reading}
        self.update({label: (r["done"], r["total"]) for label, r in reports.items()})


def follow(client: Client, command: str, /, **arguments: Any) -> Any:
    """Show the command's progress, and return its result."""
    result = None
    with Bars() as bars:
        bars.update({"waiting for the master": (0, 0)})
        for reply in client.replies(command, **arguments):
            result = reply.get("result", result)
            if "model" in reply:
                bars.show(reply["model"])
    return result
