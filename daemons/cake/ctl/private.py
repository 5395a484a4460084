"""A master for a command: the one that runs, or else a private one on this machine alone."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from cake.ctl.bars import Bars
from cake.ctl.client import Client, find_daemon
from cake.host.folders import state_folder
from cake.service.errors import CommandError

# What would make the master join other machines, or serve something else.
_NOT_PRIVATE = (
    "CLUSTER_KEY",
    "CLUSTER_KEY_FILE",
    "CONFIG",
    "WORKERS",
    "NO_LOCAL_WORKER",
    "LISTEN",
    "ALIAS",
    "MODEL",
    "TOPOLOGY",
)


def a_master(socket: Path | None, model: str | None = None) -> AbstractContextManager[Client]:
    found = socket or find_daemon(("master",))
    return nullcontext(Client(found)) if found else _private_cluster(model)


@contextmanager
def _private_cluster(model: str | None) -> Iterator[Client]:
    hidden = {f"CAKE_{name}" for name in _NOT_PRIVATE}
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    given = environment.get("CAKE_STATE_DIR")  # never a real master's own, with its saved models
    environment["CAKE_STATE_DIR"] = f"{given}/private" if given else str(state_folder("private"))
    with TemporaryDirectory(prefix="cake-") as folder:
        socket, log = Path(folder) / "master.sock", Path(folder) / "log"
        options = [f"--socket={socket}", "--api=127.0.0.1:0", "--no-discovery"]
        options += [f"--model={model}"] if model else []
        command = [sys.executable, "-P", "-m", "cake.master.main", *options]
        with (
            log.open("wb") as output,
            subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.PIPE,
                stderr=output,
                start_new_session=True,
            ) as master,
        ):
            try:
                with Bars() as bars:
                    bars.update({"starting a private master": (0, 0)})
                    while not socket.exists() and master.poll() is None:
                        time.sleep(0.02)
                yield Client(socket)
            except CommandError as error:
                raise CommandError(_fatal_error(log) or str(error)) from None
            finally:
                master.terminate()
                master.wait()


def _fatal_error(log: Path) -> str | None:
    time.sleep(0.3)  # a master that is giving up closes its socket before it says why
    lines = [line for line in log.read_text().splitlines() if '"event": "cannot run"' in line]
    return json.loads(lines[0])["error"] if lines else None
