"""The worker's one port: sessions, assignments, and ring connections to pass on to stages."""

import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hmac import compare_digest
from pathlib import Path
from typing import Any

import trio

from cake.host.cpus import Cpus
from cake.net.address import Address
from cake.net.identity import Identity
from cake.net.interfaces import reaching
from cake.net.link import (
    HANDSHAKE_SECONDS,
    Link,
    LinkClosedError,
    LinkError,
    accept,
    dial,
    first_to_open,
    greet,
)
from cake.service.logs import log
from cake.service.tasks import next_tick, race
from cake.wire import frames
from cake.wire.messages import (
    HEARTBEAT_SECONDS,
    SILENCE_SECONDS,
    Choice,
    Failure,
    Hello,
    Measure,
    Ping,
    Pong,
    Reach,
    Reached,
    Report,
    Welcome,
)
from cake.wire.stages import Assign
from cake.worker.assignment import Assignment
from cake.worker.offering import Offering
from cake.worker.processes import Processes
from cake.worker.store import Store

_MOST_STRANGERS = 128  # connections that have yet to prove the key; the oldest makes way


@dataclass(frozen=True)
class Node:
    worker: str  # names this process
    name: str
    cpus: Cpus
    folder: Path
    listener: Address
    interfaces: Sequence[str]
    identity: Identity
    owner: str | None  # the only session that a master's local worker accepts


