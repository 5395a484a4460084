"""Thinning out reports of progress."""

import time
from typing import Any

from cake.service.logs import log
from cake.wire.messages import Progress


class ProgressLog:
    """Logs the start of each phase, and how far it has got every few seconds."""

    def __init__(self, **context: Any) -> None:
        self._context, self._phase = context, ""
        self._logged = self._passed = 0.0

    def note(self, progress: Progress) -> bool:
        """Return whether this report is worth passing on."""
        now, new = time.monotonic(), progress.phase != self._phase
        self._phase = progress.phase
        if new or now > self._logged + 5:
            self._logged = now
            log.info(progress.phase, done=progress.done, total=progress.total, **self._context)
        if new or now > self._passed + 0.25:
            self._passed = now
            return True
        return False
