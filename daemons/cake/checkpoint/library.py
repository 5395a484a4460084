"""The models in the hub's cache that cake could serve: listing them, and deleting one."""

from collections.abc import Iterator
from contextlib import suppress

from huggingface_hub import CachedRepoInfo, errors, scan_cache_dir

from cake.checkpoint import folder
from cake.checkpoint.families import find_family
from cake.checkpoint.locate import cached, cached_folder
from cake.checkpoint.spec import CheckpointError


def _repositories() -> list[CachedRepoInfo]:
    try:
        return [repo for repo in scan_cache_dir().repos if repo.repo_type == "model"]
    except errors.CacheNotFound:
        return []


def _models(repo: CachedRepoInfo) -> Iterator[tuple[str, int]]:
    with suppress(CheckpointError):
        if path := cached_folder(repo.repo_id):
            find_family(folder.read_json(path / folder.CONFIG).get("model_type"), gguf=False)
            yield repo.repo_id, sum(file.stat().st_size for file in folder.files(path))
    for revision in repo.revisions:
        for file in revision.files:
            name = file.file_path.relative_to(revision.snapshot_path).as_posix()
            if name.endswith(".gguf") and cached(repo.repo_id, name):
                yield f"{repo.repo_id}:{name}", file.size_on_disk


def downloaded() -> dict[str, int]:
    """Each model's size in bytes."""
    return dict(sorted(model for repo in _repositories() for model in _models(repo)))


def delete(model: str) -> None:
    """Only ever a download, and only its own files: a repository may hold other models."""
    if model not in downloaded():
        raise CheckpointError(f"{model} is not a downloaded model; see `cakectl models`")
    name, _, file = model.partition(":")
    root = None if file else cached_folder(name)
    names = {path.name for path in folder.files(root)} if root else {file}
    cache = scan_cache_dir()
    files = [
        entry
        for repo in cache.repos
        if (repo.repo_type, repo.repo_id) == ("model", name)
        for revision in repo.revisions
        for entry in revision.files
        if entry.file_path.relative_to(revision.snapshot_path).as_posix() in names
    ]
    cache.delete_files(*files).execute()  # which keeps content that anything else links to
