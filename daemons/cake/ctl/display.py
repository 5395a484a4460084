"""Tables and lines for a terminal or a pipe.

Names and answers come from elsewhere, so they are shown only as text. On a terminal a table gives
up its optional columns before it folds a cell. In a pipe nothing is dropped, folded or coloured.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LAYOUT = re.compile(r"[\t\n\u2028-\u202e\u2066-\u2069]")  # new lines, and changes of direction
_GOOD, _BAD, _QUIET = (
    ("up", "ready", "completed"),
    ("down", "failed", "gpu lost"),
    ("drained", "downloaded"),
)
_GAP = 2


def printable(text: object) -> str:
    """Without the control characters that a terminal would obey."""
    return _CONTROLS.sub("", str(text))


def one_line(text: object) -> str:
    """Printable, and unable to pass for a line of ours."""
    return _LAYOUT.sub(" ", printable(text))


def styled(text: object, style: str = "") -> Text:
    return Text(one_line("" if text is None else text), style)


def state(name: str, text: str | None = None) -> Text:
    colours = {"green": _GOOD, "red": _BAD, "dim": _QUIET}
    return styled(
        text or name, next((c for c, names in colours.items() if name in names), "yellow")
    )


def table(console: Console, headings: str, rows: Iterable[Iterable[object]]) -> None:
    """A heading that ends in "?" is optional: it goes if it is empty, or if room is short."""
    cells = [[c if isinstance(c, Text) else styled(c) for c in row] for row in rows]
    columns = [
        (heading, column)
        for heading, *column in zip(headings.split(), *cells, strict=True)
        if any(column) or not heading.endswith("?")
    ]
    for optional in [entry for entry in reversed(columns) if entry[0].endswith("?")]:
        if sum(_width(*entry) + _GAP for entry in columns) - _GAP > console.width:
            columns.remove(optional)
    grid = Table(box=None, pad_edge=False, padding=(0, _GAP // 2), header_style="dim")
    for heading, _ in columns:
        grid.add_column(heading.removesuffix("?"), overflow="fold")
    for row in zip(*(column for _, column in columns), strict=True):
        grid.add_row(*row)
    console.print(grid)


def _width(heading: str, column: list[Text]) -> int:
    return max(cell_len(heading.removesuffix("?")), *(cell.cell_len for cell in column), 0)


def report(data: Any, as_json: bool, show: Callable[[Console, Any], None]) -> None:
    if as_json:
        print(json.dumps(data, indent=2), flush=True)
    elif sys.stdout.isatty():
        show(Console(), data)
    else:
        console = Console(width=1 << 20, color_system=None)
        with console.capture() as output:
            show(console, data)
        print("\n".join(line.rstrip() for line in output.get().splitlines()), flush=True)
