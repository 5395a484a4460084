"""Telling masters on the LAN that this worker exists."""

import platform
import socket
from collections.abc import Callable, Sequence

import trio

from cake.net import discovery
from cake.net.address import Address
from cake.net.identity import Identity
from cake.service.logs import log
from cake.service.tasks import next_tick
from cake.wire.messages import Advert, Report


class Advertiser:
    def __init__(
        self, worker: str, listener: Address, patterns: Sequence[str], identity: Identity
    ) -> None:
        self._worker, self._listener, self._patterns = worker, listener, patterns
        self._seal = discovery.Seal(identity)
        self.tried: dict[str, str | None] = {}  # each interface, and its error

    async def run(self, report: Callable[[], Report], told: Callable[[], Report | None]) -> None:
        """`told` gives the last report to a master, while there is one and so no hurry."""
        system = f"{platform.system()} {platform.release()}"
        while True:
            now = told() or report()
            devices = tuple((d.id, d.memory, d.tflops, d.backend) for d in now.devices)
            advert = Advert(
                self._worker, now.name, self._listener.port, devices, socket.gethostname(), system
            )
            tried = discovery.broadcast(self._seal.close(advert), self._listener, self._patterns)
            if tried != self.tried:
                log.info("advertising", port=discovery.PORT, interfaces=tried)
            self.tried = tried
            await trio.sleep_until(next_tick(discovery.INTERVAL * (2 if told() else 1)))
