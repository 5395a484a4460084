"""Anthropic's shapes for answers, errors and models."""

from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from pydantic_core import from_json

from cake.api.answers import Answer
from cake.api.choices import Choice, Event, Part
from cake.api.errors import ApiError, ContextError
from cake.api.serving import Model
from cake.api.shapes import Writer
from cake.text.chat import Json

_OURS = "cake1:"
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def model_entry(model: Model) -> Json:
    created = datetime.fromtimestamp(model.created, UTC).isoformat()
    names = {"type": "model", "id": model.id, "display_name": model.id}
    return names | {"created_at": created, "lifecycle": "active"}


def model_list(models: Sequence[Model]) -> Json:
    first, last = (models[0].id, models[-1].id) if models else (None, None)
    entries = [*map(model_entry, models)]
    return {"data": entries, "has_more": False, "first_id": first, "last_id": last}


def error_body(error: ApiError, request_id: str = "") -> Json:
    message = str(error)
    if isinstance(error, ContextError):  # in the words that make agents shorten their history
        numbers = f"{error.tokens} tokens > {error.context - 1} maximum"
        message = f"prompt is too long: {numbers} ({message})"
    detail = {"type": _ERRORS.get(error.status, "invalid_request_error"), "message": message}
    return {"type": "error", "error": detail, "request_id": request_id or None}


def _signature(thinking: str) -> str:
    """Thinking that the client does not want to see still has to come back with it."""
    return _OURS + b64encode(thinking.encode()).decode()


def signed(signature: str) -> str:
    """The thinking in one of our signatures."""
    with suppress(ValueError):
        return b64decode(signature[len(_OURS) :]).decode() if signature.startswith(_OURS) else ""
    return ""


class MessageWriter(Writer):
    def __init__(self, answer: Answer, shows_thinking: bool) -> None:
        super().__init__(answer)
        self._shows_thinking = shows_thinking

    def _block(self, part: Part, text: str) -> Json:
        if part.kind == "call":  # one that was cut off has the arguments that were whole
            arguments = from_json(text or "{}", allow_partial=True)
            call = {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name}
            return call | {"input": arguments}
        if part.kind == "reasoning":
            shown, hidden = (text, "") if self._shows_thinking else ("", text)
            return {"type": "thinking", "thinking": shown, "signature": _signature(hidden)}
        return {"type": "text", "text": text}

    def _usage(self) -> Json:
        answer = self.answer
        return {
            "input_tokens": answer.prompt_tokens - answer.cached_tokens,
            "cache_read_input_tokens": answer.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": answer.completion_tokens,
        }

    def _ending(self) -> Json:
        choice = self.answer.choices[0]
        reason = "stop_sequence" if choice.stop_string else _REASONS.get(choice.finish or "")
        return {"stop_reason": reason, "stop_sequence": choice.stop_string}

    def whole(self) -> Json:
        return {
            "id": f"msg_{self.answer.id}",
            "type": "message",
            "role": "assistant",
            "model": self.answer.question.model,
            "content": [self._block(part, part.text) for part in self.answer.choices[0].parts],
            "usage": self._usage(),
        } | self._ending()

    def start(self) -> list[Json]:
        return [{"type": "message_start", "message": self.whole()}]

    def update(self, choice: Choice, events: list[Event]) -> list[Json]:
        return [
            {"type": f"content_block_{kind}", "index": event.part.index} | members
            for event in events
            for kind, members in self._translated(event)
        ]

    def _translated(self, event: Event) -> Iterator[tuple[str, Json]]:
        if event.kind == "open":
            yield "start", {"content_block": self._block(event.part, "")}
        elif event.kind == "close":
            if event.part.kind == "reasoning" and not self._shows_thinking:
                signature = _signature(event.part.text)
                yield "delta", {"delta": {"type": "signature_delta", "signature": signature}}
            yield "stop", {}
        elif event.part.kind != "reasoning" or self._shows_thinking:
            kind, key = _DELTAS[event.part.kind]
            yield "delta", {"delta": {"type": kind, key: event.text}}

    def end(self) -> Sequence[Json | str]:
        delta = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [delta, {"type": "message_stop"}]

    def idle(self) -> Json | str:
        return {"type": "ping"}

    def failed(self, error: ApiError) -> list[Json]:
        return [error_body(error, self.answer.id)]