class Supervisor:
    def __init__(
        self,
        node: Node,
        offering: Offering,
        store: Store,
        processes: Processes,
        nursery: trio.Nursery,
    ) -> None:
        self._node, self._offering, self._store = node, offering, store
        self._processes, self._nursery, self._stopping = processes, nursery, False
        self._session: Hello | None = None
        self.told: Report | None = None  # the last report of this session
        self._assignments: dict[bytes, Assignment] = {}
        self._strangers: list[trio.CancelScope] = []
        self._changes = offering.changes

    @property
    def _state(self) -> str:
        if self._stopping or self._offering.verdict.report.choice.build == "none":
            return "draining" if self._stopping or self._assignments else "drained"
        return self._offering.state

    def report(self) -> Report:
        node, held = self._node, Counter[str]()
        for assignment in self._assignments.values():
            held[assignment.device] += assignment.held()
        reachable = (interface.address.ip for interface in reaching(node.listener, node.interfaces))
        return Report(
            name=node.name,
            state=self._state,
            error=self._offering.error,
            resources=node.cpus.resources,
            build=self._offering.build,
            devices=self._offering.devices.describe(held),
            hosts=tuple(str(host) for host in reachable if not host.is_loopback),
            weight_bytes_received=self._store.bytes_received,
            sockets=node.cpus.sockets,
            disk_free=_disk_free(node.folder),
            builds=self._offering.verdict.report,
        )

    def status(self) -> dict[str, Any]:
        report = self.report()
        problem = report.error or f"the worker is {report.state}"
        return {
            "role": "worker",
            "notice": report.builds.notice,
            "problem": None if report.state in ("up", "drained") else problem,
            "master": self._session.master if self._session else None,
            "nodes": [report.status()],
            "models": [],
            "stages": [assignment.status() for assignment in self._assignments.values()],
        }

    async def drain(self) -> None:
        """Tell the master, and wait for it to let go of every stage."""
        self._stopping = True
        self._changes.announce()
        await self._changes.until(lambda: not self._assignments)

    async def serve(self, stream: trio.SocketStream) -> None:
        peer = None
        try:
            peer = Address(*stream.socket.getpeername()[:2])
            if link := await self._open(stream):
                await link.send(Welcome(self._node.worker))
                request = await link.receive(Hello, Assign, within=6 * HANDSHAKE_SECONDS)
                if isinstance(request, Hello):
                    await self._hold_session(link, request)
                elif isinstance(request, Assign):
                    await self._hold_stage(link, request)
        except LinkClosedError:
            pass
        except (LinkError, OSError) as error:
            log.warning("connection dropped", peer=str(peer), error=str(error))

    async def _open(self, stream: trio.SocketStream) -> Link | None:
        """Authenticate the peer, unless the connection is for a stage."""
        if len(self._strangers) >= _MOST_STRANGERS:
            self._strangers.pop(0).cancel()
        with trio.move_on_after(HANDSHAKE_SECONDS) as scope:
            self._strangers.append(scope)
            try:
                if (stage := await greet(stream)) == frames.WORKER:
                    return await accept(stream, self._node.identity)
                if not (held := self._assignments.get(stage)) or not held.process:
                    raise LinkError("it asked for a stage that is not here")
                held.process.hand_over(stream.socket.fileno())
                return None
            finally:
                with suppress(ValueError):
                    self._strangers.remove(scope)
        raise LinkError("the peer did not answer in time")

    async def _hold_session(self, link: Link, hello: Hello) -> None:
        if self._node.owner and not _same(self._node.owner, hello.session):
            return await link.send(Failure("this is another master's local worker"))
        if self._session:
            return await link.send(
                Failure(f"it already serves the master {self._session.master!r}")
            )
        self._session = hello
        log.info("master connected", master=hello.master)
        try:
            return await race(partial(self._send_reports, link), partial(self._obey, link))
        finally:
            log.info("master gone", master=hello.master)
            self._session = self.told = None
            self._changes.announce()

    async def _send_reports(self, link: Link) -> None:
        while True:
            changed, self.told = self._changes.upcoming, self.report()
            await link.send(self.told)
            with trio.move_on_at(next_tick(HEARTBEAT_SECONDS)):
                await changed.wait()

    async def _obey(self, link: Link) -> None:
        while True:
            message = await link.receive(Ping, Measure, Choice, Reach, within=SILENCE_SECONDS)
            if isinstance(message, Measure):
                self._nursery.start_soon(self._offering.measure, message)
            elif isinstance(message, Choice):
                self._offering.choose(message)
            elif isinstance(message, Reach):
                self._nursery.start_soon(_reach, message, self._node.identity, link)
            elif isinstance(message, Ping) and message.number:
                await link.send(Pong(message.number))

    async def _hold_stage(self, link: Link, assign: Assign) -> None:
        session = self._session
        targets = {offer.id: offer.target for offer in self._offering.devices.offers}
        if not session or not _same(session.session, assign.session):
            return await link.send(Failure("the assignment is not from this worker's master"))
        if self._state != "up" or assign.device not in targets:
            return await link.send(Failure(f"the worker cannot offer {assign.device} now"))
        self._assignments[assign.stage] = assignment = Assignment(assign, link, self._changes)
        tools = self._store, self._processes, self._node.identity
        try:
            return await race(
                partial(assignment.run, targets[assign.device], *tools),
                partial(self._changes.until, lambda: self._session is not session),
            )
        finally:
            del self._assignments[assign.stage]
            self._changes.announce()


async def _reach(reach: Reach, identity: Identity, master: Link) -> None:
    async def attempt(address: Address) -> Link:
        with trio.move_on_after(SILENCE_SECONDS / 2):
            link = await dial(address, identity)
            with link.closed_on_error():
                if (await link.receive(Welcome)).worker != reach.worker:
                    raise LinkError("a different worker answers there")
            return link
        raise LinkError("no answer; a firewall may drop the packets")

    start = trio.current_time()
    try:
        with (await first_to_open([Address(*a) for a in reach.addresses], attempt))[1]:
            reached = Reached(reach.number, trio.current_time() - start, None)
    except LinkError as error:
        reached = Reached(reach.number, None, str(error))
    with suppress(LinkError):
        await master.send(reached)


def _disk_free(folder: Path) -> int:
    with suppress(OSError):  # the folder may have been deleted
        return shutil.disk_usage(folder).free
    return 0


def _same(secret: str, given: str) -> bool:
    return compare_digest(secret.encode(), given.encode())
