"""The table's rows, as a JSON file and as Markdown."""

import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.bench import ratios
from benchmarks.race import Result

_VERSION = 1


@dataclass
class Row(Result):
    kind: str
    nodes: int
    workload: str
    target: float

    @property
    def met(self) -> bool:
        return self.ratio >= self.target


@dataclass
class Results:
    title: str
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".part")
        draft.write_text(json.dumps({"version": _VERSION} | asdict(self), indent=1))
        draft.replace(path)

    @classmethod
    def load(cls, paths: list[Path]) -> "Results":
        """A later file's row replaces an earlier one's."""
        files = [json.loads(path.read_bytes()) for path in paths]
        for path, file in zip(paths, files, strict=True):
            if file.get("version") != _VERSION:
                sys.exit(f"{path} does not hold results of version {_VERSION}")
            if file["title"] != files[0]["title"]:
                sys.exit(f"{path} is of {file['title']}, and not of {files[0]['title']}")
        rows = [Row(**row) for file in files for row in file["rows"]]
        latest = {(row.kind, row.nodes, row.workload): row for row in rows}
        return cls(files[0]["title"], [*latest.values()], [n for f in files for n in f["notes"]])

    def table(self) -> str:
        heads = ["Weights", "Nodes", "Workload", "cake", "llama.cpp", "Ratio", "Range", "Target"]
        lines = [[*heads, "llama.cpp's best set-up"], ["---"] * (len(heads) + 1)]
        for row in self.rows:
            each = ratios(row.cake, row.peer)
            rates = (f"{median(rates):.1f}" for rates in (row.cake, row.peer))
            ratio = f"{row.ratio:.2f}x", f"{min(each):.2f} to {max(each):.2f}"
            target = f"{row.target:g}x, {'met' if row.met else 'MISSED'}"
            lines.append([row.kind, str(row.nodes), row.workload, *rates, *ratio, target, row.best])
        rows = (f"| {' | '.join(cells)} |" for cells in lines)
        return "\n".join([f"{self.title}, in tokens/s", "", *rows, "", *self.notes])
