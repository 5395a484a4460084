import json
import socket
import stat
import subprocess

import pytest

from cake.net.identity import weakness
from tests.daemons import BIN, Site
from tests.models import SMOL

NAME = "[red]attic\x1b[2J"


@pytest.fixture(scope="module")
def daemons(tiny):
    with Site() as site:
        worker = site.worker("w", f"--name={NAME}")
        yield site.master(tiny, "--strategy=proportional", workers=[worker]).healthy(), worker


def cakectl(site, *arguments):
    environment = {n: v for n, v in site.environment.items() if n != "CAKE_CLUSTER_KEY"}
    return subprocess.run(
        [BIN / "cakectl", *arguments], capture_output=True, text=True, env=environment
    )


def test_status(daemons):
    master, worker = daemons
    status = json.loads(master.ctl("status", "--json").stdout)
    fields = {
        "name",
        "state",
        "build_choice",
        "build",
        "resources",
        "devices",
        "weight_bytes_received",
    }
    assert [(n["name"], n["state"]) for n in status["nodes"]] == [("master", "up"), (NAME, "up")]
    assert fields <= status["nodes"][0].keys()
    first, last = status["models"][0]["stages"]
    assert (first["first_layer"], first["last_layer"] + 1, last["last_layer"]) == (
        0,
        last["first_layer"],
        3,
    )
    for daemon in (master, worker):
        text = daemon.ctl("status").stdout
        assert "[red]attic" in text
        assert f"{last['first_layer']}-3" in text
        assert "\x1b" not in text
        assert (daemon.ctl("health").stdout, stat.S_IMODE(daemon.socket.stat().st_mode)) == (
            "healthy\n",
            0o660,
        )


def test_logs_follow(daemons):
    master, worker = daemons
    assert (
        len([json.loads(line) for line in master.ctl("logs", "-n", "3").stdout.splitlines()]) == 3
    )
    with subprocess.Popen(
        [BIN / "cakectl", "--socket", worker.socket, "logs", "-fn1"], stdout=subprocess.PIPE
    ) as tail:
        tail.stdout.readline()
        socket.create_connection(("127.0.0.1", worker.port)).close()
        line = tail.stdout.readline()
        tail.terminate()
    assert json.loads(line)["event"] == "connection dropped"


def test_run_uses_the_master_that_is_running(daemons):
    master, _ = daemons
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "p"}]
    reply = master.client.chat.completions.create(
        model="m", messages=messages, temperature=0, max_tokens=4
    )
    result = master.ctl("run", "m", "p", "--system=s", "--temperature=0", "--max-tokens=4")
    assert result.stdout == reply.choices[0].message.content + "\n"


def test_run_starts_a_private_cluster(site):
    result = cakectl(site, "run", SMOL, "What is the capital of France?", "--temperature=0")
    assert (result.returncode, result.stdout, result.stderr) == (
        0,
        "The capital of France is Paris.\n",
        "",
    )
    result = cakectl(site, "run", "/no/such/model", "hi")
    assert (result.returncode, "no such file or folder" in result.stderr) == (1, True)


def test_exit_statuses_without_a_daemon(site):
    keys = {cakectl(site, "keygen").stdout.strip() for _ in range(2)}
    assert [weakness(key) for key in keys] == [None, None]
    assert cakectl(site, "--socket", site.folder / "none", "health").returncode == 1
    assert cakectl(site, "frobnicate").returncode == 2
