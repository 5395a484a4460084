"""This machine's IPv4 interfaces, looked up anew each time because they come and go."""

import socket
from collections.abc import Sequence
from fnmatch import fnmatchcase
from ipaddress import IPv4Interface
from typing import NamedTuple

import psutil

from cake.net.address import Address

ANY_HOST = ("0.0.0.0", "::")


class Interface(NamedTuple):
    name: str
    address: IPv4Interface

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"

    @property
    def can_broadcast(self) -> bool:
        """A VPN's point-to-point address cannot."""
        return self.address.network.prefixlen < 31


def interfaces(patterns: Sequence[str]) -> list[Interface]:
    """Those that are up, and match a pattern such as "eth*" if there are any."""
    states = psutil.net_if_stats()
    return [
        Interface(name, IPv4Interface(f"{entry.address}/{entry.netmask or 32}"))
        for name, entries in psutil.net_if_addrs().items()
        if name in states and states[name].isup
        if not patterns or any(fnmatchcase(name, pattern) for pattern in patterns)
        for entry in entries
        if entry.family == socket.AF_INET
    ]


def reaching(listener: Address, patterns: Sequence[str]) -> list[Interface]:
    """The interfaces on which a listening socket can be reached."""
    return [i for i in interfaces(patterns) if listener.host in (*ANY_HOST, str(i.address.ip))]
