"""Whether this worker has anything to offer: a device counts once it is probed and then timed."""

import os
from contextlib import suppress

import trio

from cake.host.builds import own_build
from cake.host.cpus import Cpus
from cake.net.link import LinkError
from cake.service.builds.board import Board
from cake.service.builds.choice import Entry
from cake.service.builds.contender import Contender
from cake.service.builds.verdict import Verdict, judge
from cake.service.daemon import FatalError
from cake.service.logs import log
from cake.service.tasks import Changes, race
from cake.wire.messages import BuildReport, Choice, Measure
from cake.worker.devices import BASELINE, Devices, offers_of
from cake.worker.processes import Processes

_RETRY_SECONDS = 30


class Offering:
    def __init__(
        self, board: Board, device: str, cpus: Cpus, devices: Devices, processes: Processes
    ) -> None:
        self._board, self._device, self._cpus, self._processes = board, device, cpus, processes
        self.devices, self.build, self.changes = devices, own_build(), Changes()
        self.verdict = Verdict(BuildReport(board.choice()), "probing")
        self._timing = "measuring"
        self._error: str | None = None

    @property
    def state(self) -> str:
        return self._timing if self.verdict.state == "up" else self.verdict.state

    @property
    def error(self) -> str | None:
        return self._error if self.verdict.state == "up" else self.verdict.report.notice

    def choose(self, choice: Choice) -> None:
        with suppress(OSError):  # the master says it again with each heartbeat
            self._board.choose(choice)
        self._judge()

    async def run(self) -> None:
        await race(self._contend, self._follow, self._keep_timed)

    async def _contend(self) -> None:
        """Under cake-node, which probes for this build, this only ever waits."""
        async with self._board.joined(Entry(self.build, serving=True)):
            await Contender(self._board, self.build, self._device != "cpu").keep_probed()

    async def _follow(self) -> None:
        while not self._judge().refusal:
            await self._board.pause()
        raise FatalError(self.verdict.refusal)

    def _judge(self) -> Verdict:
        entries, demo = self._board.entries(), bool(os.environ.get("CAKE_DEMO"))
        if any(entry.build == self.build for entry in entries):
            verdict = judge(entries, self._board.choice(), self.build, self._device, demo)
            if verdict != self.verdict:
                self._adopt(verdict)
        return self.verdict

    def _adopt(self, verdict: Verdict) -> None:
        if verdict.report.notice not in (None, self.verdict.report.notice):
            log.error("the GPU cannot be used", error=verdict.report.notice)
        if (offers := offers_of(verdict, self._cpus)) != self.devices.offers:
            self.devices.offers, self._timing = offers, "measuring"
            self._processes.cuda = bool(verdict.cards)
        self.verdict = verdict
        self.changes.announce()

    async def _keep_timed(self) -> None:
        while True:
            await self.changes.until(lambda: self.devices.offers and self._timing != "up")
            offers = self.devices.offers
            await self.measure(BASELINE)
            if offers is self.devices.offers:
                self._timing = "failed" if self._error else "up"
                self.changes.announce()
                if not self._error:
                    log.info("up", build=self.build, devices=[offer.name for offer in offers])
            with trio.move_on_after(_RETRY_SECONDS):
                await self.changes.until(lambda: self._timing != "failed")

    async def measure(self, wanted: Measure) -> None:
        log.info("measuring", kinds=wanted.kinds, dtype=wanted.dtype)
        self._error = None
        try:
            await self.devices.measure(wanted)
        except (LinkError, OSError) as error:
            self._error = f"cannot time the device: {error}"
            log.error("measuring failed", error=self._error)
        self.changes.announce()
        await self._processes.keep_spare()
