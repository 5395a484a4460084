"""Child processes that cannot outlive their parent, however it ends.

A child's standard input is a pipe that only its parent holds. It has a session of its own, so a
Ctrl-C reaches only the parent, which can then drain.
"""

import os
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext

import trio

from cake.service.logs import Journal
from cake.service.tasks import background

SETTINGS = ("CAKE_", "CREDENTIALS_DIRECTORY")  # how the variables that configure a daemon begin


def inherited() -> dict[str, str]:
    """What a child gets of our environment: no setting or secret of ours, and no way to systemd."""
    hidden = (*SETTINGS, "NOTIFY_SOCKET")
    return {name: value for name, value in os.environ.items() if not name.startswith(hidden)}


@asynccontextmanager
async def child(
    module: str,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    descriptors: Sequence[int],
    journal: Journal | None,
    grace: float = 0,
    python: str = sys.executable,
) -> AsyncIterator[trio.Process]:
    """Run one of our modules, which has `grace` seconds to stop. Its output goes to `journal`."""
    process = await trio.lowlevel.open_process(
        [python, "-P", "-m", module, *arguments],
        env={**inherited(), **environment},
        pass_fds=descriptors,
        start_new_session=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE if journal else None,
        stderr=subprocess.STDOUT if journal else None,
    )
    assert process.stdin
    async with process.stdin, process.stdout or nullcontext(), background() as nursery:
        if process.stdout and journal:
            nursery.start_soon(_relay, process.stdout, module, journal)
        try:
            yield process
        finally:
            process.terminate()
            with trio.move_on_after(grace, shield=True):
                await process.wait()
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()


async def _relay(output: trio.abc.ReceiveStream, source: str, journal: Journal) -> None:
    rest = b""
    async for data in output:
        *lines, rest = (rest + data).split(b"\n")
        for line in filter(bytes.strip, lines):
            journal.relay(line.decode(errors="replace"), source)


def exit_with_parent() -> None:
    def watch() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def describe_exit(status: int) -> str:
    if status == -9:
        return "was killed, perhaps for lack of memory"
    return f"ended with signal {-status}" if status < 0 else f"exited with status {status}"
