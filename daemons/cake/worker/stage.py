"""The program of a stage process. It does one job for the supervisor: a measurement or a stage.

Steps run on the event loop itself. They must run in order anyway, and it saves two thread
switches a token. The supervisor, not this process, keeps up the heartbeat.
"""

import importlib
import socket
import sys
from contextlib import suppress

import trio

from cake.net.address import Address
from cake.net.identity import Identity
from cake.net.link import Link, LinkError, accept, dial
from cake.service.children import exit_with_parent
from cake.service.logs import log, start_logging
from cake.service.tasks import background
from cake.wire.messages import Failure, Load, Measure, Progress, Ready, Route, Step
from cake.worker.compute import Runner, measure


class RingStage:
    """Takes steps from whichever link brings them, and sends results where Route said to."""

    def __init__(self, runner: Runner, identity: Identity) -> None:
        self._runner, self._identity = runner, identity
        self._output: Link | None = None

    async def serve(self, door: socket.socket) -> None:
        async with background() as nursery:
            while True:
                await trio.lowlevel.wait_readable(door)
                _, (descriptor,), _, _ = socket.recv_fds(door, 1, 1)
                nursery.start_soon(self._serve_link, trio.socket.socket(fileno=descriptor))

    async def _serve_link(self, connection: trio.socket.SocketType) -> None:
        """The master learns of a broken ring by itself, and then ends this stage."""
        with connection, suppress(LinkError):
            link = await accept(trio.SocketStream(connection), self._identity)
            while True:
                message: Route | Step = await link.receive(Route, Step)
                if isinstance(message, Route):
                    await link.send(await self._route(message, link))
                elif self._output:
                    await self._output.send(self._runner.run(message))

    async def _route(self, route: Route, link: Link) -> Ready | Failure:
        if route.address is None:
            self._output = link
            return Ready()
        try:
            self._output = await dial(Address(*route.address), self._identity, route.stage)
        except LinkError as error:
            return Failure(f"cannot reach the next stage at {Address(*route.address)}: {error}")
        return Ready()


async def _work(supervisor: Link, door: socket.socket) -> None:
    job: Load | Measure = await supervisor.receive(Load, Measure)
    if isinstance(job, Measure):
        return await supervisor.send(measure(job.device))

    def tell(progress: Progress) -> None:
        trio.from_thread.run(supervisor.send, progress)

    runner = await trio.to_thread.run_sync(Runner, job.assignment, tell)
    runner.warm_up()
    stage = RingStage(runner, Identity(job.identity))
    await supervisor.send(Ready())
    return await stage.serve(door)


async def _main(link: int, door: int) -> None:
    supervisor = Link.plain(socket.socket(fileno=link))
    try:
        await _work(supervisor, socket.socket(fileno=door))
    except LinkError:
        pass  # the supervisor has gone
    except Exception as error:
        log.error("stage crashed", exc_info=True)
        await supervisor.send(Failure(f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    exit_with_parent()
    start_logging("stage")
    # Done before the job comes, which is the point of a spare process.
    importlib.import_module(
        "cake.kernels." + ("cpu.backend" if sys.argv[1] == "cpu" else "reference")
    )
    trio.run(_main, int(sys.argv[2]), int(sys.argv[3]))
