"""Listening for workers, and saying what was tried when none is found."""

from collections.abc import Sequence
from typing import Any

import trio

from cake.master.nodes import Nodes
from cake.net import discovery
from cake.net.interfaces import interfaces
from cake.service.logs import log
from cake.wire.messages import Advert

WAIT = 2.5 * discovery.INTERVAL  # long enough to hear every worker, and a free one twice


class Search:
    def __init__(self, nodes: Nodes, patterns: Sequence[str]) -> None:
        self._nodes, self._patterns = nodes, patterns
        self._stranger: str | None = None
        self._error: str | None = None

    def status(self) -> dict[str, Any]:
        listed = [str(interface) for interface in interfaces(self._patterns)]
        return {"port": discovery.PORT, "interfaces": listed, "problem": self._problem(listed)}

    def _problem(self, listed: list[str]) -> str | None:
        if any(node.advert or (node.session and not node.owner) for node in self._nodes.all):
            return None
        where = f"UDP port {discovery.PORT} of {', '.join(listed) or 'no interface'}"
        cause = self._error or "a firewall may drop broadcasts"
        if self._stranger:
            cause = f"{self._stranger} advertises with a different cluster key"
        return f"no worker was heard on {where}: {cause}. Name them with --workers HOST:PORT"

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._listen)
            await trio.sleep(WAIT)
            if problem := self.status()["problem"]:
                log.warning("discovery found no worker", error=problem)

    async def _listen(self) -> None:
        while True:
            try:
                await discovery.listen_for_adverts(self._nodes.identity, self._patterns, self._hear)
            except OSError as error:
                self._error = str(error.strerror)
                await trio.sleep(5)

    def _hear(self, advert: Advert | None, host: str) -> None:
        if advert:
            self._nodes.hear(advert, host)
        else:
            self._stranger = host
