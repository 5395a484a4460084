"""Reads one JSON value as it is written, and stops at the first thing that is not JSON.

So what has been passed on is always the start of a valid value, which clients parse as it streams.
Models often leave a string's line breaks bare, so those are escaped.
"""

import json
import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from cake.text.scanner import Scanner, Sink, Steps

INVALID = object()

_DEEPEST = 100
_SPACE, _WORD = re.compile(r"[ \t\r\n]*"), re.compile(r"[\w.+-]*")
_PLAIN = re.compile(r'[^"\\\x00-\x1f\ud800-\udfff]*')
# A quote, a bare control character, or an escape. Half a surrogate pair is no character.
_NOT_PLAIN = re.compile(
    r'["\x00-\x1f]|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
)
_LONGEST_ESCAPE = 12


def parsed(text: str) -> Any:
    with suppress(ValueError):
        return from_json(text.encode(errors="surrogatepass"), allow_inf_nan=False)
    return INVALID


def read_value(scanner: Scanner, sink: Sink, depth: int = 0) -> Steps[bool]:
    """Passes the value on, and says if it was whole."""
    yield from scanner.run(_SPACE, sink)
    if scanner.rest.startswith(("{", "[")):
        return depth < _DEEPEST and (yield from _members(scanner, sink, depth + 1))
    if scanner.rest.startswith('"'):
        return (yield from _string(scanner, sink))
    letters: list[str] = []
    yield from scanner.run(_WORD, letters.append)
    if valid := parsed(word := "".join(letters)) is not INVALID:
        sink(word)
    return valid


def _members(scanner: Scanner, sink: Sink, depth: int) -> Steps[bool]:
    sink(opening := scanner.take(1))
    closing = "}" if opening == "{" else "]"
    if (yield from _sign(scanner, sink, closing)):
        return True
    while True:
        if opening == "{":
            yield from scanner.run(_SPACE, sink)
            key = scanner.rest.startswith('"') and (yield from _string(scanner, sink))
            if not (key and (yield from _sign(scanner, sink, ":"))):
                return False
        if not (yield from read_value(scanner, sink, depth)):
            return False
        if not (yield from _sign(scanner, sink, ",")):
            return (yield from _sign(scanner, sink, closing))


def _sign(scanner: Scanner, sink: Sink, sign: str) -> Steps[bool]:
    yield from scanner.run(_SPACE, sink)
    if found := scanner.rest.startswith(sign):
        sink(scanner.take(1))
    return found


def _string(scanner: Scanner, sink: Sink) -> Steps[bool]:
    sink(scanner.take(1))
    while True:
        yield from scanner.run(_PLAIN, sink)
        if not (found := (yield from scanner.match(_NOT_PLAIN, _LONGEST_ESCAPE))):
            return False
        sink(json.dumps(found)[1:-1] if found < " " else found)
        if found == '"':
            return True
