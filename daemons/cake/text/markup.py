"""How a model marks reasoning and tool calls, and what its chat template can show.

Both are learnt by rendering small conversations, so a fine-tune with a template of its own is
treated by that template and not by its architecture.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from tokenizers import Tokenizer

from cake.text.chat import Json, PromptError

Style = Literal["hermes", "xml", "llama", "mistral-list", "mistral", "harmony"]
Render = Callable[[list[Json], list[Json] | None], str]

# How each style writes a call to `probe`.
_STYLES: dict[Style, str] = {
    "harmony": r"to=functions\.probe",
    "xml": r"<function=probe>\s*<parameter=",
    "mistral": r"\[TOOL_CALLS\] ?probe",
    "mistral-list": r"\[TOOL_CALLS\] ?\[",
    "hermes": r'<tool_call>\s*\{"name": "probe", "arguments"',
    "llama": r'<\|end_header_id\|>\s*\{"name": "probe", "parameters"',
}
MARKERS = (
    *("<think>", "</think>", "[THINK]", "[/THINK]"),
    *("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<|python_tag|>"),
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
)
# A marker that is a special token reaches the reader as a lone surrogate, which no decoded text
# holds. So a model can spell such a marker out, as when it edits a chat template.
SIGNS = {marker: chr(0xD800 + index) for index, marker in enumerate(MARKERS)}


@dataclass(frozen=True)
class Shows:
    """What the template writes into the prompt, where others drop it or refuse."""

    tools: bool
    calls: bool
    results: bool
    system: bool
    system_before_results: bool
    late_system: bool
    repeated_roles: bool


@dataclass(frozen=True)
class Markup:
    style: Style
    shows: Shows
    think: tuple[str, str]
    reasons: bool
    tokens: Mapping[str, int]  # the markers that are single tokens
    signs: Mapping[int, str]  # for those of them that are special

    def seen(self, marker: str) -> str:
        """The marker as the reader sees it."""
        return self.signs.get(self.tokens.get(marker, -1), marker)

    @property
    def opening_token(self) -> int | None:
        """The one that starts reasoning."""
        return self.tokens.get(self.think[0])

    @property
    def end_of_reasoning(self) -> str:
        return "<|end|><|start|>assistant" if self.style == "harmony" else f"\n{self.think[1]}\n\n"


def discover(render: Render, template: str, tokenizer: Tokenizer) -> Markup:
    added = tokenizer.get_added_tokens_decoder().items()
    own = {index: token for index, token in added if token.content in MARKERS}
    tokens = {token.content: index for index, token in own.items()}
    signs = {index: SIGNS[token.content] for index, token in own.items() if token.special}
    bracketed = "[THINK]" in tokens or "[THINK]" in template
    think = ("[THINK]", "[/THINK]") if bracketed else ("<think>", "</think>")
    style, shows = _probe(render)
    reasons = style == "harmony" or think[1] in template or think[1] in tokens
    return Markup(style, shows, think, reasons, tokens, signs)


def _probe(render: Render) -> tuple[Style, Shows]:
    def shown(*messages: Json, tools: list[Json] | None = None) -> str:
        try:
            return render(list(messages), tools)
        except PromptError:
            return ""

    system, user, assistant = (
        {"role": role, "content": f"{role} speaks"} for role in ("system", "user", "assistant")
    )
    function = {"name": "probe", "arguments": {"key": "value"}}
    calls = [{"type": "function", "id": "call00000", "function": function}]
    exchange = (
        user,
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "tool speaks", "tool_call_id": "call00000", "name": "probe"},
    )
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "a key"}}}
    declared = {"name": "probe", "description": "it probes", "parameters": schema}
    tools = [{"type": "function", "function": declared}]
    text = shown(*exchange, tools=tools)
    style = next((style for style, call in _STYLES.items() if re.search(call, text)), None)
    native = "it probes" in text and (style is not None or "<tool_call>" in text)
    results = native and "tool speaks" in text
    return (style if native and style else "hermes"), Shows(
        tools=native,
        calls=native and style is not None,
        results=results,
        system="system speaks" in shown(system, user),
        system_before_results="system speaks" in shown(system, *exchange, tools=tools),
        late_system=shown(system, user, assistant, system, user).count("system speaks") == 2,
        repeated_roles=shown(user, user).count("user speaks") == 2,
    )
