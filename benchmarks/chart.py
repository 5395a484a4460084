"""Prints the table again from the files that `make bench` wrote, and draws it as SVG."""

import argparse
from collections.abc import Iterator
from html import escape
from math import ceil
from pathlib import Path

from benchmarks.results import Results

_COLOURS = "#0072b2", "#e69f00", "#009e73", "#cc79a7"  # which colour-blind eyes tell apart
_WIDTH, _LEFT, _RIGHT, _TOP, _BAR, _GAP = 760, 150, 50, 78, 14, 12


def _text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{escape(words)}</text>'


def _line(x: float, top: float, bottom: float, colour: str, width: int = 1) -> str:
    return f'<path d="M{x:.1f} {top}V{bottom}" stroke="{colour}" stroke-width="{width}"/>'


def _box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_BAR - 2}" fill="{colour}"/>'


def svg(results: Results) -> Iterator[str]:
    rows = results.rows
    kinds = list(dict.fromkeys(row.kind for row in rows))
    colours = {kind: _COLOURS[index % len(_COLOURS)] for index, kind in enumerate(kinds)}
    groups = list(dict.fromkeys((row.nodes, row.workload) for row in rows))
    most = ceil(max(max(row.ratio, row.target) for row in rows))
    scale, pitch = (_WIDTH - _LEFT - _RIGHT) / most, len(kinds) * _BAR + _GAP
    bottom = _TOP + len(groups) * pitch
    size = f'viewBox="0 0 {_WIDTH} {bottom + 28}" width="{_WIDTH}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    yield '<rect width="100%" height="100%" fill="#fff"/>'
    yield _text(12, 22, "cake's speed, as a multiple of llama.cpp's best", 'font-weight="bold"')
    yield _text(12, 40, results.title, 'fill="#555"')
    for index, kind in enumerate(kinds):
        yield _box(x := _LEFT + 90 * index, 52, 12, colours[kind]) + _text(x + 17, 62, kind)
    yield _line(x := _LEFT + 90 * len(kinds), 51, 65, "#000", 2) + _text(x + 8, 62, "target")
    for times in range(most + 1):
        yield _line(at := _LEFT + times * scale, _TOP - 4, bottom, "#888" if times == 1 else "#ddd")
        yield _text(at, bottom + 16, f"{times}\N{MULTIPLICATION SIGN}", 'text-anchor="middle"')
    for index, (nodes, workload) in enumerate(groups):
        label = f"{'one node' if nodes == 1 else 'two nodes'}, {workload}"
        yield _text(_LEFT - 8, _TOP + (index + 0.5) * pitch - 2, label, 'text-anchor="end"')
    for row in rows:
        y = _TOP + groups.index((row.nodes, row.workload)) * pitch + kinds.index(row.kind) * _BAR
        yield _box(_LEFT, y, row.ratio * scale, colours[row.kind])
        yield _line(_LEFT + row.target * scale, y, y + _BAR - 2, "#000", 2)
        yield _text(_LEFT + max(row.ratio, row.target) * scale + 5, y + 10, f"{row.ratio:.2f}")
    yield "</svg>\n"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="a later one's rows replace others'")
    parser.add_argument("--output", type=Path, default=Path("docs/images/speed.svg"))
    options = parser.parse_args()
    results = Results.load(options.files)
    options.output.write_text("\n".join(svg(results)), encoding="utf-8")
    print(results.table())


if __name__ == "__main__":
    main()
