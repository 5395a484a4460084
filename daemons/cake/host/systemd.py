"""Telling systemd how a service is doing. Without NOTIFY_SOCKET nobody is told."""

import os
import socket
from contextlib import suppress


def notify(*lines: str) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        address = "\0" + path[1:] if path.startswith("@") else path
        text = "\n".join(" ".join(line.splitlines()) for line in lines)  # or a name could add one
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
            sender.sendto(text.encode(errors="replace"), socket.MSG_DONTWAIT, address)


def watchdog_seconds() -> float:
    """The longest that systemd may be left without a report."""
    return float(os.environ.get("WATCHDOG_USEC", "inf")) / 2e6
