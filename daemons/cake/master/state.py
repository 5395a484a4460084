"""What the master remembers across a restart: the models wanted, and where each one last ran."""

import json
from pathlib import Path

from pydantic import BaseModel, ValidationError

from cake.service.daemon import FatalError
from cake.service.files import write_atomically
from cake.service.settings import ModelOptions

FORMAT = 1

Where = tuple[str, str, int, int]  # a node's key, the device, the first layer and the last


class Wanted(ModelOptions):
    id: str
    source: str
    topology_text: str | None = None


class _Saved(BaseModel):
    format: int = FORMAT
    models: dict[str, Wanted] = {}
    layouts: dict[str, list[Where]] = {}


class State:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "master.json"
        self._saved = self._read() if self._path.exists() else _Saved()
        self.models, self.layouts = self._saved.models, self._saved.layouts

    def _read(self) -> _Saved:
        """A file that cannot be read is left as it is."""
        try:
            document = json.loads(self._path.read_bytes())
            if document["format"] > FORMAT:
                raise FatalError(f"{self._path} was written by a newer cake; upgrade this one")
            return _Saved.model_validate(document)
        except (OSError, ValueError, ValidationError, KeyError, TypeError) as error:
            raise FatalError(f"cannot read {self._path}; repair or remove it: {error}") from None

    def save(self) -> None:
        write_atomically(self._path, self._saved.model_dump_json(indent=1).encode())
