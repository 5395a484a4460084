"""Whether a daemon could run on this machine, with the settings in this environment.

It sends nothing on the network: discovery is checked by listening.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil
import trio
from huggingface_hub.constants import HF_HUB_CACHE

from cake.ctl import findings
from cake.ctl.findings import Finding
from cake.host.builds import own_build
from cake.host.cgroups import free_in_cgroup
from cake.host.folders import state_folder
from cake.net import discovery
from cake.net.address import Address, ListenError, listen
from cake.net.identity import Identity, stretch
from cake.net.interfaces import interfaces
from cake.service.builds.probe import probe
from cake.service.builds.verdict import describe
from cake.service.secrets import HOW_TO_MAKE_A_KEY, read_cluster_key
from cake.service.settings import MasterSettings, Settings, UsageError, WorkerSettings, bare
from cake.wire.messages import Advert

_HERE = "this machine"


def examine() -> Iterator[Finding]:
    """As a master, unless CAKE_ROLE says worker."""
    kind = WorkerSettings if bare(os.environ.get("CAKE_ROLE", "")) == "worker" else MasterSettings
    try:
        settings = kind.load([], os.environ)
    except UsageError as error:
        yield Finding("settings", str(error), "correct it; the checks below use the defaults")
        settings = kind()
    yield from _cards(settings)
    limits = psutil.virtual_memory().available, free_in_cgroup(), settings.memory
    yield findings.memory(_HERE, min(limit for limit in limits if limit is not None))
    yield _folder(settings.state_dir or state_folder(settings.role), "--state-dir")
    yield _port(settings.listen, "--listen")
    if isinstance(settings, MasterSettings):
        yield _port(settings.api, "--api")
        yield _folder(Path(HF_HUB_CACHE), "HF_HOME")
    yield from _key_and_discovery(settings)


def _cards(settings: Settings) -> Iterator[Finding]:
    if settings.device == "cpu":
        yield Finding("driver", "--device cpu needs no driver and no probe")
        return
    found = trio.run(probe, build := own_build())
    line = {"build": build, "passed": bool(found.good), "text": describe(found)}
    yield from findings.builds(_HERE, found.driver, [line] if found.present else [])


def _folder(folder: Path, setting: str) -> Finding:
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        remedy = f"make it a folder that this user can write, or choose another with {setting}"
        return Finding("disk", f"cannot write in {nearest}", remedy)
    return findings.disk(str(folder), shutil.disk_usage(nearest).free, setting)


def _port(address: Address, option: str) -> Finding:
    try:
        listen(address, option).close()
    except ListenError as error:
        fault, _, remedy = str(error).rpartition("; ")
        return Finding("ports", fault, f"stop whatever has that port, or {remedy}")
    return Finding("ports", f"{address} is free for {option}")


def _key_and_discovery(settings: Settings) -> Iterator[Finding]:
    try:
        key = read_cluster_key()
    except UsageError as error:
        yield Finding("key", str(error).removesuffix(f"; {HOW_TO_MAKE_A_KEY}"), HOW_TO_MAKE_A_KEY)
        return
    if not key and settings.role == "worker":
        yield Finding("key", "a worker needs the cluster key", HOW_TO_MAKE_A_KEY)
    elif not key:
        yield Finding("key", "there is no cluster key, so a master would serve this machine alone")
    else:
        yield Finding("key", "the cluster key is strong enough")
        off = Finding("discovery", "it is off")
        yield off if settings.no_discovery else _discovery(key, settings)


def _discovery(key: str, settings: Settings) -> Finding:
    by_name = "name the workers with the master's --workers HOST:PORT"
    if not (usable := [str(i) for i in interfaces(settings.interfaces) if i.can_broadcast]):
        return Finding(
            "discovery", "no interface can broadcast", f"check --interfaces, or {by_name}"
        )
    where = f"UDP port {discovery.PORT} of {', '.join(usable)}"
    try:
        heard = trio.run(_overhear, Identity(stretch(key)), settings.interfaces)
    except OSError as error:
        return Finding("discovery", f"cannot listen on {where}: {error.strerror}", by_name)
    if names := sorted({advert.name for advert in heard.values() if advert}):
        return Finding("discovery", f"heard {', '.join(names)} on {where}")
    if heard:
        text = f"{', '.join(heard)} advertises with a different cluster key"
        return Finding("discovery", text, "give every node the same CAKE_CLUSTER_KEY")
    text = f"no worker was heard on {where}"
    if settings.role == "worker":  # it may be the first
        return Finding("discovery", text)
    return Finding("discovery", text, f"start one, let that port through firewalls, or {by_name}")


async def _overhear(identity: Identity, patterns: tuple[str, ...]) -> dict[str, Advert | None]:
    heard: dict[str, Advert | None] = {}

    def hear(advert: Advert | None, host: str) -> None:
        heard[f"{host}:{advert.port}" if advert else host] = advert

    with trio.move_on_after(2.5 * discovery.INTERVAL):
        await discovery.listen_for_adverts(identity, patterns, hear)
    return heard
