"""One worker as the master knows it: where it is, what it last said, and how good its link is."""

import itertools
import math
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import trio

from cake.net.address import Address
from cake.net.link import Link, LinkError
from cake.service.tasks import Changes
from cake.wire.messages import SILENCE_SECONDS, Advert, Message, Ping, Report

_PROBE = 512 << 10  # bytes that time a link


class Node:
    def __init__(self, name: str, owner: str | None = None) -> None:
        """The master's own local worker is known by the secret `owner`."""
        self.name, self.owner = name, owner
        self.labels: list[str] = []  # the names that topologies give it
        self.scope = trio.CancelScope()
        self.worker: str | None = None  # which process it is
        self.given: list[Address] = []  # by the user
        self.heard: list[Address] = []  # from its adverts, which may lead elsewhere
        self.advert: Advert | None = None
        self.heard_at = self.known_at = trio.current_time()
        self.address: Address | None = None  # the one that works
        self.master_host = ""  # the address at which it reaches the master's machine
        self.link: Link | None = None
        self.session: str | None = None
        self.report: Report | None = None  # the latest, which outlasts its session
        self.round_trip, self.bandwidth = 0.0, math.inf
        self._pings, self.answered_ping, self.pongs = itertools.count(1), 0, Changes()
        self.error: str | None = None
        self.answered = False  # if only to refuse
        self.losses, self.stable_at = 0, math.inf

    @property
    def state(self) -> str:
        return self.report.state if self.session and self.report else "down"

    @property
    def key(self) -> str:
        """Names it across restarts of either side."""
        return "local" if self.owner else f"{self.report and self.report.name}@{self.address}"

    async def send(self, message: Message) -> None:
        """For tasks that may be cancelled, since a cut frame would end the session."""
        if self.link:
            with trio.move_on_after(SILENCE_SECONDS, shield=True), suppress(LinkError):
                await self.link.send(message)

    async def time_link(self) -> None:
        """Keeps the session's best figures, since a busy moment can only make them worse."""
        trips = [await self._echo(0) for _ in range(5)]
        self.round_trip = min(self.round_trip or math.inf, *trips)
        known = self.bandwidth if self.bandwidth < math.inf else 0
        self.bandwidth = max(known, _PROBE / await self._echo(_PROBE))

    async def _echo(self, size: int) -> float:
        """Seconds until the answer, or until we stop waiting for it."""
        start, number = trio.current_time(), next(self._pings)
        with trio.move_on_after(2 if size else 0.5):
            await self.send(Ping(number, bytes(size)))
            await self.pongs.until(lambda: self.answered_ping >= number)
        return trio.current_time() - start

    def is_flapping(self, now: float) -> bool:
        return self.losses > 0 and now < self.stable_at

    def status(self) -> dict[str, Any]:
        report = self.report or Report(self.name, "down", None, "", None, (), (), 0)
        return asdict(report) | {
            "name": self.name,
            "address": str(self.address or (self.given + self.heard)[0]),
            "state": self.state,
            "error": self.error or report.error,
            "build_choice": "auto",
            "hostname": self.advert and self.advert.hostname,
            "os": self.advert and self.advert.system,
            "round_trip": self.round_trip or None,
            "bandwidth": self.bandwidth if self.bandwidth < math.inf else None,
        }
