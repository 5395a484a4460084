"""Hosts in network namespaces of their own, joined by a bridge in one more.

Nothing here touches this machine's own network, and a namespace ends with the process holding it.
"""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

_CLONE_NEWNET = 0x40000000


class Host:
    def __init__(self, stack, ip=None):
        holder = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
        process = stack.enter_context(
            subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        if not process.stdout.readline():
            pytest.skip("network namespaces are not allowed here")
        self.ip, self.pid, self.namespace = ip, process.pid, Path(f"/proc/{process.pid}/ns/net")
        assert self.namespace.readlink() != Path("/proc/self/ns/net").readlink()
        self.prefix = [shutil.which("nsenter"), f"--net={self.namespace}"]
        self.run("ip link set lo up")

    def run(self, *commands):
        subprocess.run([*self.prefix, "sh", "-ec", "\n".join(commands)], check=True)

    @contextmanager
    def entered(self):
        """This thread's new connections start from this host."""
        setns = ctypes.CDLL(None).setns
        with Path("/proc/thread-self/ns/net").open() as home, self.namespace.open() as away:
            assert setns(away.fileno(), _CLONE_NEWNET) == 0
            try:
                yield self
            finally:
                assert setns(home.fileno(), _CLONE_NEWNET) == 0


class Lan:
    def __init__(self, stack):
        self._stack, self._hosts = stack, 0
        self.switch = Host(stack)
        self.switch.run("ip link add br0 up type bridge")

    def host(self):
        self._hosts += 1
        host = Host(self._stack, f"10.77.0.{self._hosts}")
        host.port = f"port{self._hosts}"
        self.switch.run(
            f"ip link add {host.port} up master br0 type veth peer eth0 netns {host.pid}"
        )
        host.run(f"ip addr add {host.ip}/24 dev eth0", "ip link set eth0 up")
        return host

    def cut(self, host):
        """Its packets vanish, with no sign on the host itself."""
        self.switch.run(f"bridge link set dev {host.port} state 0")

    def mend(self, host):
        self.switch.run(f"bridge link set dev {host.port} state 3")

    def separate(self, *hosts):
        """They lose each other, but nobody else."""
        self._isolate(hosts, "on")

    def rejoin(self, *hosts):
        self._isolate(hosts, "off")

    def _isolate(self, hosts, setting):
        self.switch.run(*(f"bridge link set dev {h.port} isolated {setting}" for h in hosts))


@contextmanager
def open_lan():
    if os.geteuid() or not all(map(shutil.which, ("ip", "nft", "nsenter"))):
        pytest.skip("hosts in network namespaces need root, iproute2 and nftables")
    with ExitStack() as stack:
        yield Lan(stack)
