"""One worker as the master knows it: where it is, what it last said, and how good its link is."""

import itertools
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import trio

from cake.net.address import Address
from cake.net.discovery import INTERVAL
from cake.net.link import Link, LinkError
from cake.service.tasks import Changes
from cake.wire.messages import (
    SILENCE_SECONDS,
    Advert,
    Choice,
    Message,
    Ping,
    Reach,
    Reached,
    Report,
)

_PROBE = 512 << 10  # bytes that time a link


class Node:
    def __init__(self, name: str, choices: Mapping[str, Choice], owner: str | None = None) -> None:
        """The master's own local worker is known by the secret `owner`."""
        self.name, self._choices, self.owner = name, choices, owner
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
        self.reached: dict[int, Reached] = {}
        self.error: str | None = None
        self.answered = False  # if only to refuse
        self.losses, self.stable_at = 0, math.inf

    @property
    def state(self) -> str:
        state = self.report.state if self.session and self.report else "down"
        return "draining" if state == "up" and self.choice.build == "none" else state

    @property
    def names(self) -> list[str]:
        """What a choice of build may be saved under, the most exact first."""
        said = self.report or self.advert
        return [self.key, *map(str, self.given), *([said.name] if said else [])]

    @property
    def choice(self) -> Choice:
        return next((self._choices[name] for name in self.names if name in self._choices), Choice())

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

    def ways_to(self, other: "Node") -> tuple[tuple[str, int], ...]:
        """Every address that may lead there. A wrong one is refused by whoever is at it."""
        assert self.address and other.address
        hosts = [other.address.host, *(other.report.hosts if other.report else ())]
        if other.address.is_loopback and not self.address.is_loopback:
            hosts[0] = self.master_host
        return tuple((host, other.address.port) for host in dict.fromkeys(hosts))

    async def reach(self, other: "Node") -> Reached:
        """Have this worker dial the other."""
        number = next(self._pings)
        with trio.move_on_after(SILENCE_SECONDS):
            await self.send(Reach(number, str(other.worker), self.ways_to(other)))
            await self.pongs.until(lambda: number in self.reached)
        return self.reached.pop(number, Reached(number, None, f"{self.name} did not answer"))

    def has_restarted_as(self, advert: Advert, address: Address) -> bool:
        """Whether this is a new process at its old place, and not a namesake that has moved in."""
        if not (self.advert and self.advert.name == advert.name and address in self.heard):
            return False
        silent = trio.current_time() > self.heard_at + 3 * INTERVAL
        return silent or not self.session or address == self.address

    def is_flapping(self, now: float) -> bool:
        return self.losses > 0 and now < self.stable_at

    def status(self) -> dict[str, Any]:
        report = self.report or Report(self.name, "down", None, "", None, (), (), 0)
        if (choice := self.choice) != report.builds.choice:
            doing = "telling the node" if self.session else "waiting for the node to connect"
            builds = replace(report.builds, choice=choice, switching=doing, switch_error=None)
            report = replace(report, builds=builds)
        return report.status() | {
            "name": self.name,
            "address": str(self.address or (self.given + self.heard)[0]),
            "state": self.state,
            "error": self.error or report.error,
            "hostname": self.advert and self.advert.hostname,
            "os": self.advert and self.advert.system,
            "round_trip": self.round_trip or None,
            "bandwidth": self.bandwidth if self.bandwidth < math.inf else None,
        }
