"""Reads a tool call in each style, and turns its arguments into JSON.

A call is held back until it is whole, so that one which turns out to be malformed, or names no
offered tool, can still be given as text. Only a long one is passed on as it is written.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, Literal

from cake.text.chat import Json, Tool
from cake.text.markup import Markup
from cake.text.scanner import Scanner, Steps
from cake.text.schemas import properties, variants
from cake.text.values import INVALID, parsed, read_value

# "call" carries a name, and "called" says that its arguments are whole.
Kind = Literal["text", "reasoning", "call", "arguments", "called"]

_HELD = 200  # characters of arguments, before the first are passed on
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as templates write them


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class Calls:
    """Each `read_` method starts after the style's opening marker, and says if it found a call.

    The scanner is marked whenever something is passed on, so a rewind returns only the rest.
    """

    def __init__(
        self,
        scanner: Scanner,
        markup: Markup,
        tools: Mapping[str, Tool],
        emit: Callable[[Kind, str], None],
    ) -> None:
        self._scanner, self._seen, self._tools, self._emit = scanner, markup.seen, tools, emit
        self._name, self._arguments = "", list[str]()
        self._sent = self._size = 0  # pieces passed on, and characters in all

    def _begin(self, name: Any) -> bool:
        known = isinstance(name, str) and name in self._tools
        self._name, self._arguments, self._sent, self._size = name if known else "", [], 0, 0
        return known

    def _add(self, text: str) -> None:
        self._arguments.append(text)
        self._size += len(text)
        if self._size >= _HELD:
            self._pass_on()

    def _pass_on(self) -> None:
        if not self._sent:
            self._emit("call", self._name)
        self._emit("arguments", "".join(self._arguments[self._sent :]))
        self._sent = len(self._arguments)
        self._scanner.mark()

    def _finish(self, text: str = "") -> bool:
        self._arguments.append(text)
        if whole := isinstance(parsed("".join(self._arguments)), dict):
            self._pass_on()
            self._emit("called", "")
        return whole

    def _value(self) -> Steps[Any]:
        pieces: list[str] = []
        whole = yield from read_value(self._scanner, pieces.append)
        return parsed("".join(pieces)) if whole else INVALID

    def read_arguments(self, name: str) -> Steps[bool]:
        if not self._begin(name) or (yield from self._scanner.peek()) != "{":
            return False
        return (yield from read_value(self._scanner, self._add)) and self._finish()

    def read_object(self) -> Steps[bool]:
        """{"name": ..., "arguments": ...}. Once the arguments are whole, the rest is forgiven."""
        scanner, called = self._scanner, False
        members: Json = {}
        separator = yield from scanner.accept("{")
        while separator and isinstance(key := (yield from self._value()), str):
            if not (yield from scanner.accept(":")):
                return called
            key = "arguments" if key == "parameters" else key
            named = key == "arguments" and "name" in members and not called
            if named and (yield from scanner.peek()) == "{":
                if not (called := (yield from self.read_arguments(members["name"]))):
                    return False
            elif (value := (yield from self._value())) is INVALID:
                return called
            else:
                members[key] = value
            separator = yield from scanner.accept(",")
        closed = yield from scanner.accept("}")
        if called or not closed or members.keys() - {"name", "arguments", "id", "type"}:
            return called
        arguments = members.get("arguments", {})
        if not self._begin(members.get("name")):
            return False
        return self._finish(arguments if isinstance(arguments, str) else _dump(arguments))

    def read_mistral(self) -> Steps[bool]:
        """NAME[ARGS]{...}, perhaps with an id before [ARGS], or a list of objects."""
        scanner = self._scanner
        if not (yield from scanner.accept("[")):
            head = yield from scanner.before(self._seen("[ARGS]"))
            name = (head or "").partition(self._seen("[CALL_ID]"))[0].strip()
            return (yield from self.read_arguments(name))
        while (yield from self.read_object()):
            scanner.mark()
            if (yield from scanner.accept(",", "]")) != ",":
                return True
            scanner.mark()
        return False

    def read_xml(self) -> Steps[bool]:
        """NAME> after <function=, then <parameter=KEY> and a bare value for each argument."""
        scanner = self._scanner
        if not self._begin((yield from scanner.before(">"))):
            return False
        separator, schema = "{", self._tools[self._name].parameters
        while (tag := (yield from scanner.accept("<parameter=", "</function>"))) == "<parameter=":
            if (key := (yield from scanner.before(">"))) is None:
                return False
            yield from scanner.accept("\n", spaced=False)
            types = {str(v.get("type")) for v in variants(properties(schema).get(key), schema)}
            self._add(f"{separator}{_dump(key)}: ")
            if not (yield from self._xml_value(types)):
                return False
            separator = ", "
        return bool(tag) and self._finish("{}" if separator == "{" else "}")

    def _xml_value(self, types: set[str]) -> Steps[bool]:
        scanner, ends = self._scanner, ("\n</parameter>", "</parameter>")
        if types == {"string"}:
            self._add('"')
            end = yield from scanner.until(ends, lambda text: self._add(_dump(text)[1:-1]))
            scanner.take(len(end))
            self._add('"' if end else "")
            return bool(end)
        if (text := (yield from scanner.before(*ends))) is None:
            return False
        literal = _PYTHON.get(text.strip(), text.strip())
        match parsed(f"[{literal}]"):  # as deep as it will lie in the arguments
            case [value] if "string" not in types or types & _types_of(value):
                self._add(literal)
            case _:
                self._add(_dump(text))
        return True


def _types_of(value: Any) -> set[str]:
    names = {bool: "boolean", int: "integer number", float: "number", type(None): "null"}
    return set((names | {list: "array", dict: "object"}).get(type(value), "").split())
