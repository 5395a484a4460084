"""What stands in for a registry: a Debian tree and a folder of wheels, made once and kept."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TOP = Path(__file__).parents[2]
CACHE = Path.home() / ".cache" / "cake-deploy"
_PACKAGES = "python3,python3-venv,python3-dev,gcc,libc6-dev,libgomp1,ca-certificates,systemd,dbus"


def require(*programs):
    missing = [name for name in ("debootstrap", "ip", *programs) if not shutil.which(name)]
    if os.geteuid() or missing:
        pytest.skip(f"this needs root and {', '.join(missing) or 'no more'}")
    if sys.version_info[:2] != (3, 11):
        pytest.skip("this fetches wheels for Debian 12's Python, and so needs Python 3.11")


def _kept(name, make):
    if not (folder := CACHE / name).exists():
        shutil.rmtree(draft := CACHE / f"{name}.part", ignore_errors=True)
        draft.mkdir(parents=True)
        make(draft)
        draft.rename(folder)
    return folder


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def debian():
    def make(folder):
        command = ["debootstrap", "--variant=minbase", f"--include={_PACKAGES}", "bookworm"]
        subprocess.run(["unshare", "--mount", *command, folder], check=True)
        shutil.rmtree(folder / "var/cache/apt")

    return _kept(f"debian-{_digest(_PACKAGES)}", make)


def wheels():
    """With torch's CPU build, since the CUDA ones are gigabytes."""

    def make(folder):
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
        index = [] if "PIP_FIND_LINKS" in os.environ else ["--extra-index-url", _TORCH_INDEX]
        wanted = ["--constraint", TOP / "requirements.lock", "torch==2.13.0+cpu", "hatchling", TOP]
        subprocess.run([*pip, *index, *wanted], check=True)

    return _kept(f"wheels-{_digest((TOP / 'requirements.lock').read_text())}", make)


_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"


def checkout(folder):
    """The tracked files, as they are now."""
    listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listed, cwd=TOP, text=True).split("\0"):
        if (TOP / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(TOP / name, folder / name)
    return folder
