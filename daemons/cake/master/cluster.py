"""Everything that the master knows, as the API and the control socket see it."""

from typing import Any

import trio

from cake.api.answers import prepare
from cake.api.errors import ApiError
from cake.api.shapes import ChatBody
from cake.master.deployment import Deployment
from cake.master.nodes import Nodes
from cake.service.control import CommandError, Send
from cake.service.daemon import DRAIN_SECONDS


class Cluster:
    def __init__(self, nodes: Nodes, deployments: list[Deployment], api: str) -> None:
        self._nodes, self._deployments, self._api = nodes, deployments, api

    def models(self) -> list[Deployment]:
        return self._deployments

    def problem(self) -> str | None:
        return next(filter(None, (model.problem() for model in self._deployments)), None)

    def status(self) -> dict[str, Any]:
        return {
            "role": "master",
            "problem": self.problem(),
            "api": self._api,
            "nodes": [node.status() for node in self._nodes.all],
            "models": [model.status() for model in self._deployments],
        }

    async def chat(self, arguments: dict[str, Any], send: Send) -> None:
        try:
            question = await prepare(self, ChatBody.parse(arguments["body"]))
            with question.ask() as answer:
                async for text in answer:
                    await send(text)
        except ApiError as error:
            raise CommandError(str(error)) from None

    async def drain(self) -> None:
        """Refuse new requests, give the others time to finish, and end the rest with an error."""
        for model in self._deployments:
            model.closing = True
        for seconds in (DRAIN_SECONDS, 0.5):
            with trio.move_on_after(seconds):
                for model in self._deployments:
                    await model.engine.idle()
            for model in self._deployments:
                model.engine.fail_all("the master is shutting down")
