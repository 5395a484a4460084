"""Secrets come from the environment or a file that it names, never from a flag."""

import os
from pathlib import Path

from cake.net.identity import weakness
from cake.service.settings import UsageError, bare, read_text, user_path

_LONGEST = 4096
HOW_TO_MAKE_A_KEY = (
    "make one with `cakectl keygen` and give it to every node as CAKE_CLUSTER_KEY, "
    "or in a file that CAKE_CLUSTER_KEY_FILE names"
)


def _credential(variable: str) -> str | None:
    """The file from systemd's LoadCredential=, such as cluster-key for CAKE_CLUSTER_KEY."""
    name = variable.removeprefix("CAKE_").lower().replace("_", "-")
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    return f"{folder}/{name}" if folder and Path(folder, name).exists() else None


def read_secret(variable: str) -> str | None:
    value, given = (bare(os.environ.get(name, "")) for name in (variable, f"{variable}_FILE"))
    if not (file := given or (None if value else _credential(variable))):
        return _checked(value, variable) or None
    if value:
        raise UsageError(f"set {variable} or {variable}_FILE, not both")
    if not (value := bare(read_text(user_path(file)))):
        raise UsageError(f"{file}, which {variable}_FILE names, is empty")
    return _checked(value, file)


def _checked(secret: str, source: str) -> str:
    if len(secret) > _LONGEST:
        raise UsageError(f"{source} is too long for a key, with over {_LONGEST} characters")
    if not secret.isprintable():
        raise UsageError(f"{source} must hold only the key, as one line of UTF-8 text")
    return secret


def read_cluster_key() -> str | None:
    key = read_secret("CAKE_CLUSTER_KEY")
    if key and (reason := weakness(key)):
        raise UsageError(f"the cluster key is too easy to guess: {reason}; {HOW_TO_MAKE_A_KEY}")
    return key
