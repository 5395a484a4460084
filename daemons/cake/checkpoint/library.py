"""The models in the hub's cache that cake could serve: listing them, and deleting one."""

from collections.abc import Iterator
from contextlib import suppress

from huggingface_hub import CachedRepoInfo, errors, scan_cache_dir

from cake.checkpoint import folder, gguf_file
from cake.checkpoint.families import find_family
from cake.checkpoint.locate import cached_folder, cached_gguf, choose_gguf, is_model_file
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
            first = is_model_file(name) and gguf_file.parts(name)[0] == name
            if first and (path := cached_gguf(repo.repo_id, name)):
                size = sum(part.stat().st_size for part in gguf_file.files(path))
                yield f"{repo.repo_id}:{name}", size


def downloaded() -> dict[str, int]:
    """Each model's size in bytes."""
    return dict(sorted(model for repo in _repositories() for model in _models(repo)))


def delete(model: str) -> None:
    """Only ever a download, and only its own files: a repository may hold other models."""
    name, _, file = model.partition(":")
    known = downloaded()
    if file:
        files_here = [key.partition(":")[2] for key in known if key.startswith(f"{name}:")]
        with suppress(CheckpointError):
            file = choose_gguf(files_here, file)
    if (f"{name}:{file}" if file else model) not in known:
        raise CheckpointError(f"{model} is not a downloaded model; see `cakectl models`")
    root = None if file else cached_folder(name)
    names = {path.name for path in folder.files(root)} if root else set(gguf_file.parts(file))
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
