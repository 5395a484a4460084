"""An answer as the output items and events of OpenAI's /v1/responses."""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from cake.api.answers import Answer
from cake.api.choices import Choice, Event, Part
from cake.api.errors import ApiError
from cake.api.openai import error_body, token_scores
from cake.api.shapes import Writer
from cake.text.chat import Json

_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


def _item_id(part: Part) -> str:
    return f"{_PREFIXES[part.kind]}_{part.id}"


def _content(part: Part, done: bool) -> Json:
    content = {"type": _STREAMS[part.kind], "text": part.text if done else ""}
    if part.kind == "reasoning":
        return content
    return content | {"annotations": [], "logprobs": token_scores(part.scores if done else ())}


class OutputWriter(Writer):
    def __init__(
        self, answer: Answer, settings: Json, names: Mapping[str, tuple[str | None, str]]
    ) -> None:
        """`settings` are repeated to the client. `names` gives a tool's namespace and own name."""
        super().__init__(answer)
        self._names, self._numbers = names, count()
        identity = {"id": f"resp_{answer.id}", "object": "response", "created_at": int(time.time())}
        blanks: Json = {"error": None, "incomplete_details": None, "usage": None, "output": []}
        self._begun = identity | settings | blanks | {"status": "in_progress", "store": False}

    def _item(self, part: Part, done: bool) -> Json:
        status = "in_progress" if not done else "completed" if part.whole else "incomplete"
        item: Json = {"id": _item_id(part), "status": status}
        if part.kind == "call":
            namespace, name = self._names[part.name]
            item |= {"type": "function_call", "call_id": f"call_{part.id}", "name": name}
            item |= {"namespace": namespace} if namespace else {}
            return item | {"arguments": part.text if done else ""}
        item["content"] = [_content(part, done)] if done else []
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def whole(self) -> Json:
        answer, (choice,) = self.answer, self.answer.choices
        usage = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": answer.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": answer.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        }
        output = [self._item(part, done=True) for part in choice.parts]
        response = self._begun | {"status": "completed", "output": output, "usage": usage}
        if choice.finish == "length":
            response |= {"status": "incomplete"}
            response |= {"incomplete_details": {"reason": "max_output_tokens"}}
        return response

    def _event(self, kind: str, **members: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers)} | members

    def start(self) -> list[Json]:
        return [self._event(kind, response=self._begun) for kind in ("created", "in_progress")]

    def update(self, choice: Choice, events: list[Event]) -> list[Json]:
        return [
            self._event(kind, output_index=event.part.index, **members)
            for event in events
            for kind, members in self._translated(event)
        ]

    def _translated(self, event: Event) -> Iterator[tuple[str, Json]]:
        part, done = event.part, event.kind == "close"
        stream, has_content = _STREAMS[part.kind], part.kind != "call"
        place: Json = {"item_id": _item_id(part)} | ({"content_index": 0} if has_content else {})
        scores = token_scores(part.scores if done else event.scores)
        scored = place | ({"logprobs": scores} if part.kind == "text" else {})
        if event.kind == "delta":
            yield f"{stream}.delta", scored | {"delta": event.text}
            return
        if done:
            yield f"{stream}.done", scored | {"text" if has_content else "arguments": part.text}
        else:
            yield "output_item.added", {"item": self._item(part, done)}
        if has_content:
            kind = "content_part.done" if done else "content_part.added"
            yield kind, place | {"part": _content(part, done)}
        if done:
            yield "output_item.done", {"item": self._item(part, done)}

    def end(self) -> Sequence[Json | str]:
        response = self.whole()
        return [self._event(response["status"], response=response)]

    def idle(self) -> Json | str:
        """An event, since agents' idle timers do not see comments."""
        return self._event("in_progress", response=self._begun)

    def failed(self, error: ApiError) -> list[Json]:
        """Agents look for the first event, and the SDK raises on the second."""
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        why = {"code": code, "message": str(error)}
        failed = self._event("failed", response=self._begun | {"status": "failed", "error": why})
        return [failed, self._event("", **why, param=None, **error_body(error)) | {"type": "error"}]
