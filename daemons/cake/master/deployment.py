"""One wanted model: read it, plan it, serve it, and plan again when the cluster changes.

Start-up, a failure and a better node all take the same path: a plan, a pipeline for it, and the
engine recomputing whatever requests are open.
"""

import gc
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import trio

from cake.api.errors import ApiError
from cake.api.serving import Card, Request, Tokens
from cake.checkpoint.catalog import Checkpoint, open_checkpoint
from cake.checkpoint.quantize import quantized
from cake.checkpoint.spec import CheckpointError
from cake.cluster.costs import Placed
from cake.cluster.placement import Plan, PlanError, ShortfallError
from cake.host.requests import describe_request
from cake.master.choosing import Chooser
from cake.master.cpus import CpusBusyError, Kept, Waiter
from cake.master.drafting import Pair, check_pair, following
from cake.master.engine import Engine
from cake.master.nodes import Nodes
from cake.master.pipeline import Pipeline, StageError
from cake.master.planner import Planner
from cake.master.state import State, Wanted, Where
from cake.scheduling.drafts import Lookup
from cake.service.daemon import DRAIN_SECONDS
from cake.service.logs import log
from cake.service.progress import ProgressLog
from cake.service.tasks import background, race
from cake.text.prompts import Prompts
from cake.wire.guides import Vocabulary
from cake.wire.messages import HEARTBEAT_SECONDS, Progress

_QUICK_RETRIES = 3  # before requests stop waiting for a new pipeline
_ANSWERING = ("ready", "moving", "recovering")


@dataclass(frozen=True)
class Shared:
    """What all of a master's models share."""

    nodes: Nodes
    state: State
    catalog: Path
    taken: Callable[[str], Iterable[Placed]]  # the stages of every model but this one
    kept: Callable[[str], Kept]  # the CPUs for models that wait ahead of this one
    owed: Callable[[str], list[Where]]  # those that the others have lost, and could have again
    discovered_at: float  # when discovery has had its time
    worker_wait: float


