"""Which plan a model should take now, and when a better one has become possible.

A model may spread into the memory of one that has lost a node. It gives that back when the node
returns, or the two would never again run together as they did.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import trio

from cake.cluster.costs import Placed
from cake.cluster.placement import Plan, ShortfallError
from cake.cluster.standing import Standing
from cake.master.node import Node
from cake.master.nodes import Nodes
from cake.master.planner import Planner
from cake.master.state import Where
from cake.service.tasks import next_tick


class Chooser:
    def __init__(
        self,
        nodes: Nodes,
        taken: Callable[[], Iterable[Placed]],
        owed: Callable[[], Sequence[Where]],
    ) -> None:
        """`taken` gives the other models' stages, and `owed` those that they wait to have again."""
        self._nodes, self._taken, self._owed, self.standing = nodes, taken, owed, Standing()
        self.considered: object = None  # the nodes and stages when it last looked for better

    def _trusted(self) -> list[Node]:
        return [n for n in self._nodes.up() if self.standing.is_good(n.key, trio.current_time())]

    def plan(self, planner: Planner, layout: Sequence[Where], wary: bool) -> Plan:
        if owed := self._owed():
            with suppress(ShortfallError):
                return self._plan(planner, layout, wary, owed)
        return self._plan(planner, layout, wary, ())

    def _plan(
        self, planner: Planner, layout: Sequence[Where], wary: bool, owed: Sequence[Where]
    ) -> Plan:
        """Does without nodes that keep failing, or if `wary` flapping, if the others are enough."""
        with suppress(ShortfallError):
            now = trio.current_time()
            steady = [node for node in self._trusted() if not (wary and node.is_flapping(now))]
            return planner.plan_near(steady, layout, owed)
        return planner.plan_near(self._nodes.up(), layout, owed)

    async def better(self, planner: Planner, current: Plan) -> Plan:
        """Waits for as long as there is none."""
        while True:
            await trio.sleep_until(next_tick(1))
            now, owed = trio.current_time(), self._owed()
            nodes = [n for n in self._trusted() if n.stable_at <= now or n.key in current.nodes]
            situation = [(node.key, node.session) for node in nodes], list(self._taken()), owed
            if situation == self.considered:
                continue
            self.considered = situation
            await planner.measure(self._nodes.up() if owed else nodes)
            # If memory has been taken from under the running plan, it is left alone.
            with suppress(ShortfallError):
                if owed and planner.crowds(current, owed):
                    plan = self._plan(planner, (), True, owed)
                    if not planner.crowds(plan, owed):
                        return plan
                trusts_its_own = current.nodes <= {node.key for node in nodes}
                if trusts_its_own and planner.improves(plan := planner.plan(nodes, owed), current):
                    return plan
