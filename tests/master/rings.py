"""A real engine over real layers, in one process, with no sockets in between."""

import math
from contextlib import asynccontextmanager
from dataclasses import asdict

import trio
import trio.testing

from cake.api.serving import Request
from cake.checkpoint.catalog import open_checkpoint
from cake.cluster.placement import Plan
from cake.master.demand import demand_of
from cake.service.tasks import background
from cake.wire.guides import Vocabulary
from cake.wire.stages import PAGE_TOKENS, Assign, Blob, Sampled
from cake.worker.compute import Runner

ROWS = 64


class Ring:
    """Each stage has one of `dtypes`. A step takes `seconds`, which suits a mock clock."""

    seconds = 0

    def __init__(self, folder, catalog, dtypes=("float32",) * 3, kv_tokens=2048):
        checkpoint, entry = open_checkpoint(str(folder), catalog, lambda *progress: None)
        spec, count = checkpoint.spec, len(dtypes)
        self.vocabulary = Vocabulary(str(entry / "tokenizer.json"), spec.vocabulary, (2,))
        stores = demand_of(spec, checkpoint.tensors, "float32").stores(kv_tokens, ROWS)
        self.plan = LocalPlan((None,) * count, min(kv_tokens, 1024), kv_tokens, None, ROWS, stores)
        ends = [spec.layers * n // count for n in range(count + 1)]
        self._runners = [
            self._load(checkpoint, range(*ends[n : n + 2]), dtypes[n]) for n in range(count)
        ]
        self.reset()

    def _load(self, checkpoint, layers, dtype):
        tensors = {
            name: Blob("0" * 64, t.size, t.kind, t.shape, t.path, t.offset)
            for name, t in checkpoint.tensors.items()
        }
        place = asdict(checkpoint.spec), layers[0], layers[-1], tensors, "cpu", dtype
        sizes = self.plan.kv_tokens // PAGE_TOKENS, ROWS, 0, True, *self.plan.stores[1:]
        return Runner(Assign("", bytes(16), "m", "0" * 64, *place, *sizes), lambda progress: None)

    def reset(self):
        self._results, self._returned = trio.open_memory_channel(math.inf)
        self.deepest = 0

    def describe(self, stage):
        return f"stage {stage % len(self._runners)}"

    def count(self, sampled, rows):
        self.deepest = max(self.deepest, 1 + self._returned.statistics().current_buffer_used)

    async def send(self, step):
        *first, last = self._runners
        for runner in first:
            step = runner.pass_on(step, runner.compute(step), (0, 0))
        self._step, self._logits = step, last.compute(step)
        if not any(span.masked for span in step.spans):
            self._finish(())

    async def send_masks(self, masks):
        self._finish(masks.rows)

    def _finish(self, masks):
        chosen = self._runners[-1].choose(self._step.spans, self._logits, masks)
        due = trio.current_time() + self.seconds
        self._results.send_nowait((due, Sampled(*chosen, (), self._step.spoiled)))

    async def receive(self):
        due, sampled = await self._returned.receive()
        for _ in range(4 * len(self._runners)):  # so that the engine can fill the ring
            await trio.sleep_until(due)
        return sampled


class LocalPlan(Plan):
    usual_rows = ROWS


@asynccontextmanager
async def serving(engine, ring):
    ring.reset()
    async with background() as nursery:
        nursery.start_soon(engine.serve, ring, ring.plan)
        await trio.testing.wait_all_tasks_blocked()
        yield engine


def request(prompt, count=20, stop_ids=(), sampling=None, **options):
    sampling = {"temperature": 0} if sampling is None else sampling
    return Request(list(prompt), count, sampling, frozenset(stop_ids), **options)


async def answer(engine, asked):
    """The generation, with what it gave as `text`."""
    with engine.generate(asked) as generation:
        generation.text = []
        while (token := await generation.next()) is not None:
            generation.text.append(token)
        return generation


async def answers(engine, requests):
    results = {}

    async def run(index):
        results[index] = await answer(engine, requests[index])

    async with trio.open_nursery() as nursery:
        for index in range(len(requests)):
            nursery.start_soon(run, index)
    return [results[index] for index in range(len(requests))]
