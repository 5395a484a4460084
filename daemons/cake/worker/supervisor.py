"""The worker's one port: sessions, assignments, and ring connections to pass on to stages."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from hmac import compare_digest
from typing import Any

import trio

from cake.host.gpus import torch_build
from cake.net.address import Address
from cake.net.identity import Identity
from cake.net.interfaces import reaching
from cake.net.link import HANDSHAKE_SECONDS, Link, LinkClosedError, LinkError, accept, greet
from cake.service.logs import log
from cake.service.tasks import Changes, race
from cake.wire import frames
from cake.wire.messages import (
    HEARTBEAT_SECONDS,
    SILENCE_SECONDS,
    Failure,
    Hello,
    Measure,
    Ping,
    Pong,
    Report,
    Welcome,
)
from cake.wire.stages import Assign
from cake.worker.assignment import Assignment
from cake.worker.devices import BASELINE, Devices
from cake.worker.processes import Processes
from cake.worker.store import Store

_MOST_STRANGERS = 128  # connections that have yet to prove the key; the oldest makes way


@dataclass(frozen=True)
class Node:
    worker: str  # names this process
    name: str
    resources: str
    listener: Address
    interfaces: Sequence[str]
    identity: Identity
    owner: str | None  # the only session that a master's local worker accepts


class Supervisor:
    def __init__(
        self,
        node: Node,
        devices: Devices,
        store: Store,
        processes: Processes,
        nursery: trio.Nursery,
    ) -> None:
        self._node, self._devices, self._store = node, devices, store
        self._processes, self._nursery = processes, nursery
        self._state, self._build = "measuring", torch_build()
        self._error: str | None = None
        self._session: Hello | None = None
        self._assignments: dict[bytes, Assignment] = {}
        self._strangers: list[trio.CancelScope] = []
        self._changes = Changes()

    def report(self) -> Report:
        node, held = self._node, Counter[str]()
        for assignment in self._assignments.values():
            held[assignment.device] += assignment.held()
        reachable = (interface.address.ip for interface in reaching(node.listener, node.interfaces))
        return Report(
            name=node.name,
            state=self._state,
            error=self._error,
            resources=node.resources,
            build=self._build,
            devices=self._devices.describe(held),
            hosts=tuple(str(host) for host in reachable if not host.is_loopback),
            weight_bytes_received=self._store.bytes_received,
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

    async def prepare(self) -> None:
        """Come up once each device has computed something."""
        await self._measure(BASELINE)
        while self._error and self._state != "draining":
            self._enter("failed")
            await trio.sleep(30)
            await self._measure(BASELINE)
        if self._state != "draining":
            log.info("up", devices=[asdict(device) for device in self.report().devices])
            self._enter("up")

    async def _measure(self, wanted: Measure) -> None:
        log.info("measuring", kinds=wanted.kinds, dtype=wanted.dtype)
        self._error = None
        try:
            await self._devices.measure(wanted)
        except (LinkError, OSError) as error:
            self._error = f"cannot time the device: {error}"
            log.error("measuring failed", error=self._error)
        self._changes.announce()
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
            self._session = None
            self._changes.announce()

    async def _send_reports(self, link: Link) -> None:
        while True:
            changed = self._changes.upcoming
            await link.send(self.report())
            with trio.move_on_after(HEARTBEAT_SECONDS):
                await changed.wait()

    async def _obey(self, link: Link) -> None:
        while True:
            message = await link.receive(Ping, Measure, within=SILENCE_SECONDS)
            if isinstance(message, Measure):
                self._nursery.start_soon(self._measure, message)
            elif isinstance(message, Ping) and message.number:
                await link.send(Pong(message.number))

    async def _hold_stage(self, link: Link, assign: Assign) -> None:
        session = self._session
        targets = {offer.id: offer.target for offer in self._devices.offers}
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


def _same(secret: str, given: str) -> bool:
    return compare_digest(secret.encode(), given.encode())
