"""Reads a tool call in each style, and turns its arguments into JSON.

A call is held back until it is whole, so that one which turns out to be malformed, or names no
offered tool, can still be given as text. Only a long one is passed on as it is written.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal

from pydantic_core import from_json

from cake.text.chat import Json, Tool
from cake.text.markup import Markup
from cake.text.scanner import Scanner, Steps
from cake.text.schemas import properties, variants

# "call" carries a name, and "called" says that its arguments are whole.
Kind = Literal["text", "reasoning", "call", "arguments", "called"]

_HELD, _PIECE = 200, 24  # characters of arguments: before the first are passed on, and after
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as templates write them
_INVALID = object()


def _parsed(text: str, partial: bool = False) -> Any:
    with suppress(ValueError):
        data = text.encode(errors="surrogatepass")
        return from_json(data, allow_inf_nan=False, allow_partial=partial and "trailing-strings")
    return _INVALID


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
        self._name, self._arguments, self._sent = "", "", 0

    def _begin(self, name: Any) -> bool:
        known = isinstance(name, str) and name in self._tools
        self._name, self._arguments, self._sent = name if known else "", "", 0
        return known

    def _add(self, text: str) -> bool:
        self._arguments += text
        due = self._sent + _PIECE if self._sent else _HELD
        if len(self._arguments) < due and not (self._sent and self._scanner.ended):
            return True
        if valid := _parsed(self._arguments, partial=True) is not _INVALID:
            self._pass_on()
        return valid

    def _pass_on(self) -> None:
        if not self._sent:
            self._emit("call", self._name)
        self._emit("arguments", self._arguments[self._sent :])
        self._sent = len(self._arguments)
        self._scanner.mark()

    def _finish(self, text: str = "") -> bool:
        self._arguments += text
        if whole := isinstance(_parsed(self._arguments), dict):
            self._pass_on()
            self._emit("called", "")
        return whole

    def _value(self) -> Steps[Any]:
        if (yield from self._scanner.peek()) not in ('"', "{", "["):
            return _INVALID
        pieces: list[str] = []

        def keep(piece: str) -> bool:
            pieces.append(piece)
            return True

        yield from self._scanner.json(keep)
        return _parsed("".join(pieces))

    def read_arguments(self, name: str) -> Steps[bool]:
        if not self._begin(name) or (yield from self._scanner.peek()) != "{":
            return False
        return (yield from self._scanner.json(self._add)) and self._finish()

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
            else:
                members[key] = yield from self._value()
            separator = yield from scanner.accept(",")
        closed = yield from scanner.accept("}")
        if called or not closed or members.keys() - {"name", "arguments", "id", "type"}:
            return called
        arguments = members.get("arguments", {})
        if arguments is _INVALID or not self._begin(members.get("name")):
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
        """<function=NAME>, then <parameter=KEY> and a bare value for each argument."""
        scanner = self._scanner
        if not (yield from scanner.accept("<function=")):
            return False
        if not self._begin((yield from scanner.before(">"))):
            return False
        separator, schema = "{", self._tools[self._name].parameters
        while (tag := (yield from scanner.accept("<parameter=", "</function>"))) == "<parameter=":
            if (key := (yield from scanner.before(">"))) is None:
                return False
            yield from scanner.accept("\n", spaced=False)
            types = {str(v.get("type")) for v in variants(properties(schema).get(key), schema)}
            self._arguments += f"{separator}{_dump(key)}: "
            if not (yield from self._xml_value(types)):
                return False
            separator = ", "
        return bool(tag) and self._finish("{}" if separator == "{" else "}")

    def _xml_value(self, types: set[str]) -> Steps[bool]:
        scanner, ends = self._scanner, ("\n</parameter>", "</parameter>")
        if types == {"string"}:
            self._arguments += '"'
            end = yield from scanner.until(ends, lambda text: self._add(_dump(text)[1:-1]))
            scanner.take(len(end))
            return self._add('"' if end else "") and bool(end)
        if (text := (yield from scanner.before(*ends))) is None:
            return False
        literal = _PYTHON.get(text.strip(), text.strip())
        value = _parsed(literal)
        fits = value is not _INVALID and ("string" not in types or types & _types_of(value))
        return self._add(literal if fits else _dump(text))


def _types_of(value: Any) -> set[str]:
    names = {bool: "boolean", int: "integer number", float: "number", type(None): "null"}
    return set((names | {list: "array", dict: "object"}).get(type(value), "").split())
