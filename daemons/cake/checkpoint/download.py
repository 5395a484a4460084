"""Fetches a model's files from the hub, once its first bytes show that it can be served."""

import errno
import io
from collections.abc import Iterator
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
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    httpx,
)
from huggingface_hub.utils.tqdm import tqdm

from cake.checkpoint import folder, gguf_file, gguf_names
from cake.checkpoint.gguf_header import Header, read_header
from cake.checkpoint.spec import CheckpointError, Progress

_HINTS = {
    folder.CONFIG: "; name a GGUF file as REPO:FILE.gguf or REPO:Q4_K_M",
    folder.INDEX: f" or {folder.WEIGHTS}; cake reads only safetensors and GGUF",
}


class _NoSuchFileError(CheckpointError):
    def __init__(self, file: str) -> None:
        super().__init__(f"the repository has no {file}{_HINTS.get(file, '')}")


def download(repo: str, gguf: str, progress: Progress) -> Path:
    """`gguf` is a file or a tag, or empty for the repository's safetensors."""
    try:
        return _gguf(repo, gguf, progress) if gguf else _folder(repo, progress)
    except errors.GatedRepoError:
        reason = "the repository is gated; accept its terms and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        reason = "no such folder or hub repository; for a private one, set HF_TOKEN"
    except (OSError, httpx.HTTPError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            reason = f"cannot save it in {constants.HF_HUB_CACHE}, which HF_HOME moves: {error}"
        else:  # the client words every failure as a miss in its cache
            missed = isinstance(error, errors.LocalEntryNotFoundError)
            cause = (missed and error.__cause__) or error
            reason = f"no such folder, and {constants.ENDPOINT} did not supply it: {cause}"
    raise CheckpointError(reason)


def _folder(repo: str, progress: Progress) -> Path:
    """The weights come last, so a folder that has them has everything."""
    snapshot = _file(repo, folder.CONFIG, None, progress).parent
    folder.folder_spec(snapshot)  # refuse what we cannot serve before the large files
    for file in folder.OPTIONAL:
        with suppress(_NoSuchFileError):
            _file(repo, file, snapshot.name, progress)
    _file(repo, folder.TOKENIZER, snapshot.name, progress)
    try:
        _file(repo, folder.WEIGHTS, snapshot.name, progress)
    except _NoSuchFileError:
        _file(repo, folder.INDEX, snapshot.name, progress)
        for file in folder.weight_files(snapshot):
            _file(repo, file, snapshot.name, progress)
    return snapshot


def _gguf(repo: str, wanted: str, progress: Progress) -> Path:
    files = [] if wanted.endswith(".gguf") else list_repo_files(repo)
    names = gguf_names.parts(gguf_names.choose(files, wanted))
    progress("checking", 0, 0)
    commits, headers = zip(*(_peek(repo, name) for name in names), strict=True)
    gguf_file.describe(list(headers), with_data=False)  # refuse before the large files
    # The first goes by the branch's name, which is what lets the cache find it with no hub.
    first = _file(repo, names[0], None, progress)
    for name in names[1:]:
        _file(repo, name, commits[0], progress)
    return first


def _peek(repo: str, file: str) -> tuple[str | None, Header]:
    """The commit and the header of a file on the hub, without the rest of it."""
    url = hf_hub_url(repo, file)
    try:
        commit = get_hf_file_metadata(url).commit_hash
    except errors.RemoteEntryNotFoundError:
        raise _NoSuchFileError(file) from None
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


def progress_bar(phase: str, progress: Progress) -> type[tqdm]:
    """Xet storage makes two for a file, of bytes received and bytes written. The further counts."""

    class Bar(tqdm):
        furthest = size = 0

        def __init__(self, *args: Any, **options: Any) -> None:
            options |= {"file": io.StringIO(), "disable": False}
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

        def display(self, *args: Any, **options: Any) -> None:
            Bar.furthest, Bar.size = max(Bar.furthest, self.n), max(Bar.size, self.total or 0)
            progress(phase, int(Bar.furthest), int(Bar.size))

    return Bar


def _file(repo: str, file: str, commit: str | None, progress: Progress) -> Path:
    bar = progress_bar(f"downloading {file}", progress)
    try:
        return Path(hf_hub_download(repo, file, revision=commit, tqdm_class=bar))
    except errors.EntryNotFoundError as error:
        # A mirror's 404 has no error code, and so arrives as the cause of a miss in the cache.
        answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if answer is None or answer.status_code != 404:
            raise
        raise _NoSuchFileError(file) from None
