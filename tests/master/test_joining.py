"""Hosts in network namespaces find each other from the key alone."""

import socket
import subprocess
import sys

from cake.net.identity import new_key
from tests.daemons import BIN, eventually

ALL = "--strategy=proportional"
# What a worker of another version does: it advertises, and answers with its own preamble.
OTHER_VERSION = """
import sys, threading, time, socket
from cake.net import discovery, identity
from cake.net.address import Address
from cake.wire import frames, messages
def answer():
    with socket.create_server(("", 10128)) as server:
        while True:
            with server.accept()[0] as peer:
                peer.recv(99)
                peer.sendall(frames.PREAMBLE.pack(b"CAKE", messages.VERSION + 1, frames.WORKER))
threading.Thread(target=answer, daemon=True).start()
seal = discovery.Seal(identity.Identity(identity.stretch(sys.argv[1])))
for _ in range(800):
    advert = messages.Advert("id", "newer", 10128, (), "host", "os")
    discovery.broadcast(seal.close(advert), Address("0.0.0.0", 10128), ())
    time.sleep(0.5)
"""


def states(master):
    return {node["name"]: node["state"] for node in master.status()["nodes"]}


def test_a_cluster_forms_from_the_key_alone(site, lan, home, tiny):
    first, second, third = lan.host(), lan.host(), lan.host()
    for host in (first, second, home):  # one address leads to a different node from each host
        host.run("ip link add docker0 up type bridge", "ip addr add 172.17.0.1/16 dev docker0")
        host.run("ip link add plug up master docker0 type veth peer jack", "ip link set jack up")
    first.run(
        "ip tuntap add vpn0 mode tun && ip addr add 100.64.0.7/32 dev vpn0 && ip link set vpn0 up",
        "ip link add idle0 type bridge && ip addr add 192.168.9.1/24 dev idle0",
        "nft 'add table t; add chain t c { type filter hook output priority 0; }'",
        "nft add rule t c oifname docker0 udp dport 10127 drop",
    )
    workers = [
        site.worker("a", "--name=twin", host=first),
        site.worker("b", "--name=twin", host=second),
        site.worker("c", host=second, port=10200),
        site.worker("stranger", host=third, port=10200, CAKE_CLUSTER_KEY=new_key()),
    ]
    with subprocess.Popen([*third.prefix, sys.executable, "-c", OTHER_VERSION, site.key]) as newer:
        try:
            for worker in workers:
                worker.healthy()
            master = site.master(tiny, ALL, f"--workers={second.ip}:10200", host=home).healthy()
            eventually(lambda: "version 2 and this node speaks 1" in master.node("newer")["error"])
        finally:
            newer.kill()
    names = sorted(stage["node"] for stage in master.model()["stages"])
    assert [name.partition("@")[0] for name in names] == ["c", "master", "twin", "twin"]
    assert set(states(master)) == {*names, "newer"}
    assert master.node("twin")["hostname"] == socket.gethostname()
    assert master.node("twin")["round_trip"] > 0
    assert master.complete()
    assert "docker0 (172.17.0.1/16): Operation not permitted" in workers[0].ctl("doctor").stdout


def test_a_worker_that_comes_after_the_master_needs_no_options_and_no_home(site, lan, home, tiny):
    master = site.master(tiny, "--no-local-worker", host=home)
    eventually(lambda: master.model()["state"] == "waiting for capacity")
    environment = {
        "CAKE_CLUSTER_KEY": site.key,
        "XDG_STATE_HOME": str(site.folder),
        "CAKE_DEVICE": "cpu",
    }
    command = [*lan.host().prefix, BIN / "cake-worker"]
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen(command, env=environment, **quiet) as worker:
        try:
            assert master.healthy().complete()
            assert subprocess.run([BIN / "cakectl", "doctor"], env=environment).returncode == 0
        finally:
            worker.terminate()
    assert states(master).keys() == {socket.gethostname()}


def test_when_a_firewall_drops_discovery_the_remedy_is_named_and_works(site, lan, home):
    home.run(
        "nft 'add table t; add chain t c { type filter hook input priority 0; }'",
        "nft add rule t c udp dport 10127 drop",
        "ip addr add fd77::1/64 dev eth0 nodad",
    )
    (host := lan.host()).run("ip addr add fd77::2/64 dev eth0 nodad")
    worker = site.worker("w", "--listen=[::]:10128", host=host)
    master = site.master(None, "--no-local-worker", host=home)
    logged, doctor = eventually(lambda: master.errors().strip()), master.ctl("doctor")
    assert doctor.returncode == 1
    for text in (logged, doctor.stdout):
        assert all(part in text for part in ("eth0 (10.77.0.1/24)", "10127", "--workers")), text
    assert "--workers" in worker.ctl("doctor").stdout
    site.worker("near", "--no-discovery", host=home)
    other = site.master(
        None,
        "--no-local-worker",
        "--workers=[fd77::2]:10128,localhost:10128",
        host=home,
        name="other",
    )
    eventually(lambda: states(other) == {"w": "up", "near": "up"})


def test_adverts_say_nothing_without_the_key_and_stay_on_the_chosen_interfaces(site, lan, home):
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("0.0.0.0", 10127))
        listener.settimeout(30)
        quiet = [("off", "--no-discovery"), ("elsewhere", "--interfaces=wlan*")]
        for name, option in quiet:
            site.worker(name, option, host=lan.host()).healthy()
        site.worker("telltale", "--interfaces=eth*", host=(host := lan.host()))
        heard = [listener.recvfrom(2000) for _ in range(3)]
    assert {address[0] for _, address in heard} == {host.ip}
    assert not any(b"telltale" in data for data, _ in heard)
    assert len({data[:12] for data, _ in heard}) == 3
