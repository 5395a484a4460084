"""Where a daemon keeps things unless told otherwise: systemd's folders, else XDG's."""

import os
from pathlib import Path


def state_folder(instance: str) -> Path:
    if systemd := os.environ.get("STATE_DIRECTORY"):
        return Path(systemd)
    return (
        Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "cake" / instance
    )


def runtime_folders() -> list[Path]:
    """Where control sockets may be. A daemon uses the first, and cakectl looks in all."""
    systemd, xdg = os.environ.get("RUNTIME_DIRECTORY"), os.environ.get("XDG_RUNTIME_DIR")
    folders = [
        systemd,
        xdg and f"{xdg}/cake",
        state_folder("run"),
        "/run/cake-master",
        "/run/cake-worker",
    ]
    return [Path(folder) for folder in folders if folder]
