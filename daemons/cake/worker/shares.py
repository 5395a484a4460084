"""The CPUs that this worker offers, and each stage's part of them from moment to moment.

The master hands out the CPUs that models ask for. The rest are divided evenly among the other
models that are computing, so together they never run more threads than there are CPUs left (or
than one each), and a model that is loaded but idle costs the others nothing.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from cake.cluster.cpus import Claim, allocate, share
from cake.host.cpus import Cpus
from cake.host.requests import CpuRequest
from cake.net.link import Link, LinkError
from cake.service.settings import UsageError
from cake.service.tasks import Changes, race
from cake.wire.shares import Activity, Share


def offer_cpus(found: Cpus, text: str | None, pin: bool) -> Cpus:
    """What `--cpus` and `--pin` on a daemon make of the machine."""
    count, policy = CpuRequest.parse(text or "all")
    if (count := count or found.threads) > found.threads:
        raise UsageError(f"--cpus cannot be {text!r}: this node may use only {found.threads} CPUs")
    chosen = allocate(found.sockets, (), count, policy) or ()
    sockets = (tuple(cpu for cpu in socket if cpu in chosen) for socket in found.sockets)
    return replace(found, sockets=tuple(filter(None, sockets)), threads=count, pin=pin)


@dataclass(eq=False)
class Holder:
    claim: Claim
    on_card: bool = False  # where its threads only feed the card
    busy: bool = False


def share_of(holder: Holder, holders: Sequence[Holder], cpus: Cpus) -> Share:
    """An idle stage is told what it will have once it computes."""
    claim, offered = holder.claim, [cpu for socket in cpus.sockets for cpu in socket]
    others = [other.claim for other in holders if other.claim.tenant != claim.tenant]
    if not (own := list(claim.cpus)):
        taken = {cpu for other in others for cpu in other.cpus}
        # The master leaves one CPU over, but a stage may outlast its plan by a moment.
        own = [cpu for cpu in offered if cpu not in taken] or offered
        busy = [h.claim for h in holders if h is holder or (h.busy and not h.on_card)]
        tenants = sorted({other.tenant for other in busy if not other.cpus})
        own = list(share(own, tenants.index(claim.tenant), len(tenants)))
    if claim.pin or cpus.pin:
        return Share(len(own), tuple(own), pinned=True)
    bound = {cpu for other in others if other.pin for cpu in other.cpus}.difference(own)
    allowed = (thread for cpu, core in cpus.cores.items() if cpu not in bound for thread in core)
    return Share(len(own), tuple(sorted(allowed)), pinned=False)


class Shares:
    def __init__(self, cpus: Cpus) -> None:
        self._cpus, self._changes = cpus, Changes()
        self._holders: list[Holder] = []

    def of(self, holder: Holder) -> Share:
        return share_of(holder, self._holders, self._cpus)

    async def serve(self, holder: Holder, link: Link) -> None:
        """Keep a stage told of its share. Its end is noticed on its other link."""
        self._holders.append(holder)
        self._changes.announce()
        try:
            with suppress(LinkError):
                await race(partial(self._tell, holder, link), partial(self._listen, holder, link))
        finally:
            self._holders.remove(holder)
            self._changes.announce()

    async def _tell(self, holder: Holder, link: Link) -> None:
        told = None
        while True:
            if told == (current := self.of(holder)):
                await self._changes.wait()
            else:
                await link.send(told := current)

    async def _listen(self, holder: Holder, link: Link) -> None:
        while True:
            holder.busy = (await link.receive(Activity)).busy
            self._changes.announce()
