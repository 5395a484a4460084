"""The units under a real systemd, booted with no network. `make test-systemd` runs this."""

import json
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from tests.daemons import eventually
from tests.deploy import supplies

pytestmark = pytest.mark.timeout(3600)

_BOOT = """
mount -t tmpfs tmpfs /run
exec systemd-nspawn -D "$0" --private-network --register=no --keep-unit --console=passive -qb "$@"
"""


class System:
    def __init__(self, init):
        self._prefix = ["nsenter", "--all", f"--target={init.pid}"]

    def run(self, line, check=True):
        done = subprocess.run(
            [*self._prefix, "sh", "-ec", line],
            env={"PATH": "/usr/local/bin:/usr/sbin:/usr/bin"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert not (check and done.returncode), done.stdout + done.stderr + self.journal()
        return done.stdout.strip()

    def journal(self):
        return self.run("journalctl --no-pager -n 200 -u 'cake-*'", check=False)

    def unit(self, role, name):
        return self.run(f"systemctl show --value -p {name} cake-{role}")

    def holders(self):
        models = json.loads(self.run("cakectl status --json", check=False) or "{}").get("models")
        return len(models[0]["stages"]) if models and models[0]["state"] == "ready" else 0


@pytest.fixture(scope="module")
def system(smol):
    supplies.require("systemd-nspawn", "nsenter")
    with TemporaryDirectory(prefix="cake-") as folder:
        subprocess.run(["cp", "-a", supplies.debian(), root := Path(folder, "root")], check=True)
        supplies.checkout(root / "srv/cake")
        shutil.copytree(smol, root / "srv/smol")
        wheels = f"--bind-ro={supplies.wheels()}:/srv/wheels"
        with subprocess.Popen(["unshare", "--mount", "sh", "-ec", _BOOT, root, wheels]) as nspawn:

            def booted():
                children = psutil.Process(nspawn.pid).children()
                return next((System(init) for init in children if _is_init(init)), None)

            try:
                if (system := eventually(lambda: nspawn.poll() or booted())) == nspawn.returncode:
                    pytest.skip("systemd-nspawn cannot boot a system here")
                state = "systemctl is-system-running"
                eventually(lambda: system.run(state, check=False) in ("running", "degraded"))
                yield system
                print(system.journal())
            finally:
                nspawn.terminate()


def _is_init(process):
    try:
        return process.name() == "systemd"
    except psutil.NoSuchProcess:
        return False


def test_install_readiness_a_watchdog_restart_and_a_clean_stop(system):
    install = "PIP_NO_INDEX=1 PIP_FIND_LINKS=/srv/wheels /srv/cake/systemd/install.sh"
    system.run("""
        mkdir -p /etc/cake /etc/systemd/system/cake-worker.service.d
        printf '[Service]\\nWatchdogSec=20\\n' >/etc/systemd/system/cake-worker.service.d/test.conf
        printf 'CAKE_%s\\n' NO_DISCOVERY=1 WORKERS=127.0.0.1:10128 STRATEGY=proportional \\
            >/etc/cake/master.env
        printf 'CAKE_%s\\r\\n' NO_DISCOVERY=1 'NAME="worker"' PIN=1 >/etc/cake/worker.env
    """)
    system.run(f"MODEL=/srv/smol {install} master")
    assert json.loads(system.run("cakectl status --json"))["role"] == "master"  # ready means ready
    assert system.unit("master", "StatusText").startswith("the model /srv/smol is ")
    system.run(f"{install} worker")
    system.run("systemd-analyze verify /etc/systemd/system/cake-*.service")
    eventually(lambda: system.holders() == 2, 600)
    ask = "cakectl run --temperature 0 --max-tokens 10 /srv/smol 'What is the capital of France?'"
    assert "Paris" in system.run(ask)
    eventually(lambda: system.unit("master", "StatusText") == "healthy")

    main = system.unit("worker", "MainPID")
    assert system.run(f"stat -c %U /proc/{main}") == "cake"
    assert system.run("stat -c %U:%a /etc/cake/cluster.key") == "root:600"
    assert not system.run(f"grep -lf /etc/cake/cluster.key /proc/{main}/environ", check=False)
    assert system.unit("worker", "NRestarts") == "0"
    system.run(f"kill -STOP $(grep -lx 'PPid:.{main}' /proc/[0-9]*/status | cut -d/ -f3)")
    eventually(lambda: system.unit("worker", "NRestarts") == "1", 120)
    assert "Watchdog timeout" in system.run("journalctl -u cake-worker")
    eventually(lambda: system.unit("worker", "StatusText") == "healthy", 300)
    eventually(lambda: system.holders() == 2, 300)
    assert "Paris" in system.run(ask)

    system.run("systemctl stop cake-master cake-worker")
    for role in ("master", "worker"):
        assert (system.unit(role, "Result"), system.unit(role, "ExecMainStatus")) == (
            "success",
            "0",
        )
    assert not system.run("find /proc -maxdepth 1 -user cake", check=False)

    system.run("echo export CAKE_DEVICE=cpu >>/etc/cake/worker.env")
    assert system.run("systemctl start cake-worker || echo refused") == "refused"
    system.run("systemctl stop cake-worker")
    eventually(lambda: "worker.env, line 4: write NAME=value" in system.journal())


def test_the_compose_unit_starts_and_stops_the_stack_in_its_checkout(system):
    """A script that records its calls stands in for Docker, which check_compose.py really runs."""
    system.run("""
        printf '#!/bin/sh\\necho "$(pwd -P) $*" >>/tmp/calls\\n' >/usr/bin/docker
        chmod +x /usr/bin/docker
        printf '[Service]\\nExecStart=sleep infinity\\n' >/etc/systemd/system/docker.service
        /srv/cake/systemd/install.sh compose
        systemctl stop cake-compose
    """)
    calls = system.run("cat /tmp/calls").splitlines()
    assert calls == ["/srv/cake compose up --detach", "/srv/cake compose stop"]
