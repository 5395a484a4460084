"""What the master remembers across a restart: what is wanted, and where each model last ran."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from cake.cluster.placement import Plan
from cake.service.daemon import FatalError
from cake.service.files import write_atomically
from cake.service.settings import CpuOptions, ModelOptions
from cake.wire.messages import Choice

FORMAT = 1


class Where(NamedTuple):
    """A stage of a model's last plan."""

    node: str  # its key
    device: str
    first_layer: int
    last_layer: int
    memory: int = 0  # which the model is owed back, until it is unloaded


def layout_of(plan: Plan) -> list[Where]:
    return [
        Where(s.slot.node, s.slot.device, s.layers[0], s.layers[-1], sum(s.need))
        for s in plan.stages
    ]


class Wanted(ModelOptions, CpuOptions):
    id: str
    source: str
    topology_text: str | None = None
    tenant: str | None = None  # for a draft model, the model whose CPUs it uses


class _Saved(BaseModel):
    format: int = FORMAT
    models: dict[str, Wanted] = {}
    layouts: dict[str, list[Where]] = {}
    builds: dict[str, Choice] = {}  # by one of a node's names


class State:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "master.json"
        self._saved = self._read() if self._path.exists() else _Saved()
        self.models, self.builds = self._saved.models, self._saved.builds

    def _read(self) -> _Saved:
        """A file that cannot be read is left as it is."""
        try:
            document = json.loads(self._path.read_bytes())
            if document["format"] > FORMAT:
                raise FatalError(f"{self._path} was written by a newer cake; upgrade this one")
            return _Saved.model_validate(document)
        except (OSError, ValueError, ValidationError, KeyError, TypeError) as error:
            raise FatalError(f"cannot read {self._path}; repair or remove it: {error}") from None

    def layout(self, wanted: Wanted) -> list[Where]:
        """Where the model last ran under the same strategy. A topology says so for itself."""
        if wanted.topology_text is not None:
            return []
        return self._saved.layouts.get(f"{wanted.strategy} {wanted.id}", [])

    def remember(self, wanted: Wanted, plan: Plan) -> None:
        self._keep(wanted, layout_of(plan))

    def release(self, wanted: Wanted) -> None:
        if layout := self.layout(wanted):
            self._keep(wanted, [where._replace(memory=0) for where in layout])

    def _keep(self, wanted: Wanted, layout: list[Where]) -> None:
        if wanted.topology_text is None:
            self._saved.layouts[f"{wanted.strategy} {wanted.id}"] = layout
            with suppress(OSError):  # without it, a restart at worst sends some weights again
                self.save()

    def save(self) -> None:
        write_atomically(self._path, self._saved.model_dump_json(indent=1).encode())
