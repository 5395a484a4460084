"""Turns the model that a user named into a local folder or GGUF file, downloading if need be."""

import os
from pathlib import Path

from cake.checkpoint import library
from cake.checkpoint.download import download
from cake.checkpoint.spec import CheckpointError, Progress


def locate(model: str, progress: Progress) -> Path:
    """A model that is complete in the hub's cache is used without asking the hub."""
    path = os.path.expanduser(model)  # noqa: PTH111, as Path's methods raise for odd names
    if os.path.exists(path):  # noqa: PTH110
        return Path(path).absolute()
    repo, _, file = model.partition(":")
    if file.startswith("//"):
        raise CheckpointError("it is a URL; name a model on the hub as ORG/REPO or ORG/REPO:Q4_K_M")
    if not library.is_repository(repo):
        raise CheckpointError("no such file or folder, and not a hub id")
    if repo.endswith(".gguf") and not file:
        raise CheckpointError("no such file; name a GGUF file on the hub as REPO:FILE.gguf")
    library.drop_abandoned(repo)
    if found := library.cached_gguf(repo, file) if file else library.cached_folder(repo):
        return found
    return download(repo, file, progress)
