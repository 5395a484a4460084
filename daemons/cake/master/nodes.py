"""The workers that the master knows, and its session with each, redialled whenever it ends."""

import math
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import trio

from cake.master.node import Node
from cake.net.address import Address
from cake.net.identity import Identity
from cake.net.link import Link, LinkError, MismatchError, PeerError, dial, first_to_open
from cake.service.logs import log
from cake.service.tasks import Changes, background, next_tick
from cake.wire.messages import (
    HEARTBEAT_SECONDS,
    SILENCE_SECONDS,
    Advert,
    Choice,
    Hello,
    Ping,
    Pong,
    Reached,
    Report,
    Welcome,
)

_SETTLING = 5  # seconds before a new node is trusted with a move, doubled if it keeps being lost
_FORGET = 600  # seconds after a discovered node's last advert
_MOST_ADDRESSES = 8
_STARTING = ("probing", "measuring")


class Nodes:
    def __init__(
        self, name: str, identity: Identity, choices: Mapping[str, Choice], nursery: trio.Nursery
    ) -> None:
        self._name, self.identity, self._choices, self._nursery = name, identity, choices, nursery
        self.all: list[Node] = []
        self.changes = Changes()

    def up(self) -> list[Node]:
        return [node for node in self.all if node.state == "up"]

    async def until_answered(self, patience: float) -> None:
        """Wait for every node to answer, but for none longer than `patience` since it was known.

        One that is starting, which may mean installing a build, has no limit while no other is up.
        """
        while awaited := [n for n in self.all if n.state in _STARTING or not n.answered]:
            only_hope = not self.up() and any(node.state in _STARTING for node in awaited)
            deadline = math.inf if only_hope else max(node.known_at for node in awaited) + patience
            with trio.move_on_at(deadline) as waiting:
                await self.changes.wait()
            if waiting.cancelled_caught:
                log.warning("planning without some workers", workers=[n.name for n in awaited])
                return

    def _at(self, address: Address) -> Node | None:
        return next((node for node in self.all if address in node.given), None)

    def add(self, address: Address, name: str | None = None, owner: str | None = None) -> Node:
        node = self._at(address) or self._start(Node(name or str(address), self._choices, owner))
        node.given.append(address)
        return node

    @contextmanager
    def including(self, hosts: Mapping[Address, str]) -> Iterator[None]:
        """Dial these workers too, and call them by these names, until the block ends."""
        for address, name in hosts.items():
            node = self.add(address, name)
            node.labels.append(name)
            self._name_it(node)
        try:
            yield
        finally:
            for address, name in hosts.items():
                if holder := self._at(address):
                    self._withdraw(holder, address, name)

    def _withdraw(self, node: Node, address: Address, label: str) -> None:
        node.given.remove(address)
        node.labels.remove(label)
        if node.given or node.heard:
            self._name_it(node)
        else:
            self._forget(node)

    def _forget(self, node: Node) -> None:
        self.all.remove(node)
        node.session = None
        node.scope.cancel()
        self.changes.announce()

    def hear(self, advert: Advert, host: str) -> None:
        address = Address(host, advert.port)
        same = [node for node in self.all if node.worker == advert.worker]
        same = same or [node for node in self.all if node.has_restarted_as(advert, address)]
        if same and same[0].worker != advert.worker and same[0].session:
            return  # either that session is about to break, or this advert is an old one
        node = same[0] if same else self._start(Node(advert.name, self._choices))
        node.worker, node.advert, node.heard_at = advert.worker, advert, trio.current_time()
        if address not in node.heard:
            node.heard = [*node.heard, address][-_MOST_ADDRESSES:]
        if not same:
            self._name_it(node)
            log.info("worker discovered", node=node.name, address=str(address))

    def _start(self, node: Node) -> Node:
        self.all.append(node)
        self._nursery.start_soon(self._keep_connected, node)
        return node

    def _name_it(self, node: Node) -> None:
        said, others = node.report or node.advert, {n.name for n in self.all if n is not node}
        name = node.labels[-1] if node.labels else said.name if said else node.name
        place = f"{name}@{node.address or (node.given + node.heard)[0]}"
        node.name = next(n for n in (name, place, f"{place}#{id(node)}") if n not in others)

    async def _keep_connected(self, node: Node) -> None:
        pause = 0.05
        with node.scope:
            while True:
                try:
                    await self._hold_session(node)
                except LinkError as error:
                    pause = 0.05 if node.session else min(2 * pause, 1)
                    self._lose(node, error)
                    await trio.sleep(5 if isinstance(error, MismatchError) else pause)

    def _lose(self, node: Node, error: LinkError) -> None:
        now = trio.current_time()
        if str(error) != node.error:
            log.warning("worker down", node=node.name, error=str(error))
        if node.session:
            node.losses = 1 if now > node.stable_at + _FORGET else node.losses + 1
        # A worker that serves another master may just not have noticed that master's end yet.
        patient = isinstance(error, PeerError) or not node.given
        node.answered |= isinstance(error, MismatchError) or (
            patient and now > node.known_at + 2 * SILENCE_SECONDS
        )
        node.link, node.session, node.error, node.stable_at = None, None, str(error), math.inf
        if not node.given and now > node.heard_at + _FORGET:
            self._forget(node)
        self.changes.announce()

    async def open(self, node: Node, address: Address) -> Link:
        """A new link. Whoever is at `address` must be this node, unless the user gave it."""
        link = await dial(address, self.identity)
        with link.closed_on_error():
            worker = (await link.receive(Welcome, within=SILENCE_SECONDS)).worker
            if worker != node.worker and address not in node.given:
                raise LinkError("a different worker answers there")
            node.worker = worker
        return link

    async def _hold_session(self, node: Node) -> None:
        addresses = list(dict.fromkeys(node.given + node.heard))
        address, link = await first_to_open(addresses, lambda address: self.open(node, address))
        with link:
            if self._merge(node):
                return
            session, node.link = node.owner or secrets.token_hex(16), link
            await link.send(Hello(self._name, session))
            node.report = await link.receive(Report, within=SILENCE_SECONDS)
            node.round_trip, node.bandwidth = 0, math.inf
            node.address, node.master_host = address, link.socket.getsockname()[0]
            node.session, node.error, node.answered = session, None, True
            node.stable_at = trio.current_time() + _SETTLING * 2 ** min(max(node.losses - 1, 0), 7)
            self._name_it(node)
            async with background() as nursery:
                nursery.start_soon(_ping, link)
                nursery.start_soon(node.time_link)
                await self._listen(node, link)

    def _merge(self, node: Node) -> bool:
        """If another entry already has this worker, hand our addresses to that one."""
        twin = next((n for n in self.all if n.link and n.worker == node.worker), None)
        if twin:
            twin.given += node.given
            twin.labels += node.labels
            self._forget(node)
            self._name_it(twin)
        return twin is not None

    async def _listen(self, node: Node, link: Link) -> None:
        logged = None
        while True:
            if node.state != logged:
                log.info(
                    f"worker {(logged := node.state)}", node=node.name, address=str(node.address)
                )
            self.changes.announce()
            if node.report and node.report.builds.choice != node.choice:
                await link.send(node.choice)
            message = await link.receive(Report, Pong, Reached, within=SILENCE_SECONDS)
            if isinstance(message, Report):
                node.report = message
            elif isinstance(message, Pong):
                node.answered_ping = message.number
            elif isinstance(message, Reached):
                node.reached[message.number] = message
            node.pongs.announce()


async def _ping(link: Link) -> None:
    while True:
        await link.send(Ping())
        await trio.sleep_until(next_tick(HEARTBEAT_SECONDS))
