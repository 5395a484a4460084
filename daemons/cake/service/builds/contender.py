"""One build's part in the choice: it is fetched and probed when that would change something."""

import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import trio

from cake.host.builds import title
from cake.host.cards import Gpu, Survey
from cake.service.builds import probe as probing
from cake.service.builds.board import Board
from cake.service.builds.choice import Decision, decide, ranked
from cake.service.builds.findings import Card, Fault, Probe, foreseen, machine_fault
from cake.service.logs import log

RETRY_SECONDS, _MOST_RETRY_SECONDS = 5, 300
CHECK_SECONDS = 60  # between looks at a driver that has worked

Install = Callable[[Callable[[str], None]], Awaitable[Fault | None]]


@dataclass
class Contender:
    board: Board
    build: str
    use_cards: bool
    python: str = sys.executable
    install: Install | None = None  # told where to report its progress
    _interrupted: tuple[Card, ...] = ()  # in use when the driver stopped answering

    def decision(self) -> Decision:
        return decide(self.board.entries(), self.board.choice(), self.use_cards)

    async def keep_probed(self) -> None:
        """Call this having joined the board."""
        pause, due, check = RETRY_SECONDS, 0.0, trio.current_time() + CHECK_SECONDS
        while True:
            own, now = self.board.own(self.build), trio.current_time()
            unknown = self.use_cards and own.serving and not own.probe
            awaited = unknown or self.decision().awaited == self.build
            if awaited or (now > due and self._may_recover()):
                await self._probe()
                # Asking the driver costs little, unlike a trial.
                steady = awaited or (self._found().has("machine", "lost") and self._found().fault)
                pause = RETRY_SECONDS if steady else min(2 * pause, _MOST_RETRY_SECONDS)
                due = trio.current_time() + pause
            elif now > check and self._in_use():
                check = now + CHECK_SECONDS
                if fault := machine_fault(await self._survey()):
                    self._interrupted = self._in_use()
                    self._publish(replace(self._found(), cards=(), fault=fault))
            await self.board.pause()

    async def _survey(self) -> Survey:
        """A card that vanishes with its driver has not become a machine without one."""
        survey = await probing.survey()
        return replace(survey, present=survey.present or self._found().present)

    def _found(self) -> Probe:
        return self.board.own(self.build).probe or Probe(present=False)

    def _in_use(self) -> tuple[Card, ...]:
        """The cards that may be full of our own models, and so are not tried again."""
        return self._found().good if self.board.own(self.build).serving else ()

    def _may_recover(self) -> bool:
        """A build that failed is left alone while another works, or a better one has to wait."""
        found, choice = self._found(), self.board.choice()
        if not found.present or not (self.use_cards or choice.build == self.build):
            return False
        order = ranked(self.board.entries(), choice)
        place = [entry.build for entry in order].index(self.build)
        probes = [entry.probe or Probe(present=False) for entry in order]
        if any(probe.good or probe.is_blameless for probe in probes[:place]):
            return found.is_blameless and order[place].serving
        return found.is_blameless or not any(probe.good for probe in probes)

    async def _probe(self) -> None:
        serial, survey = self.board.choice().serial, await self._survey()
        lacking = survey.gpus and not self.board.own(self.build).installed
        if lacking and (fault := await self._fetch(survey)):
            found = Probe(survey.present, survey.driver, fault=fault)
        else:
            known = self._in_use() or self._interrupted
            found = await probing.probe(self.build, survey, self.python, known, self._trying)
        if found.cards:
            self._interrupted = ()
        self._publish(found, serial=serial)

    async def _fetch(self, survey: Survey) -> Fault | None:
        assert self.install
        doing = f"installing the {title(self.build)} build"
        fault = foreseen(self.build, survey) or await self.install(
            lambda step: self.board.update(self.build, doing=f"{doing}: {step}")
        )
        self.board.update(self.build, installed=not fault)
        return fault

    def _trying(self, gpu: Gpu) -> None:
        doing = f"probing the {title(self.build)} build on cuda:{gpu.index}"
        self.board.update(self.build, doing=doing)

    def _publish(self, found: Probe, **changes: int) -> None:
        if found != self.board.own(self.build).probe and found.present:
            for fault in [*found.faults, *(card.triton for card in found.cards if card.triton)]:
                log.warning("probe failed", build=self.build, error=str(fault))
            for card in found.good:
                log.info("probe passed", build=self.build, device=f"cuda:{card.gpu.index}")
        self.board.update(self.build, probe=found, doing=None, **changes)
