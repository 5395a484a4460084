"""One answer as it is written: from tokens to the events that every dialect translates.

A choice is a list of parts. Each is opened, grows by deltas and is closed before the next opens,
and then the choice ends. A whole response is built from the same parts, so it equals the stream.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from cake.api.questions import Prepared
from cake.api.serving import Logprob, Request
from cake.text.reader import Piece, Reader
from cake.text.replies import Decoder, StopStrings

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Score(NamedTuple):
    token: bytes
    logprob: float | None  # a prompt's first token has none
    top: Sequence[tuple[bytes, float]]
    size: int  # how many characters of text it completed


@dataclass
class Part:
    kind: Literal["text", "reasoning", "call"]
    index: int  # among the choice's parts
    name: str = ""
    call_index: int = 0  # how many calls came before it
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)  # for a call, of its arguments
    scores: list[Score] = field(default_factory=list)
    whole: bool = False  # it was not cut off, and if it is a call, its arguments are JSON

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Event(NamedTuple):
    kind: Literal["open", "delta", "close"]
    part: Part
    text: str = ""
    scores: Sequence[Score] = ()


class Choice:
    def __init__(self, index: int, prepared: Prepared, request: Request) -> None:
        self.index, self.request, self.parts = index, request, list[Part]()
        self.finish: Literal["stop", "length", "tool_calls"] | None = None
        self.tokens, self.reasoning_tokens, self.cached_tokens = list[int](), 0, 0
        self._prompts, self._chat = prepared.card.prompts, prepared.question.chat
        self._stops = StopStrings(prepared.question.stops)
        self._reader = (
            Reader(self._prompts.markup, self._chat, prepared.start) if self._chat else None
        )
        self._signs = self._prompts.markup.signs if self._chat else {}
        runs_on = not self._chat or prepared.start == "answering"
        self._decoder = Decoder(self._prompts.decoder, request.prompt if runs_on else ())
        self._open: Part | None = None
        self._events: list[Event] = []
        self._unclaimed: list[Score] = []  # of tokens whose text has not been given out

    @property
    def stop_string(self) -> str | None:
        return self._stops.found or None

    @property
    def is_over_budget(self) -> bool:
        budget = self._chat.budget if self._chat else None
        spent = budget is not None and self.reasoning_tokens >= budget
        return spent and self._reader is not None and self._reader.is_reasoning

    @property
    def scores(self) -> list[Score]:
        return [score for part in self.parts for score in part.scores]

    def text(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def echo(self, text: str | None, logprobs: Sequence[Logprob]) -> list[Event]:
        """Begin with the prompt, as `text` if it was given so."""
        prompt, decoder = self.request.prompt, Decoder(self._prompts.decoder)
        pieces = [decoder.feed(token) for token in prompt]
        if self.request.prompt_logprobs:
            self._unclaimed = [*map(self._score, prompt, [None, *logprobs], pieces)]
        self._give_text("".join(pieces) if text is None else text)
        return self._taken()

    def feed(self, token: int | None, logprob: Logprob | None = None) -> list[Event]:
        """None says that no token follows. Stop once `finish` is set."""
        last, text = token is None or token in self.request.stop_ids, ""
        if token is not None:
            self.tokens.append(token)
            text = "" if last else self._decoder.feed(token) + self._signs.get(token, "")
            if logprob and not (last and self._reader):
                self._unclaimed.append(self._score(token, logprob, text))
        for piece in self._reader.feed(text, last) if self._reader else [Piece("text", text)]:
            if not self.finish:
                self._take(piece)
        self.reasoning_tokens += not last and self._reader is not None and self._reader.is_reasoning
        if last and not self.finish:
            self._end(cut_off=token is None)
        return self._taken()

    def _taken(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _score(self, token: int, logprob: Logprob | None, text: str) -> Score:
        spell = self._prompts.spelling
        if logprob is None:
            return Score(spell(token), None, (), len(text))
        top = [(spell(other), max(value, _LEAST_LOGPROB)) for other, value in logprob.top]
        return Score(spell(token), max(logprob.logprob, _LEAST_LOGPROB), top, len(text))

    def _take(self, piece: Piece) -> None:
        """Stop strings end only text, or they would cut reasoning and arguments short."""
        if piece.kind == "text":
            self._give_text(self._stops.feed(piece.text))
            if self._stops.found:
                self._end(cut_off=False)
            return
        self._release()
        if piece.kind == "call":
            self._begin("call", piece.text)
        elif piece.kind == "called":
            self._close(whole=True)
            if self._chat and not self._chat.parallel:
                self._end(cut_off=False)
        else:
            self._give("call" if piece.kind == "arguments" else "reasoning", piece.text)

    def _release(self) -> None:
        held, self._stops.held = self._stops.held, ""
        self._give_text(held)

    def _give_text(self, text: str, even_none: bool = False) -> None:
        if not text and not even_none:
            return
        scores, self._unclaimed = self._unclaimed, []
        if scores and self._reader:
            scores = _covering(scores, len(text) + len(self._stops.held) + self._reader.held)
        self._give("text", text, scores)

    def _give(
        self, kind: Literal["text", "reasoning", "call"], text: str, scores: Sequence[Score] = ()
    ) -> None:
        part = self._open if self._open and self._open.kind == kind else self._begin(kind)
        part.pieces.append(text)
        part.scores += scores
        self._events.append(Event("delta", part, text, scores))

    def _begin(self, kind: Literal["text", "reasoning", "call"], name: str = "") -> Part:
        self._close(whole=self._open is not None and self._open.kind != "call")
        last = self.parts[-1] if self.parts else None
        calls = last.call_index + (last.kind == "call") if last else 0
        self._open = part = Part(kind, len(self.parts), name, calls)
        self.parts.append(part)
        self._events.append(Event("open", part))
        return part

    def _close(self, whole: bool) -> None:
        if part := self._open:
            part.whole, self._open = whole, None
            self._events.append(Event("close", part))

    def _end(self, cut_off: bool) -> None:
        self._release()
        self._give_text("", even_none=bool(self._unclaimed) and not self._reader)
        self._close(whole=not cut_off and self._open is not None and self._open.kind != "call")
        calls = [part.whole for part in self.parts if part.kind == "call"]
        self.finish = "length" if cut_off else "tool_calls" if calls and all(calls) else "stop"


def _covering(scores: list[Score], characters: int) -> list[Score]:
    """The last scores, of the tokens that wrote so many characters. Earlier ones wrote no text."""
    first = len(scores)
    while first and (characters > 0 or not scores[first - 1].size):
        first -= 1
        characters -= scores[first].size
    return scores[first:]