class Deployment:
    def __init__(self, wanted: Wanted, shared: Shared) -> None:
        self.wanted, self._shared, self._nodes = wanted, shared, shared.nodes
        self.id, self.created = wanted.id, int(time.time())
        self.engine, self.scope = Engine(), trio.CancelScope()
        self.state, self.closing, self.has_served = "reading", False, False
        self.error: str | None = None
        self.plans: list[Plan] = []  # the one in use, and the one that it is moving to
        self.waiter: Waiter | None = None  # while it waits for CPUs
        self._progress, self._log = Progress("", 0, 0), ProgressLog(model=self.id)
        self._pipeline: Pipeline | None = None
        self._coming: Pipeline | None = None  # while its weights are fetched
        self._prompts: Prompts | None = None
        self._card: Card | None = None
        self._chooser = Chooser(
            self._nodes, lambda: shared.taken(self.id), lambda: shared.owed(self.id)
        )
        self._failures = 0
        self._draft: Deployment | None = None

    def problem(self) -> str | None:
        if self.state in ("ready", "moving") and not self.closing:
            return None
        state = "shutting down" if self.closing else self.state
        return f"the model {self.id} is {state}" + (f": {self.error}" if self.error else "")

    @property
    def is_stuck(self) -> bool:
        """Whether waiting a moment longer is unlikely to help."""
        retrying = self.state == "failed" and 0 < self._failures < _QUICK_RETRIES
        return self.closing or (self.state in ("failed", "waiting for capacity") and not retrying)

    def placed(self) -> list[Placed]:
        """The stages that it holds or is moving to, with its draft model's."""
        own = [stage for plan in self.plans for stage in plan.stages]
        return own + (self._draft.placed() if self._draft else [])

    def card(self) -> Card:
        if self.closing or self.state not in _ANSWERING or not self._card:
            raise ApiError(503, str(self.problem()))
        return self._card

    def generate(self, request: Request) -> AbstractContextManager[Tokens]:
        """Its card may be seconds old. A closing model still serves those that had one."""
        if self.scope.cancel_called or self.state not in _ANSWERING:
            raise ApiError(503, self.problem() or "the model was unloaded")
        return self.engine.generate(request)

    def status(self) -> dict[str, Any]:
        plan = self._pipeline and self._pipeline.plan
        return {
            "id": self.id,
            "state": self.state,
            "error": self.error,
            "progress": vars(self._progress) if self.state == "reading" else None,
            "cpu_request": describe_request(self.wanted.cpus, self.wanted.pin),
            "context": plan and plan.context,
            "kv_tokens": plan and plan.kv_tokens,
            "predicted": plan and vars(plan.prediction),
            "stages": [stage.status() for stage in self._pipeline.stages] if self._pipeline else [],
            "moving_to": [stage.status() for stage in self._coming.stages] if self._coming else [],
            "draft": self._draft and self._draft.status(),
            **self.engine.status(),
        }

    def enter(self, state: str, error: str | None = None) -> None:
        if state != self.state and error:
            log.error(f"model {state}", model=self.id, error=error)
        elif state != self.state:
            log.info(f"model {state}", model=self.id)
        self.state, self.error, self.waiter = state, error, None
        self._nodes.changes.announce()
        if state not in _ANSWERING:
            self.engine.fail_all(str(self.problem()))

    async def read(self) -> tuple[Checkpoint, Path]:
        arguments = self.wanted.source, self._shared.catalog, self._note, self.wanted.quantize
        return await trio.to_thread.run_sync(open_checkpoint, *arguments, abandon_on_cancel=True)

    def _note(self, phase: str, done: int, total: int) -> None:
        self._progress = Progress(phase, done, total)
        self._log.note(self._progress)

    @asynccontextmanager
    async def planning(self, checkpoint: Checkpoint, folder: Path) -> AsyncIterator[Planner]:
        """Begins once the workers have answered, or the time for that is up."""
        await self._choose_drafts(checkpoint, folder)
        small = (await self._draft.read())[0] if self._draft else None
        taken = partial(self._shared.taken, self.id)
        planner = Planner(self.wanted, checkpoint, self._nodes, taken, small, self._kept)
        with self._nodes.including(planner.hosts):
            self.state = "waiting for workers"
            await trio.sleep_until(self._shared.discovered_at)
            await self._nodes.until_answered(self._shared.worker_wait)
            self.state = "measuring"
            await planner.measure(self._nodes.up())
            for node in self._nodes.up():
                await node.time_link()
            yield planner

    def _kept(self) -> Kept:
        """A model that is healing does not queue again."""
        return {} if self.has_served else self._shared.kept(self.wanted.tenant or self.id)

    async def run(self) -> None:
        """Returns if the files change. Raises CheckpointError or PlanError if nothing would do."""
        self.state, self._prompts = "reading", None
        checkpoint, folder = await self.read()
        async with background() as nursery:
            nursery.start_soon(self._read_tokenizer, folder)
            words = str(folder / "tokenizer.json"), checkpoint.spec.vocabulary, checkpoint.stop_ids
            nursery.start_soon(self.engine.guides.run, Vocabulary(*words))
            async with self.planning(checkpoint, folder) as planner:
                while self.state != "failed" or await self.read() == (checkpoint, folder):
                    self.plans = [await self._find_plan(planner)]
                    await self._serve(checkpoint, planner)

    async def _choose_drafts(self, checkpoint: Checkpoint, folder: Path) -> None:
        self._draft, self.engine.guessers = None, None
        if self.wanted.draft == "ngram" and not checkpoint.spec.recurrence:
            self.engine.guessers = lambda _: nullcontext(Lookup(self.engine.row_cost))
        if (source := self.wanted.draft) in ("ngram", "off"):
            return

        def taken(_: str) -> list[Placed]:
            return [*self._shared.taken(self.id), *(s for plan in self.plans for s in plan.stages)]

        cpus = self.wanted.model_dump(include={"cpus", "pin"})
        wanted = Wanted(id=f"{self.id} draft", source=source, draft="off", tenant=self.id, **cpus)
        self._draft = draft = Deployment(wanted, replace(self._shared, taken=taken))
        small = await draft.read()
        vocabulary = await trio.to_thread.run_sync(check_pair, source, (checkpoint, folder), small)
        if any(quantized(name, t, "q8_0") != t for name, t in small[0].tensors.items()):
            draft.wanted = wanted.model_copy(update={"quantize": "q8_0"})  # guesses need only speed
        self.engine.guessers = partial(following, Pair(self.engine, draft.engine, vocabulary))

    async def _run_draft(self, draft: "Deployment") -> None:
        """It lasts as long as one pipeline, so the next plan has the first pick of memory."""
        try:
            while True:
                await draft.run()
        except (CheckpointError, PlanError) as error:
            draft.enter("failed", str(error))
        finally:
            draft.plans, draft.state = [], "failed" if draft.state == "failed" else "waiting"

    async def _read_tokenizer(self, folder: Path) -> None:
        self._prompts = await trio.to_thread.run_sync(Prompts, folder, abandon_on_cancel=True)
        self._nodes.changes.announce()

    async def _find_plan(self, planner: Planner) -> Plan:
        if self.state == "moving" and self.plans[-1].nodes <= {n.key for n in self._nodes.up()}:
            return self.plans[-1]
        with suppress(ShortfallError):
            plan = self._plan_now(planner)
            if not self._card or plan.context >= self._card.context:
                return plan
        while True:
            # Before settling for less, hear again what is free, now that the old stages are gone.
            await trio.sleep(HEARTBEAT_SECONDS + 0.2)
            await planner.measure(self._nodes.up())
            try:
                return self._plan_now(planner)
            except ShortfallError as error:
                self.plans = []
                if isinstance(error, CpusBusyError):
                    self.enter("waiting for CPUs", str(error))
                    self.waiter = Waiter(self.wanted, error.nodes)
                else:
                    self.enter("waiting for capacity", str(error))

    def _plan_now(self, planner: Planner) -> Plan:
        return self._chooser.plan(planner, self._shared.state.layout(self.wanted), self.has_served)

    async def _serve(self, checkpoint: Checkpoint, planner: Planner) -> None:
        # By the context that was asked for, so that a new plan cannot change the rope.
        plan, spec = self.plans[0], checkpoint.spec
        checkpoint = replace(checkpoint, spec=spec.within(self.wanted.context or spec.context))
        self._pipeline = Pipeline(self.id, checkpoint, plan, planner.dtype, self._nodes)
        described = planner.describe(plan)
        log.info(
            "planned",
            model=self.id,
            **{k: described[k] for k in ("stages", "context", "kv_tokens")},
        )
        if self.state not in _ANSWERING:
            self.enter("loading", self.error if self.state == "failed" else None)
        try:
            async with self._pipeline.open() as ring, background() as nursery:
                if draft := self._draft:
                    nursery.start_soon(self._run_draft, draft)
                    await self._nodes.changes.until(
                        lambda: self.has_served or not draft.problem() or draft.error
                    )
                await self._become_ready(checkpoint, plan)
                await race(
                    lambda: self.engine.serve(ring, plan),
                    self._until_drained,
                    lambda: self._until_bettered(checkpoint, planner),
                )
        except StageError as error:
            await self._recover(error, self._pipeline)
        finally:
            self._pipeline = None
            gc.collect()  # broken links hold large buffers in cycles, and full passes are rare

    async def _become_ready(self, checkpoint: Checkpoint, plan: Plan) -> None:
        await self._nodes.changes.until(lambda: self._prompts)
        assert self._prompts
        stop_ids, vocabulary = frozenset(checkpoint.stop_ids), checkpoint.spec.vocabulary
        grammars = self.engine.guides
        self._card = Card(
            self._prompts, vocabulary, plan.context, stop_ids, checkpoint.sampling, grammars
        )
        self.engine.totals["replans"] += self.has_served
        self._failures, self.has_served = 0, True
        self._shared.state.remember(self.wanted, plan)
        self.enter("ready")

    async def _recover(self, error: StageError, pipeline: Pipeline) -> None:
        self._failures += 1
        self.engine.count_failure()
        quick = self._failures <= _QUICK_RETRIES and self.state in _ANSWERING
        self.enter("recovering" if quick else "failed", str(error))
        await trio.sleep(0.1)  # a dead worker's session ends, and the blame is then plain
        if all(stage.node.session == stage.session for stage in pipeline.stages):
            self._chooser.standing.blame(error.node, trio.current_time(), error.lasting)
        if not quick:
            await trio.sleep(min(2 ** min(self._failures, 8) / 2, 30))

    async def _until_drained(self) -> None:
        """Return once a worker wants to stop and the running requests have had time to finish."""
        stages = self._pipeline.stages if self._pipeline else []
        await self._nodes.changes.until(lambda: any(s.node.state == "draining" for s in stages))
        with trio.move_on_after(DRAIN_SECONDS):
            await self.engine.finish_running()
        self.enter("recovering")

    async def _until_bettered(self, checkpoint: Checkpoint, planner: Planner) -> None:
        """Return once the workers hold the weights for a clearly better plan."""
        current, self._chooser.considered = self.plans[0], None
        while True:
            self.plans = [current, better := await self._chooser.better(planner, current)]
            log.info("preparing a better plan", model=self.id)
            self._coming = Pipeline(self.id, checkpoint, better, planner.dtype, self._nodes)
            try:
                await self._coming.fetch()
                return self.enter("moving")
            except StageError as error:
                log.warning("staying with the plan", model=self.id, error=str(error))
                self._chooser.standing.blame(error.node, trio.current_time(), lasting=True)
                self.plans = [current]
            finally:
                self._coming = None
