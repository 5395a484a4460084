"""The program of a stage process. It does one job for the supervisor: a measurement or a stage.

Steps run on the event loop itself. They must run in order anyway, and it saves two thread
switches a token. The supervisor, not this process, keeps up the heartbeat.
"""

import importlib
import math
import socket
import struct
import sys
import time
from contextlib import suppress
from functools import partial

import trio

from cake.host.heap import reuse_large_buffers
from cake.net.address import Address
from cake.net.identity import Identity
from cake.net.link import Link, LinkError, accept, dial, first_to_open
from cake.service.children import exit_with_parent
from cake.service.logs import log, start_logging
from cake.service.tasks import background
from cake.wire.messages import SILENCE_SECONDS, Failure, Measure, Progress, Ready
from cake.wire.stages import Load, Masks, Route, Sampled, Step
from cake.worker.compute import Runner
from cake.worker.threads import Threads, sharing_cpus
from cake.worker.timing import measure

_LEAST_ROUND_TRIP = struct.Struct("148xI")  # microseconds, in Linux's tcp_info


class CutOffError(Exception):
    pass


class RingStage:
    """Takes steps from whichever link brings them, and sends results where Route said to."""

    def __init__(self, runner: Runner, identity: Identity, threads: Threads) -> None:
        self._runner, self._identity, self._threads = runner, identity, threads
        self._output: Link | None = None
        self._link_seconds = 0.0  # for the step before
        # No more wait here than there are steps in flight.
        self._masks_in, self._masks = trio.open_memory_channel[Masks](math.inf)

    async def serve(self, door: socket.socket) -> None:
        async with background() as self._nursery:
            while True:
                await trio.lowlevel.wait_readable(door)
                _, (descriptor,), _, _ = socket.recv_fds(door, 1, 1)
                self._nursery.start_soon(self._serve_link, trio.socket.socket(fileno=descriptor))

    async def _serve_link(self, connection: trio.socket.SocketType) -> None:
        """The master learns of a dead neighbour by itself, and then ends this stage."""
        with connection, suppress(LinkError):
            link = await accept(trio.SocketStream(connection), self._identity)
            while True:
                message: Route | Step | Masks = await link.receive(Route, Step, Masks)
                if isinstance(message, Route):
                    self._output = await self._reach(message) if message.addresses else link
                    await link.send(Ready())
                elif isinstance(message, Masks):
                    self._masks_in.send_nowait(message)
                elif self._output:
                    await self._send(await self._run(message, link), self._output)

    async def _run(self, step: Step, source: Link) -> Step | Sampled:
        await self._threads.before_step()
        runner, began = self._runner, time.perf_counter()
        out = runner.compute(step)
        if not runner.is_last:
            return runner.pass_on(step, out, self._times(began))
        masks = Masks(())
        if any(span.masked for span in step.spans):
            alone = source is self._output
            masks = await (source.receive(Masks) if alone else self._masks.receive())
        chosen = runner.choose(step.spans, out, masks.rows)
        return Sampled(*chosen, step.times + self._times(began), step.spoiled)

    def _times(self, began: float) -> tuple[float, float]:
        return time.perf_counter() - began, self._link_seconds

    async def _send(self, result: Step | Sampled, link: Link) -> None:
        """Two machines share no clock, so a link takes this long and half its round trip."""
        began = time.perf_counter()
        await link.send(result)
        sending = time.perf_counter() - began
        info = link.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LEAST_ROUND_TRIP.size)
        self._link_seconds = sending + _LEAST_ROUND_TRIP.unpack(info)[0] / 2e6

    async def _reach(self, route: Route) -> Link:
        attempt = partial(dial, identity=self._identity, stage=route.stage)
        try:
            address, link = await first_to_open([Address(*a) for a in route.addresses], attempt)
            self._nursery.start_soon(_watch_path, address, await attempt(address))
        except LinkError as error:
            raise CutOffError(f"cannot reach the next stage at {error}") from None
        return link


async def _watch_path(address: Address, link: Link) -> None:
    """Notice a cut between two workers, which the master cannot see.

    The next machine's kernel answers keepalives on this idle link however long its steps take.
    They give up later than the master does, so a worker cut off from everyone gets the blame.
    """
    link.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    timing = {
        socket.TCP_KEEPIDLE: 1,
        socket.TCP_KEEPINTVL: 1,
        socket.TCP_KEEPCNT: SILENCE_SECONDS + 2,
    }
    for option, value in timing.items():
        link.socket.setsockopt(socket.IPPROTO_TCP, option, value)
    with link:
        try:
            await link.socket.recv(1)
        except ConnectionError:
            pass  # the stage has ended, which its own worker reports
        except OSError as error:
            raise CutOffError(
                f"lost the way to the next stage at {address}: {error.strerror}"
            ) from None


async def _work(supervisor: Link, door: socket.socket) -> None:
    job: Load | Measure = await supervisor.receive(Load, Measure)
    if isinstance(job, Measure):
        return await supervisor.send(measure(job))

    def tell(progress: Progress) -> None:
        trio.from_thread.run(supervisor.send, progress)

    async with sharing_cpus(job.assignment.device) as threads:
        runner = await trio.to_thread.run_sync(Runner, job.assignment, tell)
        loaded = runner.warm_up()
        stage = RingStage(runner, Identity(job.identity), threads)
        await supervisor.send(loaded)
        return await stage.serve(door)


async def _main(link: int, door: int) -> None:
    supervisor = Link.plain(socket.socket(fileno=link))
    try:
        await _work(supervisor, socket.socket(fileno=door))
    except LinkError:
        pass  # the supervisor has gone
    except CutOffError as error:
        await supervisor.send(Failure(str(error), lasting=True))
    except Exception as error:
        log.error("stage crashed", exc_info=True)
        await supervisor.send(Failure(f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    exit_with_parent()
    start_logging("stage")
    reuse_large_buffers()
    # Done before the job comes, which is the point of a spare process.
    importlib.import_module(
        "cake.kernels." + ("cpu.backend" if sys.argv[1] == "cpu" else "reference")
    )
    trio.run(_main, int(sys.argv[2]), int(sys.argv[3]))
