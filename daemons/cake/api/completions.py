"""OpenAI's /v1/completions."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Annotated, Any, ClassVar

from pydantic import Field, PlainValidator

from cake.api.answers import Answer
from cake.api.choices import Choice, Event, Score
from cake.api.errors import unsupported
from cake.api.openai import ChoicesBody, ChoicesWriter, TopLogprobs, token_text
from cake.api.questions import Question
from cake.api.shapes import Writer
from cake.text.chat import Json


def _prompts(value: Any) -> Any:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and {*map(type, item)} <= {int})

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(is_prompt, value)):
        return value
    raise ValueError("give a string, a list of token ids, or a list of either")


class CompletionBody(ChoicesBody):
    lacked: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "suffix": ("",),
        "tools": ([],),
        "response_format": ({"type": "text"},),
    }

    prompt: Annotated[list[str | list[int]], PlainValidator(_prompts)]
    max_tokens: int | None = Field(16, ge=0)
    logprobs: TopLogprobs | None = None
    echo: bool | None = None
    best_of: int | None = None

    def question(self) -> Question:
        if self.best_of not in (None, self.n or 1):
            raise unsupported("best_of", "best_of other than n")
        options = {"logprobs": self.logprobs, "echo": bool(self.echo), "n": self.n or 1}
        return self.ask(self.prompt, max_tokens=self.max_tokens, stops=self.stop, **options)

    def writer(self, answer: Answer) -> Writer:
        return _Writer(answer, self)


class _Writer(ChoicesWriter):
    def __init__(self, answer: Answer, body: CompletionBody) -> None:
        super().__init__(answer, body, "cmpl", "text_completion")
        # Offsets count from the start of the prompt, if that is text.
        starts = (
            len(text) if isinstance(text, str) and not body.echo else 0 for text in body.prompt
        )
        self._offsets = [start for start in starts for _ in range(body.n or 1)]

    def _choice(self, choice: Choice, text: str, scores: Sequence[Score], last: bool) -> Json:
        scored = self.answer.question.logprobs is not None
        logprobs = self._logprobs(choice, scores) if scored else None
        finish = choice.finish if last else None
        return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": finish}

    def _logprobs(self, choice: Choice, scores: Sequence[Score]) -> Json:
        sizes = (score.size for score in scores)
        *offsets, self._offsets[choice.index] = accumulate(
            sizes, initial=self._offsets[choice.index]
        )
        return {
            "tokens": [token_text(score.token) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [_top(score) for score in scores],
            "text_offset": offsets,
        }

    def whole(self) -> Json:
        return self.with_usage(
            [
                self._choice(choice, choice.text("text"), choice.scores, last=True)
                for choice in self.answer.choices
            ]
        )

    def start(self) -> list[Json]:
        return []

    def update(self, choice: Choice, events: list[Event]) -> list[Json]:
        deltas = [(e.text, e.scores) for e in events if e.kind == "delta"] or [("", ())]
        return [
            self.chunk(self._choice(choice, *delta, last=number == len(deltas)))
            for number, delta in enumerate(deltas, 1)
        ]


def _top(score: Score) -> Json | None:
    """The chosen token is always among them."""
    if score.logprob is None:
        return None
    ranked = sorted({*score.top, (score.token, score.logprob)}, key=lambda top: -top[1])
    top: Json = {}
    for token, logprob in ranked:
        top.setdefault(token_text(token), logprob)  # two tokens may be spelt alike
    return top
