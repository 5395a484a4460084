"""The grammar that holds an answer to its schema, and calls to their tools', in the model's style.

The model may reason first, freely. The grammar is in llguidance's Lark dialect.
"""

import json
from typing import Any

from cake.text.chat import Chat, Json, PromptError, Tool
from cake.text.markup import Markup
from cake.text.prompts import Start
from cake.text.schemas import properties, variants

_TERMINALS = r"""TEXT: /(?s:.+)/
NOT_JSON: /\s*[^{\s](?s:.*)/
SPACE: /[ \n]{1,4}/
ID: /[a-zA-Z0-9]{9}/
KEY: /[^<>\n]+/
"""
_WHITE_SPACE = r"[ \n\t]{1,40}"  # unbounded, a model can go on writing it for ever
_STRING_LIMITS = {"pattern", "format", "minLength", "maxLength"}
_LARGEST = 8 << 20  # characters; bare arguments each repeat what they refer to


def needs_grammar(chat: Chat) -> bool:
    return chat.schema is not None or chat.must_call or any(tool.strict for tool in chat.tools)


def grammar(chat: Chat, markup: Markup, start: Start) -> str:
    if start == "answering":
        raise PromptError("a schema, or a forced or strict tool, cannot follow a prefilled answer")
    return _Lark(chat, markup).source(start)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Lark:
    def __init__(self, chat: Chat, markup: Markup) -> None:
        self._chat, self._markup = chat, markup
        self._rules: dict[tuple[str, str], str] = {}
        self._size = 0

    def source(self, start: Start) -> str:
        whole = f"{self._reasoning(start)} ({self._answer()})"
        rules = (f"{name}{options}: {body}\n" for (body, options), name in self._rules.items())
        return f"start: {whole}\n{''.join(rules)}{_TERMINALS}"

    def _rule(self, body: str, options: str = "") -> str:
        return self._rules.setdefault((body, options), f"rule{len(self._rules)}")

    def _counted(self, text: str) -> str:
        self._size += len(text)
        if self._size > _LARGEST:
            raise PromptError(f"the schemas make a grammar over the limit of {_LARGEST >> 20} MiB")
        return text

    def _words(self, *words: str) -> str:
        tokens = self._markup.tokens
        return " ".join(f"<[{tokens[w]}]>" if w in tokens else _literal(w) for w in words)

    def _through(self, marker: str) -> str:
        """Any text, and then the marker."""
        if marker in self._markup.tokens:
            return f"TEXT? {self._words(marker)}"
        return self._rule(f"/(?s:.*)/ {_literal(marker)}", "[lazy]")

    def _json(self, schema: Json, strict: bool = True) -> str:
        options = {"whitespace_pattern": _WHITE_SPACE, "lenient": not strict}
        return self._rule(self._counted(f"%json {json.dumps(schema | {'x-guidance': options})}"))

    def _reasoning(self, start: Start) -> str:
        markup, (opening, closing) = self._markup, self._markup.think
        if start == "reasoning":
            return f"{self._through(closing)} SPACE?"
        if start != "free" or not markup.reasons or self._chat.effort == "none":
            return ""
        if markup.style == "harmony":
            header = self._words("<|channel|>", "analysis", "<|message|>")
            return f"({header} {self._through('<|end|>')} {self._words('<|start|>', 'assistant')})?"
        return f"({self._words(opening)} {self._through(closing)} SPACE?)?"

    def _answer(self) -> str:
        chat, style = self._chat, self._markup.style
        final = self._words("<|channel|>", "final", "<|message|>") if style == "harmony" else ""
        if chat.must_call:
            return self._calls(after_text=False)
        if chat.schema is None:
            free = "NOT_JSON" if style == "llama" else "TEXT"
            return f"{final} {free}? | {self._calls(after_text=True)}"
        answer = f"{final} {self._json(chat.schema)}"
        return f"{answer} | {self._calls(after_text=False)}" if chat.tools else answer

    def _calls(self, after_text: bool) -> str:
        style, words = self._markup.style, self._words
        call = self._rule(" | ".join(map(self._call, self._chat.tools)))
        if style == "harmony":
            return f"{words('<|channel|>')} {call}"
        if style == "llama":  # it is trained on one call a turn
            return f"({words('<|python_tag|>')})? {call}"
        marker = "<tool_call>" if style in ("hermes", "xml") else "[TOOL_CALLS]"
        opener = self._through(marker) if after_text else words(marker)
        if style == "mistral-list":
            return f'{opener} " "? "[" {self._several(call, ", ")} "]"'
        if style == "mistral":
            return f"{opener} {self._several(call, marker)}"
        closed = call + " " + words("\n", "</tool_call>")
        return opener + " " + self._several(closed, "\n", marker)

    def _several(self, call: str, *between: str) -> str:
        return f"{call} ({self._words(*between)} {call})*" if self._chat.parallel else call

    def _call(self, tool: Tool) -> str:
        style, words, name = self._markup.style, self._words, tool.name
        if style == "xml":
            start = _literal(f"\n<function={name}>")
            return f'{start} {self._parameters(tool)} "\\n</function>"'
        arguments = self._json(tool.parameters | {"type": "object"}, tool.strict)
        if style == "harmony":
            header = f"commentary to=functions.{name} ", "<|constrain|>", "json", "<|message|>"
            return f"{words(*header)} {arguments}"
        if style == "mistral":
            return f"{_literal(name)} ({words('[CALL_ID]')} ID)? {words('[ARGS]')} {arguments}"
        key = "parameters" if style == "llama" else "arguments"
        head = ("\n" if style == "hermes" else "") + f'{{"name": "{name}", "{key}": '
        tail = '(", \\"id\\": \\"" ID "\\"")?' if style == "mistral-list" else ""
        return f'{_literal(head)} {arguments} {tail} "}}"'

    def _parameters(self, tool: Tool) -> str:
        schema = tool.parameters
        if not properties(schema) and schema.keys() & {"anyOf", "oneOf", "allOf", "$ref"}:
            if tool.strict:
                raise PromptError(f"this model needs `properties` in the strict tool {tool.name}")
            return f'("\\n<parameter=" KEY ">\\n" {self._bare_string()})*'
        required = schema.get("required")
        return " ".join(
            "({} ({})){}".format(
                _literal(f"\n<parameter={key}>\n"),
                " | ".join(self._counted(self._value(v, tool)) for v in variants(value, schema)),
                "" if isinstance(required, list) and key in required else "?",
            )
            for key, value in properties(schema).items()
        )

    def _bare_string(self) -> str:
        return self._through("\n</parameter>")

    def _value(self, schema: Json, tool: Tool) -> str:
        if "const" in schema:
            value: Any = schema["const"]
            text = value if isinstance(value, str) else json.dumps(value)
            return _literal(f"{text}\n</parameter>")
        if schema.get("type") != "string":
            wanted = ("$defs", "definitions") if '"$ref"' in json.dumps(schema) else ()
            shared = {key: tool.parameters[key] for key in wanted if key in tool.parameters}
            return f'{self._json(schema | shared, tool.strict)} "\\n</parameter>"'
        if tool.strict and (limits := schema.keys() & _STRING_LIMITS):
            raise PromptError(
                f"this model's calls cannot be held to {min(limits)!r}; "
                f"leave it or `strict` out of the tool {tool.name}"
            )
        return self._bare_string()
