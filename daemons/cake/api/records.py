"""What is kept of a request, for the log and for metrics. It never holds a prompt or an answer."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import structlog

HUNG_UP = 499  # as nginx logs it


@dataclass
class Record:
    route: str
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    background: bool = False
    model: str = ""  # only ever a served model's id, so a client cannot make up labels
    status: int = HUNG_UP  # for a stream that is cut off, the status of its error
    seconds: float = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    arrived: float = field(default_factory=time.monotonic)

    def close(self, observe: "Observer | None") -> None:
        self.seconds = time.monotonic() - self.arrived
        if not self.background:  # a job's lines would flush everything else from the log
            structlog.get_logger().info(
                "request",
                request=self.id,
                route=self.route,
                model=self.model,
                status=self.status,
                prompt_tokens=self.prompt_tokens,
                completion_tokens=self.completion_tokens,
                seconds=round(self.seconds, 3),
            )
        if observe:
            observe(self)


Observer = Callable[[Record], None]
