import importlib
import json
import os
import pty
import re
import select
import signal
import socket
import stat
import subprocess
import sys
import termios
from contextlib import contextmanager
from importlib.metadata import version

import pytest

from cake.ctl import main
from cake.net.identity import new_key, weakness
from tests.daemons import BIN, Site, eventually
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


@contextmanager
def on_a_terminal(daemon, *arguments, columns=80):
    """Gives the process, a function that types, and one that reads up to some text."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (40, columns))
    heeding = "env", "--default-signal=INT"  # which a background job's children would ignore
    command = [*heeding, BIN / "cakectl", "--socket", daemon.socket, *arguments]
    environment = daemon.environment | {"TERM": "xterm", "COLUMNS": str(columns)}
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)

    def read_until(text):
        seen = b""
        while text.encode() not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 1)
        return seen.decode(errors="replace")

    try:
        yield process, lambda keys: os.write(ours, keys.encode()), read_until
    finally:
        process.kill()
        process.wait()
        os.close(ours)


def test_chat_recalls_lines_and_ctrl_c_stops_only_the_answer(daemons):
    master, _ = daemons
    with on_a_terminal(master, "chat", "--temperature=0") as (chat, press, read_until):
        read_until(">>> ")
        press("go on for ever\n")
        eventually(lambda: master.model()["running"])
        chat.send_signal(signal.SIGINT)
        read_until(">>> ")
        eventually(lambda: not master.model()["running"])
        press("/exit\n")
        assert chat.wait(60) == 0
    with on_a_terminal(master, "chat", "m", "--max-tokens=2") as (chat, press, read_until):
        read_until(">>> ")
        press("\x12ever\r")  # Ctrl-R, and Enter
        assert "go on for" in read_until("limit of tokens")
        read_until(">>> ")
        press("\x04")
        assert chat.wait(60) == 0


def test_status_watch_fits_a_narrow_terminal_and_a_pipe_gets_every_column(daemons):
    master, _ = daemons
    with on_a_terminal(master, "status", "--watch", columns=60) as (_, _, read_until):
        screen = [read_until("Ctrl-C to leave") for _ in range(2)][1]
    lines = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", screen.rpartition("\x1b[H")[2]).splitlines()
    assert max(map(len, lines)) <= 60
    assert "[red]attic[2J" in screen and "RECEIVED" not in screen
    piped = master.ctl("nodes").stdout.splitlines()
    assert (len(piped), piped[0].endswith("RECEIVED")) == (3, True)


def test_status_imports_nothing_slow(daemons):
    master, _ = daemons
    command = [sys.executable, "-Ximporttime", BIN / "cakectl", "--socket", master.socket, "status"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in report.splitlines()}
    assert "msgpack" in imported
    assert not imported & {"trio", "structlog", "cryptography", "numpy", "yaml", "psutil"}


def test_completion_offers_only_harmless_names(daemons):
    master, _ = daemons
    words = {"COMP_WORDS": f"cakectl --socket {master.socket} engine-build ", "COMP_CWORD": "4"}
    environment = master.environment | words | {"_CAKECTL_COMPLETE": "complete_bash"}
    assert subprocess.check_output([BIN / "cakectl"], env=environment).split() == [b"master"]


def test_engine_build(daemons):
    master, _ = daemons
    assert master.ctl("engine-build", "master", "auto", "--wait").stdout == "master runs cpu\n"
    assert master.ctl("engine-build", "master", "cu11").returncode == 2
    unknown = master.ctl("engine-build", "cellar", "auto")
    assert (unknown.returncode, "no node named 'cellar'" in unknown.stderr) == (1, True)
    assert "\x1b" not in unknown.stderr


def test_doctor_on_a_sound_cluster(daemons):
    master, _ = daemons
    result = master.ctl("doctor", "--json")
    found = {finding["check"]: finding["text"] for finding in json.loads(result.stdout)}
    assert result.returncode == 0, result.stdout
    assert found.keys() >= {"ports", "discovery", "driver", "memory", "disk", "key", "model"}
    assert found["links"].startswith("2 of 2 links between workers open")


def test_doctor_without_a_daemon_gives_a_remedy_for_each_fault(site):
    def faults(**variables):
        own = {"CAKE_NO_DISCOVERY": "1", "CAKE_LISTEN": "127.0.0.1:0", "CAKE_API": "127.0.0.1:0"}
        command, environment = [BIN / "cakectl", "doctor", "--json"], site.environment | own
        result = subprocess.run(command, capture_output=True, env=environment | variables)
        found = {f["check"]: f["remedy"] for f in json.loads(result.stdout) if not f["ok"]}
        assert result.returncode == bool(found)
        return found

    assert faults() == {}
    (file := site.folder / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        found = faults(
            CAKE_API=f"127.0.0.1:{taken.getsockname()[1]}",
            CAKE_CLUSTER_KEY="password",
            CAKE_STATE_DIR=f"{file}/state",
            CAKE_MEMORY="1MiB",
            CAKE_DEVICE="cpu",
        )
    options = {"ports": "--api", "key": "keygen", "disk": "--state-dir", "memory": "--memory"}
    assert found.keys() == options.keys()
    assert all(option in found[check] for check, option in options.items())


def test_doctor_without_a_daemon_hears_workers_and_tells_a_wrong_key(site, lan):
    site.worker("attic", host=lan.host()).healthy()
    command = [*lan.host().prefix, BIN / "cakectl", "doctor"]
    for key, text in [(site.key, "heard attic on UDP"), (new_key(), "a different cluster key")]:
        environment = site.environment | {"CAKE_CLUSTER_KEY": key, "CAKE_DEVICE": "cpu"}
        assert text in subprocess.run(command, capture_output=True, env=environment).stdout.decode()


def test_the_version_and_every_command_has_an_example(site):
    assert cakectl(site, "--version").stdout == f"cakectl {version('cake-cluster')}\n"
    assert "\n    cakectl load ./model.gguf --context" in cakectl(site, "load", "--help").stdout
    for module in main.MODULES:
        for command in importlib.import_module(f"cake.ctl.{module}").COMMANDS:
            assert f"cakectl {command.__name__.replace('_', '-')}" in command.__doc__
