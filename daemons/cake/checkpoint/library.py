"""The models in the hub's cache that cake could serve: finding, listing and deleting them."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, errors, scan_cache_dir
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from cake.checkpoint import folder, gguf_file, gguf_names
from cake.checkpoint.families import find_family
from cake.checkpoint.spec import CheckpointError

_ABANDONED_SECONDS = 3600


def is_repository(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def _root(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))


def _branches(repo: str) -> dict[str, Path]:
    """Each one's snapshot."""
    refs, snapshots = _root(repo) / "refs", _root(repo) / "snapshots"
    files = filter(Path.is_file, refs.rglob("*"))
    return {str(ref.relative_to(refs)): snapshots / ref.read_text() for ref in files}


def cached_folder(repo: str) -> Path | None:
    snapshot = _branches(repo).get("main")
    if snapshot and (snapshot / folder.CONFIG).exists():
        return snapshot if all(path.exists() for path in folder.files(snapshot)) else None
    return None


def _ggufs(repo: str) -> dict[str, Path]:
    """Those that are whole. Fetching one moves `main` on, and leaves the others on no branch."""
    branches, found = _branches(repo), {}
    left = set(_root(repo).glob("snapshots/*")).difference(branches.values())
    oldest_first = sorted(left, key=lambda snapshot: snapshot.stat().st_mtime_ns)
    for snapshot in filter(None, [*oldest_first, branches.get("main")]):
        files = (str(path.relative_to(snapshot)) for path in snapshot.rglob("*.gguf"))
        for name in gguf_names.models(files).values():
            if all(part.exists() for part in gguf_file.files(snapshot / name)):
                found[name] = snapshot / name
    return found


def cached_gguf(repo: str, wanted: str) -> Path | None:
    with suppress(CheckpointError):
        return (known := _ggufs(repo)).get(gguf_names.choose(known, wanted))
    return None


def drop_abandoned(repo: str) -> None:
    """A killed download leaves a part under a name of its own, which the client never resumes."""
    for part in _root(repo).glob("blobs/*.*.incomplete"):
        with suppress(OSError):
            if part.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                part.unlink()


def _models(repo: str) -> Iterator[tuple[str, list[Path]]]:
    with suppress(CheckpointError):
        if path := cached_folder(repo):
            find_family(folder.read_json(path / folder.CONFIG).get("model_type"), gguf=False)
            yield repo, folder.files(path)
    for name, path in _ggufs(repo).items():
        yield f"{repo}:{name}", gguf_file.files(path)


def downloaded() -> dict[str, int]:
    """Each model's size in bytes."""
    roots = sorted(Path(constants.HF_HUB_CACHE).glob("models--*"))
    repos = (root.name.removeprefix("models--").replace("--", "/") for root in roots)
    return {
        model: sum(file.stat().st_size for file in files)
        for repo in filter(is_repository, repos)
        for model, files in sorted(_models(repo))
    }


def delete(model: str) -> None:
    """Only ever a download, and only its own files: a repository may hold other models."""
    repo, _, wanted = model.partition(":")
    names = []
    if is_repository(repo) and wanted and cached_gguf(repo, wanted):
        names = gguf_names.parts(gguf_names.choose(_ggufs(repo), wanted))
    elif is_repository(model):
        names = [file.name for file in dict(_models(repo)).get(repo, [])]
    if not names:
        raise CheckpointError(f"{model} is not a downloaded model; see `cakectl models`")
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    files = [
        entry
        for cached in cache.repos
        if (cached.repo_type, cached.repo_id) == ("model", repo)
        for revision in cached.revisions
        for entry in revision.files
        if str(entry.file_path.relative_to(revision.snapshot_path)) in names
    ]
    cache.delete_files(*files).execute()  # which keeps content that anything else links to
    drop_abandoned(repo)
