"""What can be checked of the deployment files without Docker or systemd."""

import re
import shutil
import subprocess
import tomllib

import pytest

from cake.host.builds import BUILDS, TORCH
from cake.net.identity import new_key, weakness
from tests.deploy.supplies import TOP


def read(name):
    return (TOP / name).read_text()


def test_files_that_come_in_pairs_have_not_drifted_apart():
    rests = set()
    for name, build in {"Dockerfile.cuda13": "cu13", "Dockerfile.cu129": "cu129"}.items():
        own = f"ARG BUILD={build}\nARG TORCH_BUILD={BUILDS[build].index}\n"
        assert own in read(name)
        rests.add(read(name).replace(own, ""))
    assert len(rests) == 1
    worker = read("systemd/cake-worker.service")
    assert read("systemd/cake-master.service") == worker.replace("worker", "master")


def test_every_file_names_the_same_versions():
    for name in ("Makefile", "scripts/install-python.sh"):
        assert set(re.findall(r"torch==([\d.]+)", read(name))) == {TORCH}
    version = tomllib.loads(read("pyproject.toml"))["project"]["version"]
    assert re.findall(r"CAKE_TAG:-(.*?)\}", read("compose.yaml")) == [version] * 2


@pytest.fixture
def make_node(tmp_path):
    """Runs with no Python on the PATH, and a stand-in for `docker info`."""
    top, tools = tmp_path / "my cäke", tmp_path / "bin"
    shutil.copytree(TOP / "scripts", top / "scripts")
    for name in ("Makefile", ".env.example"):
        shutil.copy(TOP / name, top)
    tools.mkdir()
    for name in ("make", "sed", "awk", "od", "tr", "tail", "grep", "cat", "mv", "rm", "dirname"):
        (tools / name).symlink_to(shutil.which(name))
    (tools / "docker").write_text('#!/bin/sh\necho "$RUNTIMES"\n')
    (tools / "docker").chmod(0o755)

    def run(*arguments, **environment):
        command, given = [tools / "make", "node", *arguments], {"PATH": str(tools), **environment}
        done = subprocess.run(
            command, cwd=top, env=given, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        if done.returncode:
            return done.stderr
        return dict(re.findall(r"^(\w+)='?(.*?)'?$", (top / ".env").read_text(), re.MULTILINE))

    run.file = top / ".env"
    return run


def test_make_node_makes_a_key_once_and_finds_the_runtime(make_node):
    first = make_node("MODEL=org/model:Q4_K_M", RUNTIMES='{"runc":{}}')
    assert weakness(first["CAKE_CLUSTER_KEY"]) is None
    assert (first["CAKE_ROLE"], first["CAKE_MODEL"]) == ("master", "org/model:Q4_K_M")
    assert (first["CAKE_RUNTIME"], make_node.file.stat().st_mode & 0o77) == ("runc", 0)
    assert make_node(RUNTIMES='{"nvidia":{},"runc":{}}') == first | {"CAKE_RUNTIME": "nvidia"}
    assert "needs the master's key" in make_node("ROLE=worker")


def test_make_node_takes_a_key_and_an_env_file_as_windows_saves_them(make_node, tmp_path):
    assert "needs the master's key" in make_node("ROLE=worker")
    assert "master or worker" in make_node("ROLE=boss")
    assert not make_node.file.exists()
    key, file = new_key() + "$x#&/", tmp_path / "key"
    file.write_bytes(f"\ufeff{key} \r\n\r\n".encode())
    written = make_node(CAKE_CLUSTER_KEY_FILE=str(file))
    assert (written["CAKE_ROLE"], written["CAKE_CLUSTER_KEY"]) == ("worker", key)
    lines = ["\ufeffCAKE_ROLE=worker # this one", f"CAKE_CLUSTER_KEY = '{key}'", "HF_TOKEN=kept"]
    make_node.file.write_bytes("\r\n".join(lines).encode())
    assert make_node() == {
        "CAKE_ROLE": "worker",
        "CAKE_CLUSTER_KEY": key,
        "HF_TOKEN": "kept",
        "CAKE_RUNTIME": "runc",
    }
    file.write_text(key, "utf-16")
    assert "key is UTF-16" in make_node(CAKE_CLUSTER_KEY_FILE=str(file))
    make_node.file.write_text(lines[1], "utf-16")
    assert ".env is UTF-16" in make_node()
    assert make_node.file.read_text("utf-16") == lines[1]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (
            "\ufeff# Options\r\n\r\nCAKE_NAME = 'a #1'\r\n; old\nCAKE_MODEL=\"/my cäke\"".encode(),
            "",
        ),
        ("\ufeffCAKE_API_KEY=secret\n".encode(), "line 1: save the file without a byte order mark"),
        ("CAKE_API_KEY=secret\n".encode("utf-16"), "line 1: save the file as UTF-8"),
        (b"CAKE_PIN=1\nexport CAKE_API_KEY=secret\n", "line 2: write NAME=value"),
        (b"CAKE_API_KEY: secret\n", "line 1: write NAME=value"),
        (b"CAKE_API_KEY='secret'  # new\n", "line 1: give the comment a line of its own"),
    ],
)
def test_a_unit_refuses_options_that_systemd_would_drop_or_misread(content, complaint, tmp_path):
    (file := tmp_path / "master.env").write_bytes(content)
    done = subprocess.run([TOP / "systemd/check-options.sh", file], capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == ((2, 1) if complaint else (0, 0))
    assert complaint in done.stderr and "secret" not in done.stderr
