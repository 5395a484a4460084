"""One wanted model: read it, plan it, serve it, and plan again when its pipeline breaks."""

import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import trio

from cake.api.errors import ApiError
from cake.api.serving import Card, Request, Tokens
from cake.checkpoint.catalog import Checkpoint, open_checkpoint
from cake.cluster.placement import Slot, choose_context, default_pool, proportional
from cake.master.engine import Engine
from cake.master.nodes import Nodes
from cake.master.pipeline import Pipeline, Plan, Stage, StageError
from cake.service.daemon import DRAIN_SECONDS
from cake.service.logs import log
from cake.service.progress import ProgressLog
from cake.service.settings import MasterSettings
from cake.service.tasks import background, race
from cake.text.prompts import Prompts
from cake.wire.messages import PAGE_TOKENS, Progress

_QUICK_RETRIES = 2  # before requests stop waiting for a new pipeline


class Deployment:
    def __init__(self, model: str, settings: MasterSettings, nodes: Nodes, catalog: Path) -> None:
        self.id, self.created = settings.alias or model, int(time.time())
        self._model, self._settings, self._nodes, self._catalog = model, settings, nodes, catalog
        self.engine = Engine()
        self.state = "reading"
        self._error: str | None = None
        self._progress, self._log = Progress("", 0, 0), ProgressLog(model=self.id)
        self._plan: Plan | None = None
        self._card: Card | None = None
        self._failures = 0
        self.closing = False

    def problem(self) -> str | None:
        if self.state == "ready" and not self.closing:
            return None
        state = "shutting down" if self.closing else self.state
        return f"the model {self.id} is {state}" + (f": {self._error}" if self._error else "")

    def card(self) -> Card:
        if self.closing or self.state not in ("ready", "recovering") or not self._card:
            raise ApiError(503, str(self.problem()))
        return self._card

    def generate(self, request: Request) -> AbstractContextManager[Tokens]:
        return self.engine.generate(request)

    def status(self) -> dict[str, Any]:
        plan = self._plan
        return {
            "id": self.id,
            "state": self.state,
            "error": self._error,
            "progress": vars(self._progress) if self.state == "reading" else None,
            "context": plan and plan.context,
            "kv_tokens": plan and plan.pages * PAGE_TOKENS,
            "stages": [stage.status() for stage in plan.stages] if plan else [],
            **self.engine.status(),
        }

    async def run(self) -> None:
        """Raises CheckpointError or PlanError if the model can never be served."""
        settings, deadline = self._settings, trio.current_time() + self._settings.worker_wait
        checkpoint, folder = await trio.to_thread.run_sync(
            open_checkpoint, self._model, self._catalog, self._note, abandon_on_cancel=True
        )
        context = choose_context(checkpoint.spec.context, settings.context, settings.kv_tokens)
        async with background() as nursery:
            read = trio.Event()
            nursery.start_soon(self._make_card, checkpoint, folder, context, read)
            self._enter("waiting for workers")
            with trio.move_on_at(deadline):
                await self._nodes.changes.until(lambda: not self._nodes.awaited())
            if absent := [node.name for node in self._nodes.all if node.state != "up"]:
                log.warning("planning without some workers", model=self.id, workers=absent)
            while True:
                await self._wait_for_a_node()
                await self._serve(checkpoint, self._make_plan(checkpoint, context), read)

    def _note(self, phase: str, done: int, total: int) -> None:
        self._progress = Progress(phase, done, total)
        self._log.note(self._progress)

    async def _make_card(
        self, checkpoint: Checkpoint, folder: Path, context: int, read: trio.Event
    ) -> None:
        prompts = await trio.to_thread.run_sync(Prompts, folder, abandon_on_cancel=True)
        stop_ids = frozenset(checkpoint.stop_ids)
        self._card = Card(
            prompts, checkpoint.spec.vocabulary, context, stop_ids, checkpoint.sampling
        )
        read.set()

    def _enter(self, state: str, error: str | None = None) -> None:
        self.state, self._error = state, error
        if error:
            log.error(f"model {state}", model=self.id, error=error)
        else:
            log.info(f"model {state}", model=self.id)
        if state not in ("ready", "recovering"):
            self.engine.fail_all(str(self.problem()))

    async def _wait_for_a_node(self) -> None:
        if not self._nodes.up():
            causes = [
                f"{node.name}: {node.status()['error'] or node.state}" for node in self._nodes.all
            ]
            self._enter("waiting for workers", "; ".join(["no worker is up", *causes]))
            await self._nodes.changes.until(self._nodes.up)

    def _make_plan(self, checkpoint: Checkpoint, context: int) -> Plan:
        spec, nodes = checkpoint.spec, {node.name: node for node in self._nodes.up()}
        slots = [
            Slot(name, device.id, device.tflops, device.memory)
            for name, node in nodes.items()
            for device in (node.report.devices if node.report else ())
        ]
        placed = proportional(spec.layers, slots)
        dtype = "bfloat16" if self._settings.dtype == "auto" else self._settings.dtype
        token_bytes = 2 * spec.key_heads * spec.head_size * (4 if dtype == "float32" else 2)
        pool = self._settings.kv_tokens or default_pool(placed, context, token_bytes)
        stages = [
            Stage(nodes[stage.slot.node], stage.slot.device, stage.layers) for stage in placed
        ]
        # Short steps fill a pipeline sooner, and on a CPU 64 rows already run at full speed.
        on_cpus = any(stage.device == "cpu" for stage in stages)
        step_tokens = 512 if not on_cpus else 128 if len(stages) == 1 else 64
        return Plan(stages, context, -(-pool // PAGE_TOKENS), step_tokens, dtype)

    async def _serve(self, checkpoint: Checkpoint, plan: Plan, read: trio.Event) -> None:
        self._plan = plan
        layers = [f"{s.node.name}: {s.layers[0]}-{s.layers[-1]}" for s in plan.stages]
        log.info(
            "planned",
            model=self.id,
            stages=layers,
            context=plan.context,
            kv_tokens=plan.pages * PAGE_TOKENS,
        )
        if self.state != "recovering":
            self._enter("loading")
        try:
            async with Pipeline(self.id, checkpoint, plan, self._nodes).open() as ring:
                await read.wait()
                self._failures = 0
                self._enter("ready")
                await race(lambda: self.engine.serve(ring, plan), lambda: self._until_drained(plan))
            self._enter("recovering")
        except StageError as error:
            self._failures += 1
            quick = self._failures <= _QUICK_RETRIES and self.state in ("ready", "recovering")
            self._enter("recovering" if quick else "failed", str(error))
            # The pause also lets a dead worker's session end before the next plan counts on it.
            await trio.sleep(0.1 if quick else min(2**self._failures / 2, 30))
        finally:
            self._plan = None

    async def _until_drained(self, plan: Plan) -> None:
        """Return once a worker wants to stop and the running requests have had time to finish."""
        await self._nodes.changes.until(
            lambda: any(s.node.state == "draining" for s in plan.stages)
        )
        with trio.move_on_after(DRAIN_SECONDS):
            await self.engine.finish_running()
