"""Another build of torch for a native node, in a virtual environment over the node's own.

Only torch and its CUDA libraries are fetched. Everything else, cake included, is the running copy.
"""

import hashlib
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from collections import deque
from collections.abc import Callable
from pathlib import Path

import trio

from cake.host.builds import BUILDS, TORCH, title
from cake.service.builds.findings import Fault
from cake.service.children import inherited

_PIP = "-P -m pip install --no-cache-dir --no-input --disable-pip-version-check --only-binary=:all:"


class Overlay:
    def __init__(self, state: Path, build: str, index: str) -> None:
        self._build, self._index = build, f"{index.rstrip('/')}/{BUILDS[build].index}"
        base = hashlib.sha256(repr((sys.prefix, sys.version_info[:2])).encode()).hexdigest()[:8]
        self._folder = state / "builds" / f"{build}-{TORCH}-{base}"
        self._done = self._folder / "installed"
        self.python = str(self._folder / "bin" / "python")

    @property
    def is_installed(self) -> bool:
        return self._done.exists()

    async def install(self, tell: Callable[[str], None]) -> Fault | None:
        try:
            await trio.to_thread.run_sync(self._create)
            if not (failure := await self._fetch(tell)):
                self._done.touch()
                return None
        except OSError as error:
            failure = str(error)
        await trio.to_thread.run_sync(shutil.rmtree, self._folder, True)
        return Fault(
            f"cannot install the {title(self._build)} build: {failure}",
            f"it needs {self._index} (see --torch-index) and 10 GB free in {self._folder.parent}",
        )

    def _create(self) -> None:
        for old in self._folder.parent.glob(f"{self._build}-*"):
            shutil.rmtree(old)
        venv.create(self._folder, symlinks=True)
        packages = sysconfig.get_path("purelib", "venv", {"base": str(self._folder)})
        lines = (f"import site; site.addsitedir({path!a})\n" for path in site.getsitepackages())
        Path(packages, "node.pth").write_text("".join(lines))

    async def _fetch(self, tell: Callable[[str], None]) -> str | None:
        """Returns pip's last error, if it fails."""
        wheel = f"torch=={TORCH}+{BUILDS[self._build].index}"
        pip = await trio.lowlevel.open_process(
            [self.python, *_PIP.split(), f"--index-url={self._index}", wheel],
            env=inherited() | {"TMPDIR": str(self._folder)},  # /tmp may be small, or in memory
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert pip.stdout
        last = deque(["no output"], maxlen=1)
        try:
            async for data in pip.stdout:
                last += filter(None, map(str.strip, data.decode(errors="replace").splitlines()))
                tell(last[0][:200])
            return last[0][:300] if await pip.wait() else None
        finally:
            pip.kill()
            await pip.stdout.aclose()
