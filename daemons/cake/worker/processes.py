"""Stage processes, from the supervisor's side.

Each stage is a process because a CUDA fault poisons its process, and only an exit gives all
memory back. One spare has already done its imports, so a new stage starts at once.
"""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import psutil
import trio

from cake.cluster.cpus import Claim
from cake.host.cpus import Cpus
from cake.net.link import Link, LinkError, PeerError
from cake.service.children import child, describe_exit
from cake.service.logs import Journal
from cake.service.tasks import background, next_tick
from cake.wire.messages import HEARTBEAT_SECONDS, SILENCE_SECONDS
from cake.wire.stages import Assign
from cake.worker.shares import Holder, Shares


@dataclass
class StageProcess:
    process: trio.Process
    link: Link
    share_link: Link
    _door: socket.socket
    done: trio.Event = field(default_factory=trio.Event)

    def hand_over(self, connection: int) -> None:
        """Give the stage a ring connection, so that activations never cross the supervisor."""
        socket.send_fds(self._door, [b"."], [connection])

    def resident(self) -> int:
        with suppress(psutil.NoSuchProcess):
            return int(psutil.Process(self.process.pid).memory_info().rss)
        return 0

    async def fail_if_frozen(self) -> None:
        """The supervisor's heartbeat would otherwise go on vouching for a stopped process."""
        stopped = 0
        with suppress(psutil.NoSuchProcess):
            while stopped < SILENCE_SECONDS:
                await trio.sleep_until(next_tick(HEARTBEAT_SECONDS))
                frozen = psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
                stopped = stopped + HEARTBEAT_SECONDS if frozen else 0
            raise LinkError("the stage's process is frozen")


class Processes:
    def __init__(self, nursery: trio.Nursery, journal: Journal, cpus: Cpus) -> None:
        self._nursery, self._journal = nursery, journal
        self.cuda = False  # whether a new process prepares for a card
        self._shares = Shares(cpus)
        self._environment = {
            # The most that any stage may have, since a spare does not know its job.
            "NUMBA_NUM_THREADS": str(cpus.threads),
            "OMP_NUM_THREADS": str(cpus.threads),
            "OPENBLAS_NUM_THREADS": "1",
            # Threads spin through the gaps between kernels, but not through the gaps between steps.
            "GOMP_SPINCOUNT": "10000",
            "TORCH_DISABLE_NATIVE_JIT": "1",
        }
        self._spare: StageProcess | None = None
        self._lock = trio.Lock()

    async def keep_spare(self) -> None:
        async with self._lock:
            if self._spare is None:
                self._spare = await self._nursery.start(self._run)

    @asynccontextmanager
    async def take(self, assign: Assign | None = None) -> AsyncIterator[StageProcess]:
        """A process for a stage, or else for a measurement. If it dies, the error says how."""
        stage, self._spare = self._spare, None
        if stage and stage.process.returncode is not None:
            stage.done.set()
        if stage is None or stage.done.is_set():
            stage = await self._nursery.start(self._run)
        assert stage
        try:
            async with background() as nursery:
                nursery.start_soon(stage.fail_if_frozen)
                if assign:
                    claim = Claim(assign.tenant, assign.cpus, assign.pin)
                    holder = Holder(claim, on_card=assign.device != "cpu")
                    nursery.start_soon(self._shares.serve, holder, stage.share_link)
                yield stage
        except LinkError as error:
            if not isinstance(error, PeerError):
                with trio.move_on_after(0.1):
                    status = await stage.process.wait()
                    raise LinkError(f"the stage's process {describe_exit(status)}") from None
            raise
        finally:
            stage.process.kill()
            with trio.move_on_after(3, shield=True):  # so the next report counts its memory
                await stage.process.wait()
            stage.done.set()

    async def _run(self, task_status: trio.TaskStatus[StageProcess]) -> None:
        ours, theirs = socket.socketpair()
        share, their_share = socket.socketpair()
        door, their_door = socket.socketpair(type=socket.SOCK_DGRAM)
        door.setblocking(False)
        ends = theirs, their_door, their_share
        descriptors = [end.fileno() for end in ends]
        arguments = ["cuda" if self.cuda else "cpu", *map(str, descriptors[:2])]
        environment = self._environment | {"CAKE_SHARE_SOCKET": str(descriptors[2])}
        with (
            Link.plain(ours) as link,
            Link.plain(share) as share_link,
            door,
            theirs,
            their_door,
            their_share,
        ):
            async with child(
                "cake.worker.stage", arguments, environment, descriptors, self._journal
            ) as process:
                for end in ends:
                    end.close()
                task_status.started(stage := StageProcess(process, link, share_link, door))
                await stage.done.wait()
