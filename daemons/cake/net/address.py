"""HOST:PORT, and listening on one."""

import ipaddress
import os
import socket
from typing import NamedTuple

import trio


class ListenError(Exception):
    pass


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.strip().rpartition(":")
        bare = host.removeprefix("[").removesuffix("]")
        if not bare or (":" in host and host == bare) or not port.isdecimal() or int(port) > 65535:
            raise ValueError(f"{text!r} is not HOST:PORT, such as 192.168.1.5:10128 or [::1]:10128")
        if not bare.isprintable():
            raise ValueError(f"{text!r} is not a host name")
        return cls(bare, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def listen(address: Address, option: str) -> socket.socket:
    """`option` is the one that the user can change if the address will not do."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(
            address, family=family, backlog=1024, dualstack_ipv6=address.host == "::"
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise ListenError(f"cannot listen on {address}: {cause}; choose another {option}") from None


def bound(listener: socket.socket) -> Address:
    return Address(*listener.getsockname()[:2])


def accepting(listener: socket.socket) -> trio.SocketListener:
    return trio.SocketListener(trio.socket.from_stdlib_socket(listener))
