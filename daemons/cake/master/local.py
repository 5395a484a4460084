"""The worker that the master starts on its own machine."""

import os
import secrets
import socket
from pathlib import Path

import trio

from cake.net.address import Address, bound, listen
from cake.service.children import child, describe_exit
from cake.service.daemon import FatalError
from cake.service.logs import Journal, log
from cake.service.settings import MasterSettings

_STARTING_SECONDS = 30
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class LocalWorker:
    """The master binds the port, so a clash is its own error and a restart keeps the address."""

    def __init__(self, settings: MasterSettings, alone: bool) -> None:
        self._settings = settings
        address = Address("127.0.0.1", settings.listen.port) if alone else settings.listen
        if alone and "listen" not in settings.model_fields_set:
            address = address._replace(port=0)  # nobody else needs to know it
        self._listener: socket.socket = listen(address, "--listen")
        host, port = bound(self._listener)
        self.address, self.owner = Address(_LOOPBACK.get(host, host), port), secrets.token_hex(16)

    async def run(self, key: str, state: Path, journal: Journal) -> None:
        descriptor = self._listener.fileno()
        environment = {
            "CAKE_CLUSTER_KEY": key,
            "CAKE_OWNER": self.owner,
            "CAKE_LISTENER": str(descriptor),
            "CAKE_STATE_DIR": str(state),
            "CAKE_NAME": self._settings.name,
            "CAKE_DEVICE": self._settings.device,
            "CAKE_MEMORY": str("" if self._settings.memory is None else int(self._settings.memory)),
            "CAKE_CPUS": self._settings.cpus or "",
            "CAKE_PIN": str(self._settings.pin),
            **{name: os.environ.get(name, "") for name in ("CAKE_BUILD", "CAKE_DEMO")},
            "CAKE_INTERFACES": ",".join(self._settings.interfaces),
            "CAKE_NO_DISCOVERY": "1",
        }
        started = trio.current_time()
        while True:
            async with child(
                "cake.worker.main", [], environment, [descriptor], journal, grace=1.5
            ) as process:
                status = await process.wait()
                await trio.sleep(0.2)  # for its last lines
            if status > 0 and trio.current_time() < started + _STARTING_SECONDS:
                raise FatalError("the local worker could not start; the line before this says why")
            log.error("restarting the local worker", cause=describe_exit(status))
