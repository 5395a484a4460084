"""The master's sessions with its workers, redialled for as long as it runs."""

import secrets
from dataclasses import asdict
from typing import Any

import trio

from cake.net.address import Address
from cake.net.identity import Identity
from cake.net.link import Link, LinkError, MismatchError, dial
from cake.service.logs import log
from cake.service.tasks import Changes, race
from cake.wire.messages import HEARTBEAT_SECONDS, SILENCE_SECONDS, Hello, Ping, Report


class Node:
    def __init__(self, address: Address, owner: str | None = None) -> None:
        """The master's own local worker is known by the secret `owner`."""
        self.address, self.owner = address, owner
        self.name = str(address)
        self.report: Report | None = None  # the latest, which outlasts its session
        self.session: str | None = None
        self.error: str | None = None
        self.refused = False  # it answered, but with another key or version
        self.master_host = ""  # the address at which this node reaches the master's machine

    @property
    def state(self) -> str:
        return self.report.state if self.session and self.report else "down"

    def status(self) -> dict[str, Any]:
        report = self.report or Report(self.name, "down", None, "", None, (), 0)
        known = {"name": self.name, "address": str(self.address), "state": self.state}
        return (
            asdict(report) | known | {"error": self.error or report.error, "build_choice": "auto"}
        )


class Nodes:
    def __init__(self, name: str, identity: Identity, nodes: list[Node]) -> None:
        self._name, self.identity, self.all = name, identity, nodes
        self.changes = Changes()

    def up(self) -> list[Node]:
        return [node for node in self.all if node.state == "up"]

    def awaited(self) -> list[Node]:
        """The nodes that have not answered yet."""
        return [n for n in self.all if n.state in ("down", "measuring") and not n.refused]

    async def keep_connected(self, node: Node) -> None:
        pause = 0.05
        while True:
            try:
                await self._hold_session(node)
            except LinkError as error:
                pause = 0.05 if node.session else min(2 * pause, 1)
                if str(error) != node.error:
                    log.warning(
                        "worker down", node=node.name, address=str(node.address), error=str(error)
                    )
                node.session, node.error = None, str(error)
                node.refused = isinstance(error, MismatchError)
                self.changes.announce()
            await trio.sleep(5 if node.refused else pause)

    async def _hold_session(self, node: Node) -> None:
        session = node.owner or secrets.token_hex(16)
        with await dial(node.address, self.identity) as link:
            await link.send(Hello(self._name, session))
            node.master_host = link.socket.getsockname()[0]
            await race(lambda: _ping(link), lambda: self._listen(node, link, session))

    async def _listen(self, node: Node, link: Link, session: str) -> None:
        while True:
            report, before = await link.receive(Report, within=SILENCE_SECONDS), node.state
            node.report, node.session, node.error = report, session, None
            if before == "down":
                taken = any(other is not node and other.name == report.name for other in self.all)
                node.name = f"{report.name}@{node.address}" if taken else report.name
            if node.state != before:
                log.info(f"worker {node.state}", node=node.name, address=str(node.address))
            self.changes.announce()


async def _ping(link: Link) -> None:
    while True:
        await link.send(Ping())
        await trio.sleep(HEARTBEAT_SECONDS)
