"""Turns the model that a user named into a local folder or GGUF file, downloading if need be."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    list_repo_files,
    try_to_load_from_cache,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    httpx,
    validate_repo_id,
)
from huggingface_hub.utils.tqdm import tqdm

from cake.checkpoint import folder, gguf_file
from cake.checkpoint.gguf_file import parts
from cake.checkpoint.gguf_header import Header, read_header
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
    try:
        if file:
            return cached_gguf(repo, file) or _download_gguf(repo, file, progress)
        return cached_folder(repo) or _download_folder(repo, progress)
    except errors.GatedRepoError:
        raise CheckpointError(
            "the repository is gated; accept its terms and set HF_TOKEN"
        ) from None
    except errors.RepositoryNotFoundError:
        raise CheckpointError(
            "no such folder or hub repository; for a private one, set HF_TOKEN"
        ) from None
    except (OSError, httpx.HTTPError) as error:
        raise CheckpointError(f"no such folder, and the hub did not supply it: {error}") from None


def cached(repo: str, file: str) -> Path | None:
    found = try_to_load_from_cache(repo, file)
    return Path(found) if isinstance(found, str) else None


def cached_folder(repo: str) -> Path | None:
    config = cached(repo, folder.CONFIG)
    if config and all(path.exists() for path in folder.files(config.parent)):
        return config.parent
    return None


def choose_gguf(files: Iterable[str], wanted: str) -> str:
    """The file, or first part, that a name or a tag such as Q4_K_M picks."""
    if wanted.endswith(".gguf"):
        return parts(wanted)[0]
    models = {gguf_file.stem(file): parts(file)[0] for file in sorted(files) if is_model_file(file)}
    # UD-Q4_K_M is another mix than Q4_K_M.
    tag = re.compile(rf"(^|(?<!UD)[-_./]){re.escape(wanted)}($|[-./])", re.IGNORECASE)
    found = [file for stem, file in models.items() if tag.search(stem)]
    if len(found) != 1:
        problem = "several GGUF files match" if found else "no GGUF file matches"
        choices = ", ".join(found or models.values()) or "none"
        raise CheckpointError(f"{problem} {wanted!r}; the choices for REPO:FILE are: {choices}")
    return found[0]


def is_model_file(name: str) -> bool:
    """Repositories also keep vision encoders and importance matrices as GGUF."""
    return name.endswith(".gguf") and not re.search(r"mmproj|(^|/)imatrix|imatrix\.gguf", name)


def cached_gguf(repo: str, wanted: str) -> Path | None:
    root = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))
    with suppress(FileNotFoundError, CheckpointError):
        snapshot = root / "snapshots" / (root / "refs/main").read_text()
        files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")]
        paths = [cached(repo, name) for name in parts(choose_gguf(files, wanted))]
        return paths[0] if all(paths) else None
    return None


def _download_gguf(repo: str, wanted: str, progress: Progress) -> Path:
    files = [] if wanted.endswith(".gguf") else list_repo_files(repo)
    names = parts(choose_gguf(files, wanted))
    progress("checking", 0, 0)
    commits, headers = zip(*(_peek(repo, name) for name in names), strict=True)
    gguf_file.describe(list(headers), with_data=False)  # refuse before the large files
    # The first goes by the branch's name, which is what lets the cache find it with no hub.
    first = _download(repo, names[0], None, progress)
    for name in names[1:]:
        _download(repo, name, commits[0], progress)
    return first


def _peek(repo: str, file: str) -> tuple[str | None, Header]:
    """The commit and the header of a file on the hub, without the rest of it."""
    url = hf_hub_url(repo, file)
    try:
        commit = get_hf_file_metadata(url).commit_hash
    except errors.RemoteEntryNotFoundError:
        raise CheckpointError(f"the repository has no {file}") from None
    headers, timeout = build_hf_headers(), constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream(
        "GET", url, headers=headers, timeout=timeout, follow_redirects=True
    ) as response:
        hf_raise_for_status(response)
        return commit, read_header(io.BufferedReader(_Stream(response.iter_bytes())), file)


class _Stream(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._left = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size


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
    except errors.EntryNotFoundError as error:
        # A mirror's 404 has no error code, and so arrives as the cause of a miss in the cache.
        answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if answer is None or answer.status_code != 404:
            raise
        hint = (
            "; name a GGUF file as REPO:FILE.gguf or REPO:Q4_K_M" if file == folder.CONFIG else ""
        )
        raise _NoSuchFileError(f"the repository has no {file}{hint}") from None
