"""Turns the model that a user named into a local folder or GGUF file, downloading if need be."""

import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from cake.checkpoint import folder
from cake.checkpoint.spec import CheckpointError

Progress = Callable[[str, int, int], None]  # what is happening, bytes done, bytes in all


def locate(model: str, progress: Progress) -> Path:
    """A model that is complete in the hub's cache is used without asking the hub."""
    path = Path(model).expanduser()
    if path.exists():
        return path.absolute()
    repo, _, file = model.partition(":")
    try:
        validate_repo_id(repo)
    except errors.HFValidationError:
        raise CheckpointError("no such file or folder, and not a hub id") from None
    if repo.endswith(".gguf") and not file:
        raise CheckpointError("no such file; name a GGUF file on the hub as REPO:FILE.gguf")
    if file and not file.endswith(".gguf"):
        raise CheckpointError(f"{file!r} is not a GGUF file name; use REPO:FILE.gguf")
    try:
        if file:
            return cached(repo, file) or _download(repo, file, None, progress)
        return cached_folder(repo) or _download_folder(repo, progress)
    except errors.GatedRepoError:
        raise CheckpointError(
            "the repository is gated; accept its terms and set HF_TOKEN"
        ) from None
    except errors.RepositoryNotFoundError:
        raise CheckpointError(
            "no such folder or hub repository; for a private one, set HF_TOKEN"
        ) from None
    except OSError as error:
        raise CheckpointError(f"no such folder, and the hub did not supply it: {error}") from None


def cached(repo: str, file: str) -> Path | None:
    found = try_to_load_from_cache(repo, file)
    return Path(found) if isinstance(found, str) else None


def cached_folder(repo: str) -> Path | None:
    config = cached(repo, folder.CONFIG)
    if config and all(path.exists() for path in folder.files(config.parent)):
        return config.parent
    return None


def _download_folder(repo: str, progress: Progress) -> Path:
    """The weights come last, so a folder that has them has everything."""
    snapshot = _download(repo, folder.CONFIG, None, progress).parent
    folder.folder_spec(snapshot)  # refuse what we cannot serve before the large files
    for file in folder.OPTIONAL:
        with suppress(_NoSuchFileError):
            _download(repo, file, snapshot.name, progress)
    for file in (folder.TOKENIZER, *folder.weight_files(snapshot)):
        _download(repo, file, snapshot.name, progress)
    return snapshot


class _NoSuchFileError(CheckpointError):
    pass


def _download(repo: str, file: str, commit: str | None, progress: Progress) -> Path:
    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options |= {"file": io.StringIO(), "disable": False}
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

        def display(self, *args: Any, **options: Any) -> None:
            progress(f"downloading {file}", int(self.n), int(self.total or 0))

    try:
        return Path(hf_hub_download(repo, file, revision=commit, tqdm_class=Bar))
    except errors.RemoteEntryNotFoundError:
        hint = "; name a GGUF file as REPO:FILE.gguf" if file == folder.CONFIG else ""
        raise _NoSuchFileError(f"the repository has no {file}{hint}") from None
