"""Reading a job's file in pieces. What its lines say is the master's to check."""

import codecs
import heapq
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from cake.service.errors import CommandError

Numbered = tuple[int, bytes]

ARRAY = "it takes requests counted from 1, such as 7, 1-100, 1-100:10 or 1,5,20-30"
MOST_LINE = 16 << 20  # characters, as HTTP allows bytes in a body
_BATCH_LINES, _BATCH_BYTES = 1000, 1 << 20
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18})(?::([0-9]{1,18}))?)?\s*")


def parse_array(text: str) -> list[range]:
    """Raises ValueError."""
    ranges = []
    for part in text.split(","):
        if not (match := _RANGE.fullmatch(part)):
            raise ValueError(ARRAY)
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if not 0 < first <= last or not step:
            raise ValueError(ARRAY)
        ranges.append(range(first, last + 1, step))
    return ranges


def read_lines(file: io.BufferedReader) -> Iterator[Numbered]:
    """The lines that are not blank, numbered as an editor does. Bad UTF-8 is passed on as it is."""
    utf16 = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # from PowerShell's >
    text = io.TextIOWrapper(file, "utf-16" if utf16 else "utf-8", "surrogateescape")
    number = 0
    try:
        while line := text.readline(MOST_LINE + 1):
            number += 1
            if len(line) > MOST_LINE or len(data := _bare(line)) > MOST_LINE:
                raise CommandError(f"line {number} is over the limit of {MOST_LINE >> 20} MiB")
            if data:
                yield number, data
    except UnicodeError:
        raise CommandError("the file is not UTF-8 text; save it as UTF-8") from None
    finally:
        text.detach()


def _bare(line: str) -> bytes:
    """Files that were joined have a byte order mark at each seam."""
    return line.lstrip("\ufeff").strip().encode(errors="surrogateescape")


def pick(lines: Iterable[Numbered], array: Sequence[range]) -> Iterator[Numbered]:
    """Blank lines do not count."""
    wanted, count = heapq.merge(*array), 0
    following = next(wanted)
    for count, line in enumerate(lines, 1):
        if count == following:
            yield line
            if not (following := next((number for number in wanted if number > count), 0)):
                return
    last = max(run[-1] for run in array)
    raise CommandError(f"--array goes up to {last}, but the file holds {count} requests")


def batches(lines: Iterable[Numbered]) -> Iterator[list[Numbered]]:
    batch, size = [], 0
    for line in lines:
        batch.append(line)
        size += len(line[1])
        if len(batch) == _BATCH_LINES or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
