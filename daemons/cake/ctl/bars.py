"""Progress bars on a terminal's standard error: one for a download, or one for each stage."""

from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TextColumn

from cake.ctl.display import printable


class Bars:
    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            DownloadColumn(binary_units=True),
        )
        self._progress = Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        )
        self._tasks: dict[tuple[int, str], TaskID] = {}

    def __enter__(self) -> Self:
        if not self._progress.disable:
            self._progress.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def show(self, model: dict[str, Any]) -> None:
        rows = [(f"{stage['node']}: {stage['phase']}", stage) for stage in model["stages"]]
        reading = model["progress"] or {"phase": "", "done": 0, "total": 0}
        current = dict(enumerate(rows or [(reading["phase"] or model["state"], reading)]))
        for key in [key for key in self._tasks if current.get(key[0], [None])[0] != key[1]]:
            self._progress.remove_task(self._tasks.pop(key))
        for index, (label, report) in current.items():
            if (index, label) not in self._tasks:
                self._tasks[index, label] = self._progress.add_task(printable(label), total=None)
            self._progress.update(
                self._tasks[index, label], completed=report["done"], total=report["total"] or None
            )
