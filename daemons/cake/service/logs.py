"""One JSON object per line on standard error, with the last lines kept for `cakectl logs`.

`sys.stderr` is replaced, so warnings, tracebacks and libraries' own handlers become JSON too.
"""

import io
import json
import sys
import threading
from collections import deque
from contextlib import suppress
from typing import TextIO

import structlog

KEPT_LINES = 5000

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()


class Journal:
    """Where every line ends up. Any thread may write."""

    def __init__(self, output: TextIO) -> None:
        self._output, self._lock = output, threading.RLock()
        self._lines: deque[str] = deque(maxlen=KEPT_LINES)
        self._written = 0

    def write(self, line: str) -> None:
        with self._lock:
            self._lines.append(line)
            self._written += 1
            with suppress(OSError):  # a closed terminal or a full disk must not stop the daemon
                self._output.write(f"{line}\n")  # in one piece, since daemons may share a file
                self._output.flush()

    info = warning = error = write  # what structlog calls

    def relay(self, line: str, source: str) -> None:
        """Pass on a child's line, wrapping it if native code wrote it."""
        try:
            is_entry = isinstance(json.loads(line), dict)
        except ValueError:
            is_entry = False
        if is_entry:
            self.write(line)
        else:
            log.warning("output", source=source, text=line)

    def since(self, cursor: int) -> tuple[list[str], int]:
        """The kept lines after the first `cursor`, and the cursor to use next."""
        with self._lock:
            new = self._written - cursor
            return (list(self._lines)[-new:] if new else []), self._written


class _LibraryOutput(io.TextIOBase):
    def __init__(self) -> None:
        self._pending = ""

    def write(self, text: str) -> int:
        self._pending += text
        if text.endswith("\n"):
            message, self._pending = self._pending.strip(), ""
            if message:
                log.warning("library message", text=message)
        return len(text)


def start_logging(role: str) -> Journal:
    journal = Journal(sys.stderr)
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            lambda _, __, event: {**event, "role": role},
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(default=str),
        ],
        logger_factory=lambda: journal,
    )
    sys.stdout = sys.stderr = _LibraryOutput()
    sys.excepthook = lambda *error: log.error("crashed", exc_info=error)
    return journal
