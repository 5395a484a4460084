"""The worker's one port: sessions, assignments, and ring connections to pass on to stages."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from hmac import compare_digest
from pathlib import Path
from typing import Any

import trio

from cake.host.gpus import torch_build
from cake.net.address import Address
from cake.net.identity import Identity
from cake.net.link import HANDSHAKE_SECONDS, Link, LinkClosedError, LinkError, accept, greet
from cake.service.logs import log
from cake.service.tasks import Changes, race
from cake.wire import frames
from cake.wire.messages import (
    HEARTBEAT_SECONDS,
    SILENCE_SECONDS,
    Assign,
    Device,
    Failure,
    Hello,
    Ping,
    Report,
)
from cake.worker.assignment import Assignment
from cake.worker.devices import Offer, measure
from cake.worker.processes import Processes
from cake.worker.store import Store

_MOST_STRANGERS = 128  # connections that have yet to prove the key; the oldest makes way


@dataclass(frozen=True)
class Node:
    name: str
    resources: str
    offers: list[Offer]
    identity: Identity
    owner: str | None  # the only session that a master's local worker accepts


class Supervisor:
    def __init__(self, node: Node, store: Store, processes: Processes) -> None:
        self._node, self._store, self._processes = node, store, processes
        self._state, self._build = "measuring", torch_build()
        self._error: str | None = None
        self._devices: list[Device] = []
        self._session: Hello | None = None
        self._assignments: dict[bytes, Assignment] = {}
        self._strangers: list[trio.CancelScope] = []
        self._changes = Changes()

    def report(self) -> Report:
        node, received = self._node, self._store.bytes_received
        devices = tuple(self._devices)
        return Report(
            node.name, self._state, self._error, node.resources, self._build, devices, received
        )

    def status(self) -> dict[str, Any]:
        problem = None if self._state == "up" else self._error or f"the worker is {self._state}"
        return {
            "role": "worker",
            "problem": problem,
            "master": self._session.master if self._session else None,
            "nodes": [asdict(self.report()) | {"build_choice": "auto"}],
            "models": [],
            "stages": [assignment.status() for assignment in self._assignments.values()],
        }

    async def prepare(self, state: Path) -> None:
        log.info("measuring", devices=[offer.id for offer in self._node.offers])
        try:
            for offer in self._node.offers:
                self._devices.append(await measure(offer, self._processes, state))
        except (LinkError, OSError) as error:
            self._error = f"cannot compute on {offer.id}: {error}"
            log.error("failed", error=self._error)
        else:
            log.info("up", devices=[asdict(device) for device in self._devices])
        if self._state == "measuring":
            self._enter("failed" if self._error else "up")
        await self._processes.keep_spare()

    async def drain(self) -> None:
        """Tell the master, and wait for it to let go of every stage."""
        self._enter("draining")
        await self._changes.until(lambda: not self._assignments)

    def _enter(self, state: str) -> None:
        self._state = state
        self._changes.announce()

    async def serve(self, stream: trio.SocketStream) -> None:
        peer = None
        try:
            peer = Address(*stream.socket.getpeername()[:2])
            if opened := await self._open(stream):
                link, request = opened
                await (
                    self._hold_session(link, request)
                    if isinstance(request, Hello)
                    else self._hold_stage(link, request)
                )
        except (LinkError, OSError) as error:
            log.warning("connection dropped", peer=str(peer), error=str(error))

    async def _open(self, stream: trio.SocketStream) -> tuple[Link, Hello | Assign] | None:
        """Authenticate the peer and read its request, unless the connection is for a stage."""
        if len(self._strangers) >= _MOST_STRANGERS:
            self._strangers.pop(0).cancel()
        with trio.move_on_after(HANDSHAKE_SECONDS) as scope:
            self._strangers.append(scope)
            try:
                if (stage := await greet(stream)) == frames.WORKER:
                    link = await accept(stream, self._node.identity)
                    request: Hello | Assign = await link.receive(Hello, Assign)
                    return link, request
                if not (held := self._assignments.get(stage)) or not held.process:
                    raise LinkError("it asked for a stage that is not here")
                held.process.hand_over(stream.socket.fileno())
                return None
            finally:
                with suppress(ValueError):
                    self._strangers.remove(scope)
        raise LinkError("the peer did not answer in time")

    async def _hold_session(self, link: Link, hello: Hello) -> None:
        if self._node.owner and not compare_digest(
            self._node.owner.encode(), hello.session.encode()
        ):
            return await link.send(Failure("this is another master's local worker"))
        if self._session:
            return await link.send(
                Failure(f"it already serves the master {self._session.master!r}")
            )
        self._session = hello
        log.info("master connected", master=hello.master)
        try:
            await race(lambda: self._send_reports(link), lambda: _expect_pings(link))
        finally:
            log.info("master gone", master=hello.master)
            self._session = None
            self._changes.announce()

    async def _send_reports(self, link: Link) -> None:
        while True:
            await link.send(report := self.report())
            with trio.move_on_after(HEARTBEAT_SECONDS):
                await self._changes.until(lambda: self.report() != report)

    async def _hold_stage(self, link: Link, assign: Assign) -> None:
        session = self._session
        targets = {offer.id: offer.target for offer in self._node.offers}
        if not session or not compare_digest(session.session.encode(), assign.session.encode()):
            return await link.send(Failure("the assignment is not from this worker's master"))
        if self._state != "up" or assign.device not in targets:
            return await link.send(Failure(f"the worker cannot offer {assign.device} now"))
        self._assignments[assign.stage] = assignment = Assignment(assign, link, self._changes)
        try:
            await race(
                lambda: assignment.run(
                    targets[assign.device], self._store, self._processes, self._node.identity
                ),
                lambda: self._changes.until(lambda: self._session is not session),
            )
        finally:
            del self._assignments[assign.stage]
            self._changes.announce()


async def _expect_pings(link: Link) -> None:
    with suppress(LinkClosedError):
        while True:
            await link.receive(Ping, within=SILENCE_SECONDS)
