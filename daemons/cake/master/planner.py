"""Plans one model over the nodes as they are now."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

import trio

from cake.checkpoint.catalog import Checkpoint
from cake.checkpoint.quantize import quantized
from cake.cluster import topology
from cake.cluster.costs import ATTENTION, Need, Placed, Slot
from cake.cluster.cpus import Claim
from cake.cluster.placement import (
    Pin,
    Plan,
    PlanError,
    ShortfallError,
    Wish,
    contexts,
    make_plan,
    remaining,
)
from cake.host.requests import describe_request
from cake.master.cpus import Claims, CpusBusyError, Kept, refuse_impossible
from cake.master.demand import demand_of
from cake.master.node import Node
from cake.master.nodes import Nodes
from cake.master.pipeline import describe_stage
from cake.master.state import Wanted, Where
from cake.net.address import Address
from cake.wire.messages import Device, Measure
from cake.wire.stages import PAGE_TOKENS

_MEASURING_SECONDS = 180  # which allows for compiling kernels on a slow machine


def read_topology(text: str | None) -> dict[Address, topology.Worker]:
    workers: dict[Address, topology.Worker] = {}
    for worker in topology.parse(text) if text is not None else ():
        try:
            address = Address.parse(worker.host)
        except ValueError as error:
            raise PlanError(f"the host of {worker.name!r}: {error}") from None
        if (first := workers.setdefault(address, worker)) is not worker:
            raise PlanError(
                f"{first.name!r} and {worker.name!r} both have the host {worker.host!r}"
            )
    return workers


def _devices(node: Node) -> tuple[Device, ...]:
    return node.report.devices if node.report else ()


def _agreed_rates(device: Device, key: str, others: Iterable[Device]) -> tuple[float, float]:
    """Averaged over devices of one make that measured about the same, and differ only by chance."""
    twins = [o.rates[key] for o in others if o.name == device.name and key in o.rates]
    token, prompt = (
        fmean(twin[phase] for twin in twins if 0.75 < twin[phase] / own < 1 / 0.75)
        for phase, own in enumerate(device.rates[key])
    )
    return token, prompt


def _scaled(rates: tuple[float, float], fraction: float) -> tuple[float, float]:
    return rates[0] * fraction, rates[1] * fraction


def _less(slots: list[Slot], owed: Sequence[Where]) -> list[Slot]:
    found = ((s, where) for where in owed for s in slots if (s.node, s.device) == where[:2])
    return remaining(slots, [Placed(s, range(0), Need(where.memory, 0, 0)) for s, where in found])


def _outline(plan: Plan) -> object:
    return plan.context, [(s.slot.node, s.slot.device, s.layers) for s in plan.stages]


class Planner:
    def __init__(
        self,
        wanted: Wanted,
        checkpoint: Checkpoint,
        nodes: Nodes,
        taken: Callable[[], Iterable[Placed]],
        draft: Checkpoint | None = None,
        kept: Callable[[], Kept] = dict,
    ) -> None:
        """`taken` gives the other models' stages. Raises PlanError if no cluster would do."""
        self._wanted, self._nodes, self._taken, self._kept = wanted, nodes, taken, kept
        self.dtype = "bfloat16" if wanted.dtype == "auto" else wanted.dtype
        spec, tensors = checkpoint.spec, checkpoint.tensors
        self._demand = demand_of(spec, tensors, self.dtype)
        smaller = {
            f"--quantize {choice}": demand_of(
                spec, {n: quantized(n, t, choice) for n, t in tensors.items()}, self.dtype
            )
            for choice in ("q8_0", "q4_0")
        }
        guesser = demand_of(draft.spec, draft.tensors, "bfloat16") if draft else None
        self._wish = Wish(
            wanted.strategy, PAGE_TOKENS, wanted.context, wanted.kv_tokens, (), smaller, guesser
        )
        contexts(self._demand, self._wish)
        self._workers = read_topology(wanted.topology_text)
        topology.check(list(self._workers.values()), spec.layers)
        self.hosts = {address: worker.name for address, worker in self._workers.items()}
        kinds = {
            kind for part in (*self._demand.layers, self._demand.head) for kind in part.weights
        }
        self._measure = Measure((*sorted(kinds), ATTENTION), self.dtype)

    async def measure(self, nodes: Sequence[Node]) -> None:
        """Have the nodes time this model's weight types. Those that share a machine take turns."""
        hosts = defaultdict(list)
        for node in filter(self._unmeasured, nodes):
            hosts[_devices(node)[0].pool].append(node)
        async with trio.open_nursery() as nursery:
            for together in hosts.values():
                nursery.start_soon(self._measure_in_turn, together)

    def _unmeasured(self, node: Node) -> bool:
        keys = {self._measure.key(kind) for kind in self._measure.kinds}
        return node.state == "up" and any(keys - device.rates.keys() for device in _devices(node))

    async def _measure_in_turn(self, nodes: list[Node]) -> None:
        for node in nodes:
            with trio.move_on_after(_MEASURING_SECONDS):
                link = node.link
                await node.send(self._measure)
                while node.link is link and self._unmeasured(node) and not node.status()["error"]:
                    await self._nodes.changes.wait()

    def _slots(self, nodes: Sequence[Node], busy_too: bool = False) -> list[Slot]:
        """On the nodes that have the CPUs, or with `busy_too`, that would if they were free."""
        claims = self._claims(nodes)
        pools: dict[str, list[Device]] = defaultdict(list)
        everything = [device for node in self._nodes.up() for device in _devices(node)]
        for device in everything:
            pools[device.pool].append(device)
        memory = {
            name: min(d.pool_free for d in on) + sum(d.held for d in on)
            for name, on in pools.items()
        }
        slots = [
            Slot(
                node=node.key,
                device=device.id,
                memory=device.memory,
                pool=device.pool,
                pool_memory=memory[device.pool],
                overhead=device.overhead,
                tflops=device.tflops,
                rates={
                    kind: _scaled(
                        _agreed_rates(device, self._measure.key(kind), everything),
                        claims.fraction(node) if device.id == "cpu" else 1,
                    )
                    for kind in self._measure.kinds
                },
                round_trip=node.round_trip,
                bandwidth=node.bandwidth,
                local=bool(node.owner),
                claim=claims.granted.get(node.key, Claim()),
            )
            for node in nodes
            if node.state == "up" and not self._unmeasured(node)
            if node.key in claims.granted or (busy_too and node in claims.busy)
            for device in _devices(node)
        ]
        return remaining(slots, self._taken())

    def _claims(self, nodes: Sequence[Node]) -> Claims:
        return Claims(self._wanted, nodes, self._taken(), self._kept())

    def _pins(self, nodes: Sequence[Node]) -> tuple[Pin, ...]:
        if self._wanted.topology_text is None:
            return ()
        found = {
            w.name: n.key
            for address, w in self._workers.items()
            for n in nodes
            if address in n.given
        }
        local = next((node.key for node in nodes if node.owner), None)
        return topology.pins(list(self._workers.values()), len(self._demand.layers), found, local)

    def plan(self, nodes: Sequence[Node], owed: Sequence[Where] = ()) -> Plan:
        """Raises CpusBusyError if all that it lacks is CPUs that other models hold."""
        refuse_impossible(self._wanted, self._nodes.all, dialled=True)
        try:
            return self._plan(nodes, _less(self._slots(nodes), owed))
        except ShortfallError:
            if not (claims := self._claims(nodes)).busy:
                raise
        self._plan(nodes, self._slots(nodes, busy_too=True))  # which raises if more is lacking
        raise CpusBusyError(claims.explain(), {node.key for node in claims.busy})

    def _plan(self, nodes: Sequence[Node], slots: list[Slot]) -> Plan:
        if not slots:
            which = f" with the CPUs for '{self._wanted.cpus}'" if self._wanted.cpus else ""
            causes = [f"{n.name}: {n.status()['error'] or n.state}" for n in self._nodes.all]
            raise ShortfallError("; ".join([f"no worker{which} is up", *causes]))
        return make_plan(self._demand, replace(self._wish, pins=self._pins(nodes)), slots)

    def plan_near(
        self, nodes: Sequence[Node], layout: Sequence[Where], owed: Sequence[Where] = ()
    ) -> Plan:
        """Keeps to `layout`, whose weights the workers have, unless that is clearly worse."""
        same, slots = None, _less(self._slots(nodes), owed)
        pins = tuple(Pin(range(a, z + 1), frozenset({key}), on) for key, on, a, z, _ in layout)
        whole = pins and pins[-1].layers.stop == len(self._demand.layers)
        if whole and {where.node for where in layout} <= {slot.node for slot in slots}:
            with suppress(ShortfallError):
                same = make_plan(self._demand, replace(self._wish, pins=pins), slots)
        with suppress(ShortfallError) if same else nullcontext():
            best = self.plan(nodes, owed)
            if not same or self.improves(best, same):
                return best
        assert same
        return same

    def crowds(self, plan: Plan, owed: Sequence[Where]) -> bool:
        """Whether the plan holds memory that other models are owed."""
        left = remaining(_less(self._slots(self._nodes.up()), owed), plan.stages)
        pools = {stage.slot.pool for stage in plan.stages}
        return any(min(s.memory, s.pool_memory) < 0 for s in left if s.pool in pools)

    def improves(self, new: Plan, old: Plan) -> bool:
        """The user's own rule about who takes part counts for more than our prediction."""
        if _outline(new) == _outline(old):
            return False  # only its share of the CPUs has changed, which running stages follow
        by_rule = self._wanted.strategy != "auto" or self._wanted.topology_text is not None
        return bool(new.nodes - old.nodes) if by_rule else new.beats(old)

    def describe(self, plan: Plan) -> dict[str, Any]:
        nodes = {node.key: node for node in self._nodes.all}
        workers: dict[str, tuple[str, list[range]]] = {}
        for stage in plan.stages:
            if not (node := nodes[stage.slot.node]).owner:
                workers.setdefault(node.name, (str(node.address), []))[1].append(stage.layers)
        return {
            "id": self._wanted.id,
            "stages": [describe_stage(nodes[stage.slot.node], stage) for stage in plan.stages],
            "cpu_request": describe_request(self._wanted.cpus, self._wanted.pin),
            "context": plan.context,
            "kv_tokens": plan.kv_tokens,
            "predicted": vars(plan.prediction),
            "topology": topology.dump(workers),
        }
