"""cake-node: runs the role that CAKE_ROLE names, on the best build of torch that works here.

In an image it speaks for that image's build, and agrees with the other container through the
state folder. Natively it speaks for every build, and installs one when that is wanted.
"""

import os
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import trio

from cake.host.builds import BUILDS, own_build
from cake.node.install import Overlay
from cake.node.serving import Daemon, serve_when_chosen
from cake.service.builds.board import Board
from cake.service.builds.choice import Entry
from cake.service.builds.contender import Contender
from cake.service.children import SETTINGS
from cake.service.daemon import FatalError, Service, home, run_daemon
from cake.service.settings import MasterSettings, Settings, WorkerSettings, bare
from cake.service.tasks import background

_ROLES: dict[str, type[Settings]] = {"master": MasterSettings, "worker": WorkerSettings}
_HEAD_START = 2  # seconds that an image allows each better one, which starts at the same time


async def serve(settings: Settings, service: Service) -> None:
    state, _ = home(settings)
    try:
        board = Board(state)
    except OSError as error:
        raise FatalError(f"cannot use {state}: {error.strerror}") from None
    ours = {name: value for name, value in os.environ.items() if name.startswith(SETTINGS)}
    daemon = Daemon(settings.role, sys.argv[1:], ours | {"CAKE_STATE_DIR": str(state)})
    async with AsyncExitStack() as stack, background() as nursery:
        contenders = _contenders(board, state, settings)
        for _, entry in contenders:
            await stack.enter_async_context(board.joined(entry))
        for contender, _ in contenders:
            nursery.start_soon(_contend, contender, daemon)
        if marker := os.environ.get("CAKE_STANDBY_FILE"):
            nursery.start_soon(_mark_standby, board, trio.Path(marker))
        await service.stopping.wait()


def _contenders(board: Board, state: Path, settings: Settings) -> list[tuple[Contender, Entry]]:
    computes = not (isinstance(settings, MasterSettings) and settings.no_local_worker)
    own, use_cards = own_build(), computes and settings.device != "cpu"
    found = [(Contender(board, own, use_cards), Entry(own))]
    for build in () if os.environ.get("CAKE_BUILD") else sorted(BUILDS.keys() - {own}):
        overlay = Overlay(state, build, settings.torch_index)
        contender = Contender(board, build, use_cards, overlay.python, overlay.install)
        found.append((contender, Entry(build, overlay.is_installed)))
    return found


async def _contend(contender: Contender, daemon: Daemon) -> None:
    if os.environ.get("CAKE_BUILD") in BUILDS:
        await trio.sleep(_HEAD_START * list(BUILDS).index(contender.build))
    async with background() as nursery:
        nursery.start_soon(contender.keep_probed)
        if os.environ.get("CAKE_DEMO"):  # whose log must begin with the remedy, if there is one
            await contender.board.until(lambda: not contender.decision().awaited)
        await serve_when_chosen(contender, daemon)


async def _mark_standby(board: Board, marker: trio.Path) -> None:
    """For the health check of a container that has no daemon because the other one has."""

    def is_standing_by() -> bool:
        return any(entry.serving and entry.build != own for entry in board.entries())

    own = own_build()
    while True:
        await marker.unlink(missing_ok=True)
        await board.until(is_standing_by)
        await marker.touch()
        await board.until(lambda: not is_standing_by())


def _begin_demo() -> None:
    """Compose names a model for when there is no .env, and so no role, key or model."""
    given = ("CAKE_ROLE", "CAKE_CLUSTER_KEY", "CAKE_CLUSTER_KEY_FILE", "CAKE_MODEL")
    if (model := os.environ.get("CAKE_DEMO_MODEL")) and not any(map(os.environ.get, given)):
        os.environ.update(CAKE_ROLE="master", CAKE_MODEL=model, CAKE_DEMO="1")


def main() -> None:
    _begin_demo()
    if not (kind := _ROLES.get(role := bare(os.environ.get("CAKE_ROLE", "")))):
        asked = bool({"-h", "--help"} & set(sys.argv))
        problem = __doc__ if asked else f"cake-node: CAKE_ROLE cannot be {role[:20]!r}."
        advice = "Set CAKE_ROLE to master or worker. The options are then that daemon's."
        print(problem, advice, sep="\n", file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    run_daemon(kind, serve, sys.argv[1:])
