"""Joins the pages, the admin API and the metrics to the cluster.

The page's commands are the control socket's own, run in the background so that they outlast the
request. cakectl's are noted too, so the page shows a download whoever began it.
"""

import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import trio
from starlette.routing import BaseRoute, Route

from cake.api.errors import ApiError
from cake.api.web.admin import AdminApi
from cake.api.web.pages import page_routes
from cake.api.web.sessions import LINK_SECONDS, Sessions
from cake.host.builds import CHOICES
from cake.master import history
from cake.master.actions import WORDS, Action, Actions
from cake.master.cluster import Cluster
from cake.master.http import kept_secret
from cake.master.metrics import WAITS, Metrics
from cake.net.interfaces import ANY_HOST, interfaces
from cake.service.control import Handler, Send
from cake.service.errors import CommandError
from cake.service.files import write_atomically
from cake.service.logs import log
from cake.service.secrets import read_secret

Json = dict[str, Any]

_MOST_RUNNING = 16


class Admin:
    def __init__(
        self,
        cluster: Cluster,
        commands: Mapping[str, Handler],
        status: Callable[[], Json],
        folder: Path,
        nursery: trio.Nursery,
    ) -> None:
        self._cluster, self._commands, self._status = cluster, commands, status
        self._sessions, self._nursery = _open_sessions(folder), nursery
        self._actions, self._history = Actions(), history.History(trio.current_time())
        self.metrics = Metrics(cluster, status)
        nursery.start_soon(self._keep_history)

    def routes(self) -> list[BaseRoute]:
        api = AdminApi(self, self._sessions).routes()
        return [*page_routes(), api, Route("/metrics", self.metrics.scrape)]

    def commands(self) -> dict[str, Handler]:
        """For the control socket: those that were given, and one that makes a link."""
        noted = {command: partial(self._for_cakectl, command) for command in WORDS}
        own = {"engine_build": self._build_for_cakectl, "admin_link": self._send_link}
        return {**self._commands, **noted, **own}

    def overview(self) -> Json:
        past = {"interval": history.INTERVAL, "seconds": history.SECONDS}
        return self._status() | {
            "history": past | {"points": list(self._history.points)},
            "actions": [vars(action) for action in self._actions.all],
            "builds": CHOICES,
        }

    def choose_build(self, node: str, build: str, who: str) -> str:
        states = {entry["name"]: entry["state"] for entry in self._status()["nodes"]}
        try:
            self._cluster.choose_build(node, build, who)
        except CommandError as error:
            status = 400 if build not in CHOICES else 409 if node in states else 404
            raise ApiError(status, str(error)) from None
        if states.get(node, "down") == "down":
            outlook = "It will be told when it next connects"
        elif build == "none":
            outlook = "It gives up its layers and stays a member"
        else:
            outlook = "If that takes another build, it switches once that one passes its probe"
        text = f"{node} is set to {build}. {outlook}"
        return self._actions.add("engine_build", {"node": node, "build": build}, who, text).text

    def begin(self, command: str, arguments: Json, who: str) -> int:
        if sum(action.state == "running" for action in self._actions.all) >= _MOST_RUNNING:
            raise ApiError(429, f"{_MOST_RUNNING} actions are running; wait for one to end")
        log.info("action begun", command=command, model=arguments["id"], who=who)
        action = self._actions.add(command, arguments, who)
        self._nursery.start_soon(self._in_background, action)
        return action.number

    async def _in_background(self, action: Action) -> None:
        try:
            with suppress(CommandError):  # which the action now tells of
                await self._actions.carry_out(action, self._commands[action.command])
        except Exception:
            log.error("command failed", command=action.command, exc_info=True)
            action.state, action.text = "failed", "The master could not do that; see its log"

    async def _for_cakectl(self, command: str, arguments: Json, send: Send) -> None:
        action = self._actions.add(command, arguments, "cakectl")
        await self._actions.carry_out(action, self._commands[command], send)

    async def _build_for_cakectl(self, arguments: Json, send: Send) -> None:
        await self._commands["engine_build"](arguments, send)
        text = "{node} is set to {build}".format(**arguments)
        self._actions.add("engine_build", arguments, "cakectl", text)

    async def _send_link(self, arguments: Json, send: Send) -> None:
        """The code is the URL's fragment, which reaches no log and no link preview."""
        url = f"{_reachable(self._status()['api'])}/admin#{self._sessions.new_link()}"
        await send({"result": {"url": url, "seconds": LINK_SECONDS}})

    async def _keep_history(self) -> None:
        while True:
            await trio.sleep(history.INTERVAL)
            totals: dict[Hashable, history.Totals] = {}
            for model in self._cluster.models():
                totals[model] = entry = dict(model.status()["totals"])
                for wait in WAITS:
                    times = getattr(model.engine, wait)
                    entry |= {f"{wait}_sum": times.sum, f"{wait}_count": sum(times.counts)}
            self._history.add(trio.current_time(), totals)


def _open_sessions(folder: Path) -> Sessions:
    path = folder / "admin-sessions.json"

    def save(content: bytes) -> None:
        with suppress(OSError):  # a full disk must not lock the administrator out
            write_atomically(path, content)

    if not (token := read_secret("CAKE_ADMIN_TOKEN")):
        token = kept_secret(file := folder / "admin-token")
        log.info("the admin token is in this file", path=str(file))
    return Sessions(token, path.read_bytes() if path.exists() else b"", save, time.time)


def _reachable(url: str) -> str:
    """A URL with "any address" for its host gets one of this machine's instead."""
    parts = urlsplit(url)
    if parts.hostname not in ANY_HOST:
        return url
    hosts = (i.address.ip for i in interfaces(()) if not i.address.is_loopback)
    return f"{parts.scheme}://{next(hosts, '127.0.0.1')}:{parts.port}"
