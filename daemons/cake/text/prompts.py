"""From a request's text to token ids, with the model's own tokenizer and chat template."""

import inspect
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tokenizers import Tokenizer

from cake.text.chat import Chat, Json, PromptError
from cake.text.controls import Controls, escape
from cake.text.fitting import fit
from cake.text.markup import MARKERS, Markup, discover
from cake.text.replies import Spelling

# Where a prompt leaves the model: free to reason, inside its reasoning, past it, or mid-answer.
Start = Literal["free", "reasoning", "reasoned", "answering"]

_SLICE = 1 << 18  # characters; tokenising takes some hundred bytes for each
_CUT_COST = 16  # tokens that a cut between slices might add
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # templates know three


class TooLongError(Exception):
    def __init__(self, at_least: int) -> None:
        self.at_least = at_least


class Prompt(NamedTuple):
    ids: list[int]
    start: Start


class Prompts:
    """Safe to call from several threads, and tokenises without the GIL.

    `limit` bounds the work: text that is far past so many tokens raises TooLongError early.
    """

    def __init__(self, folder: Path) -> None:
        from transformers import PreTrainedTokenizerFast

        self._loaded: Any = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
        self._encoder: Tokenizer = self._loaded.backend_tokenizer
        self._encoder.no_truncation()
        self._encoder.no_padding()
        template = self._loaded.chat_template or ""
        self._template = "".join(template.values()) if isinstance(template, dict) else template
        self._controls = Controls(self._encoder, [self._template, *MARKERS])
        self._reserved = {"messages", "conversations", "self", *self._loaded.special_tokens_map}
        self._reserved |= inspect.signature(self._loaded.apply_chat_template).parameters.keys()
        self.decoder = Tokenizer.from_file(str(folder / "tokenizer.json"))

    @cached_property
    def markup(self) -> Markup:
        return discover(self._render, self._template, self.decoder)

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.decoder)

    def text(self, text: str, limit: int = 1 << 62) -> list[int]:
        """A raw prompt. Its author may write control tokens, as there is no template to."""
        return self._encode(escape(text), limit, framed=True)

    def chat(self, chat: Chat, limit: int = 1 << 62) -> Prompt:
        """A control token in the client's text stays text."""
        if not self._template:
            raise PromptError("this model has no chat template; use /v1/completions")
        self._refuse_early("\n".join(turn.content for turn in chat.turns), limit)
        messages, tools = fit(chat, self.markup, self._controls.seal)
        rendered, start = self._begun(self._render(messages, tools, **self._options(chat)), chat)
        text, controls = self._controls.settle(rendered)
        ids = self._encode(text, limit, framed=False)
        self._controls.check(ids, controls)
        return Prompt(ids, start)

    @cached_property
    def end_of_reasoning(self) -> list[int]:
        return self._encode(self.markup.end_of_reasoning, 1 << 62, framed=False)

    def _options(self, chat: Chat) -> Json:
        if clash := self._reserved & chat.options.keys():
            raise PromptError(f"chat_template_kwargs cannot set {min(clash)!r}")
        options: Json = {name: self._controls.seal(value) for name, value in chat.options.items()}
        if chat.effort:
            options.setdefault("enable_thinking", chat.effort != "none")
            options.setdefault("reasoning_effort", _EFFORTS.get(chat.effort, chat.effort))
        return options

    def _render(self, messages: list[Json], tools: list[Json] | None, **options: Any) -> str:
        try:
            text: str = self._loaded.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True, tokenize=False, **options
            )
        except Exception as error:  # a template is a program, and can fail in any way
            reason = str(error)[:500]
            raise PromptError(f"the model's chat template refused the messages: {reason}") from None
        return text

    def _begun(self, text: str, chat: Chat) -> tuple[str, Start]:
        """Skips the reasoning if none is wanted and the template would not, and adds a prefill."""
        markup, prefill = self.markup, self._controls.seal(chat.prefill)
        skip = bool(prefill) or chat.effort == "none"
        if markup.style == "harmony":
            if prefill:
                return f"{text}<|channel|>final<|message|>{prefill}", "answering"
            empty = f"<|channel|>analysis<|message|>{markup.end_of_reasoning}"
            return (text + empty, "reasoned") if skip else (text, "free")
        opened, closed = map(text.rstrip().endswith, markup.think)
        if opened and not skip:
            return text, "reasoning"
        text += markup.end_of_reasoning if opened else ""
        if prefill:
            return text + prefill, "answering"
        return text, "reasoned" if opened or closed else "free"

    def _encode(self, text: str, limit: int, framed: bool) -> list[int]:
        self._refuse_early(text, limit)
        return list(self._encoder.encode_batch_fast([text], add_special_tokens=framed)[0].ids)

    def _refuse_early(self, text: str, limit: int) -> None:
        at_least = 0
        for first in range(0, len(text) - _SLICE, _SLICE):
            (tokens,) = self._encoder.encode_batch_fast([text[first : first + _SLICE]])
            at_least += len(tokens) - _CUT_COST
            if at_least >= limit:
                raise TooLongError(at_least)
