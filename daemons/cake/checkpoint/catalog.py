"""Checks, hashes and describes a checkpoint once, and keeps the description.

A description is keyed by FORMAT and by the name, size and times of every file, so a changed model
or a newer cake simply makes a new one. Deleting the catalog loses nothing.
"""

import fcntl
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from blake3 import blake3
from pydantic import TypeAdapter, ValidationError

from cake.checkpoint import content, folder, gguf_file
from cake.checkpoint.compressed import PARTS
from cake.checkpoint.locate import locate
from cake.checkpoint.quantize import convert, quantized
from cake.checkpoint.spec import CheckpointError, Progress, Spec, Tensor

FORMAT = 2
_DESCRIPTION, _SOURCES, _QUANTIZED = "checkpoint.json", "sources.json", "quantized.bin"
_LFS = b"version https://git-lfs"


@dataclass(frozen=True)
class Checkpoint:
    spec: Spec
    tensors: dict[str, Tensor]
    digests: dict[str, str]
    stop_ids: tuple[int, ...]
    sampling: dict[str, int | float]

    @property
    def digest(self) -> str:
        return blake3(repr((self.spec, sorted(self.digests.items()))).encode()).hexdigest()

    def needed(self, layers: range) -> dict[str, Tensor]:
        """The tensors of a stage that holds `layers`, with their companions."""
        names = (name + part for name in self.spec.shapes(layers) for part in ("", *PARTS))
        return {name: self.tensors[name] for name in names if name in self.tensors}


def open_checkpoint(
    model: str, catalog: Path, progress: Progress, quantize: str | None = None
) -> tuple[Checkpoint, Path]:
    """Return the description and the folder that holds its tokenizer."""
    try:
        path = locate(model, progress)
        files = folder.files(path) if path.is_dir() else gguf_file.files(path)
        entry = catalog / (_key(files) + (f"-{quantize}" if quantize else ""))
        adapter = TypeAdapter(Checkpoint)
        with suppress(FileNotFoundError, ValidationError):
            return adapter.validate_json((entry / _DESCRIPTION).read_bytes()), entry
        shutil.rmtree(entry, ignore_errors=True)
        catalog.mkdir(parents=True, exist_ok=True)
        prune(catalog)
        with TemporaryDirectory(prefix="draft-", dir=catalog) as work, _locked(Path(work)):
            draft = Path(work) / "entry"
            _refuse_pointers(files)
            checkpoint = _describe(path, draft, progress)
            if quantize:
                checkpoint = _quantize(checkpoint, quantize, draft, entry, progress)
            (draft / _SOURCES).write_text(json.dumps([str(file) for file in files]))
            (draft / _DESCRIPTION).write_bytes(description := adapter.dump_json(checkpoint))
            with suppress(OSError):  # another process got there first
                draft.rename(entry)
        # As it will be read next time: a 1 that comes back as 1.0 would change the digest.
        return adapter.validate_json(description), entry
    except CheckpointError as error:
        raise CheckpointError(f"cannot serve {model}: {error}") from None
    except Exception as error:  # the libraries that parse these files raise every type
        raise CheckpointError(f"cannot read {model}: {type(error).__name__}: {error}") from error


@contextmanager
def _locked(draft: Path) -> Iterator[None]:
    with (draft / "lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def prune(catalog: Path) -> None:
    """Drop the entries whose model has changed or gone, and drafts that nobody is writing."""
    for written in catalog.glob("draft-*/entry"):
        with suppress(OSError), _locked(written.parent):
            shutil.rmtree(written.parent)
    for sources in catalog.glob(f"v*/{_SOURCES}"):
        with suppress(CheckpointError, OSError, ValueError):
            if sources.parent.name.startswith(_key([*map(Path, json.loads(sources.read_text()))])):
                continue
        shutil.rmtree(sources.parent, ignore_errors=True)


def _key(paths: list[Path]) -> str:
    for path in paths:
        if not path.is_file():
            raise CheckpointError(f"{path} is {'not a file' if path.exists() else 'missing'}")
    stats = [(str(path), path.stat()) for path in paths]
    identity = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    return f"v{FORMAT}-{blake3(repr(identity).encode()).hexdigest(16)}"


def _refuse_pointers(files: list[Path]) -> None:
    for file in files:
        if next(content.pieces(file, 0, len(_LFS))) == _LFS:
            raise CheckpointError(f"{file} is only a Git LFS pointer; run `git lfs pull` there")


def _describe(path: Path, tokenizer_folder: Path, progress: Progress) -> Checkpoint:
    progress("reading", 0, 0)
    contents = (folder.read_folder if path.is_dir() else gguf_file.read_gguf)(
        path, tokenizer_folder
    )
    tensors, distinct = contents.tensors, dict.fromkeys(contents.tensors.values())
    digests, done, total = {}, 0, sum(tensor.size for tensor in distinct)
    for tensor in distinct:
        digests[tensor] = content.digest(tensor.path, tensor.offset, tensor.size)
        done += tensor.size
        progress("hashing", done, total)
    named = {name: digests[tensor] for name, tensor in tensors.items()}
    stop_ids = tuple(id for id in contents.stop_ids if 0 <= id < contents.spec.vocabulary)
    return Checkpoint(contents.spec, tensors, named, stop_ids, contents.sampling)


def _quantize(
    checkpoint: Checkpoint, choice: str, draft: Path, entry: Path, progress: Progress
) -> Checkpoint:
    """Write the smaller tensors into `draft`, and describe them where they will be, in `entry`."""
    tensors, digests = dict(checkpoint.tensors), dict(checkpoint.digests)
    targets = {t: quantized(name, t, choice) for name, t in tensors.items()}
    targets = {source: target for source, target in targets.items() if target != source}
    if not targets:
        raise CheckpointError("it is already quantised; leave out --quantize")
    total, written = sum(target.size for target in targets.values()), {}
    with (draft / _QUANTIZED).open("wb") as file:
        for source, target in targets.items():
            placed = replace(target, path=str(entry / _QUANTIZED), offset=file.tell())
            hasher = blake3()
            for piece in convert(source, target.kind):
                hasher.update(piece)
                file.write(piece)
                progress("quantising", file.tell(), total)
            written[source] = placed, hasher.hexdigest()
    for name, tensor in checkpoint.tensors.items():
        if tensor in written:
            tensors[name], digests[name] = written[tensor]
    return replace(checkpoint, tensors=tensors, digests=digests)
