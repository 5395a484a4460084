"""A model's CPU request against the nodes: what it would get on each, or what it waits for.

CPUs that a model asked for are its own. One CPU stays over on a node for as long as models with
no request run there.

Waiting models are served in order, but none blocks a node for good: CPUs are kept for one only
while nothing stands in its way there but jobs, which end by themselves.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from cake.cluster.costs import Placed
from cake.cluster.cpus import Claim, Sockets, allocate
from cake.cluster.placement import PlanError, ShortfallError
from cake.host.requests import CpuRequest
from cake.master.node import Node
from cake.master.state import Wanted

Kept = Mapping[str, Sequence[Claim]]  # for waiting models, by node


class CpusBusyError(ShortfallError):
    """It could be done once other models let go of their CPUs."""

    def __init__(self, message: str, nodes: Collection[str]) -> None:
        super().__init__(message)
        self.nodes = nodes  # the keys of those that it waits for


class Waiter(NamedTuple):
    wanted: Wanted
    nodes: Collection[str]


def _sockets(node: Node) -> Sockets:
    return node.report.sockets if node.report else ()


def _could_meet(node: Node, wanted: Wanted) -> bool:
    return bool(allocate(_sockets(node), (), *CpuRequest.parse(wanted.cpus or "all")))


def refuse_impossible(wanted: Wanted, nodes: Sequence[Node], dialled: bool = False) -> None:
    """Raises PlanError if every node has said what it offers, and none offers enough.

    A topology may name further nodes, which are known only once they are `dialled`.
    """
    if not wanted.cpus or (wanted.topology_text is not None and not dialled):
        return
    reports = [(node.name, node.report) for node in nodes if node.report]
    if 0 < len(reports) == len(nodes) and not any(_could_meet(node, wanted) for node in nodes):
        offers = ", ".join(f"{name} offers {report.resources}" for name, report in reports)
        raise PlanError(f"no node could ever meet --cpus '{wanted.cpus}': {offers}")


class Claims:
    """What the model may claim on each node, given the other models' stages."""

    def __init__(
        self,
        wanted: Wanted,
        nodes: Sequence[Node],
        taken: Iterable[Placed],
        kept: Kept | None = None,
    ) -> None:
        self._wanted, self._tenant, self._kept = wanted, wanted.tenant or wanted.id, kept or {}
        self._held = {node.key: list(self._kept.get(node.key, ())) for node in nodes}
        for stage in taken:
            self._held.setdefault(stage.slot.node, []).append(stage.slot.claim)
        self.granted: dict[str, Claim] = {}
        self.busy: list[Node] = []  # which will do once other models let go
        for node in nodes:
            if (cpus := self._choose(node, nodes)) is not None:
                self.granted[node.key] = Claim(self._tenant, cpus, wanted.pin)
            elif _could_meet(node, wanted):
                self.busy.append(node)

    def _choose(self, node: Node, nodes: Sequence[Node]) -> tuple[int, ...] | None:
        held, sockets = self._held[node.key], _sockets(node)
        if own := [claim for claim in held if claim.tenant == self._tenant]:
            return own[0].cpus
        if not self._wanted.cpus:
            return () if self._left(node) else None
        request, taken = CpuRequest.parse(self._wanted.cpus), _cpus(held)
        # Workers on one machine may offer the same CPUs. They keep apart where they can.
        beside = [other.key for other in nodes if _machine(other) == _machine(node)]
        near = _cpus(c for k in beside for c in [*self._held[k], self.granted.get(k, Claim())])
        cpus = allocate(sockets, near, *request) or allocate(sockets, taken, *request)
        kept = any(not claim.cpus for claim in held)
        return cpus if cpus and len(cpus) + kept <= self._left(node) else None

    def _left(self, node: Node) -> int:
        return sum(map(len, _sockets(node))) - len(_cpus(self._held[node.key]))

    def fraction(self, node: Node) -> float:
        """Of the CPUs with which the node measured its speed, how many the model would have."""
        count = len(self.granted.get(node.key, Claim()).cpus) or self._left(node)
        return max(count, 1) / sum(map(len, _sockets(node)))

    def explain(self) -> str:
        def use(claim: Claim, node: Node) -> str:
            if claim in self._kept.get(node.key, ()):
                return f"{claim.tenant} is ahead in the queue for {len(claim.cpus) or 1}"
            held = f"holds {len(claim.cpus)}" if claim.cpus else "keeps at least 1"
            return f"{claim.tenant} {held}"

        def holders(node: Node) -> str:
            uses = {use(claim, node) for claim in self._held[node.key]}
            return f"on {node.name} ({node.status()['resources']}) {' and '.join(sorted(uses))}"

        wish = f"'{self._wanted.cpus}'" if self._wanted.cpus else "a CPU to share"
        return f"it needs {wish}, but {'; '.join(map(holders, self.busy))}"


def keep_for(waiters: Iterable[Waiter], nodes: Sequence[Node], lasting: Sequence[Placed]) -> Kept:
    """What each would get in turn if only the `lasting` stages were left."""
    kept: dict[str, list[Claim]] = {}
    for waiter in waiters:
        for key, claim in Claims(waiter.wanted, nodes, lasting, kept).granted.items():
            if key in waiter.nodes:
                kept.setdefault(key, []).append(claim)
    return kept


def _cpus(claims: Iterable[Claim]) -> set[int]:
    return {cpu for claim in claims for cpu in claim.cpus}


def _machine(node: Node) -> str:
    devices = node.report.devices if node.report else ()
    return next((device.pool for device in devices if device.id == "cpu"), node.key)
