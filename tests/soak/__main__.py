"""Clients and batch jobs on a cluster that keeps failing. docs/cluster.md says what is checked.

The seed fixes the requests and the order of the faults, but not how they happen to overlap.
"""

import argparse
import json
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from tempfile import NamedTemporaryFile

import psutil
import pytest

from cake.ctl.client import Client
from cake.service.errors import CommandError
from tests.daemons import Site, described, eventually
from tests.lan import open_lan
from tests.soak import checks
from tests.soak.clients import HANG_SECONDS, Clients
from tests.soak.cluster import Cluster
from tests.soak.faults import decks
from tests.soak.questions import MODELS, answered, make_questions, save_model

_ROUNDS = (0.4, 0.3, 0.3)  # of the time; the master restarts only in the first
_SECONDS_PER_FAULT, _FEWEST_FAULTS_A_MINUTE = 7, 5
_LENGTHS = (1, 3, 9, 12)  # of a fault, on both sides of the silence that ends a session
_CLIENTS = 32
_BEGAN = time.monotonic()


def say(text):
    print(f"{time.monotonic() - _BEGAN:6.0f} s  {text}", file=sys.stderr, flush=True)


def dealt(deck, rng):
    """Every card, before any comes again."""
    while True:
        yield from rng.sample(deck, len(deck))


def settled(check):
    """A daemon may take a moment to notice that its clients have gone."""
    deadline = time.monotonic() + 60
    while True:
        try:
            return check()
        except (AssertionError, CommandError, psutil.Error):
            if time.monotonic() > deadline:
                raise
        time.sleep(0.5)


class Soak:
    def __init__(self, cluster, questions, rng):
        self.cluster, self.questions, self.rng = cluster, questions, rng
        self.clients = Clients(cluster, questions, rng, _CLIENTS)
        self.restarts, self.others = (dealt(deck, rng) for deck in decks(cluster))
        self.faults, self.totals, self.usage = Counter(), Counter(), []

    def round(self, seconds):
        job, answers = self._submit(lines=round(1.5 * seconds))
        # Even after a failure the faults are waited for, or one might start a daemon too late.
        with self.clients.asking(), ThreadPoolExecutor() as pool:
            self._disturb(seconds, pool)
            self.totals["job lines done amid faults"] += self.cluster.master.ask("job", id=job)[
                "done"
            ]
        self._check_job(job, answers)
        master = self.cluster.master
        eventually(self.cluster.is_whole, HANG_SECONDS)
        settled(lambda: checks.check_idle(master.status()["models"]))
        settled(self.cluster.check_daemons)
        time.sleep(min(seconds / 20, 12))  # idle threads and freed memory are kept for 10 s
        self.usage.append(settled(self._flat_usage))
        say(f"at rest: {dict(self.clients.outcomes)}, {self.usage[-1]}")

    def _flat_usage(self):
        usage = self.cluster.usage()
        checks.check_flat(self.usage[0] if self.usage else usage, usage)
        return usage

    def _disturb(self, seconds, pool):
        """Faults overlap, but each machine has one at a time."""
        end, tasks = time.monotonic() + seconds, []
        while time.monotonic() < end or len(tasks) < seconds / 60 * _FEWEST_FAULTS_A_MINUTE:
            time.sleep(_SECONDS_PER_FAULT / 2)
            self.clients.check()
            for task in tasks:
                assert not task.done() or task.result() is None
            restarting = len(tasks) % 9 == 1 and not self.usage
            fault, members = next(self.restarts if restarting else self.others)
            lasting, order = self.rng.choice(_LENGTHS), self.rng.sample(members, len(members))
            holders = self.cluster.holders()
            member = min(order, key=lambda m: (m.busy.locked(), m.name not in holders))
            if member.busy.acquire(timeout=_SECONDS_PER_FAULT / 2):
                self._count(fault, member, member.name in holders)
                tasks.append(pool.submit(self._strike, fault, member, lasting))
                time.sleep(_SECONDS_PER_FAULT / 2)
        for task in tasks:
            task.result()

    def _count(self, fault, member, holds_layers):
        say(f"{fault.__name__} {member.name}, with {self.clients.open} requests open")
        self.faults[fault.__name__ + "_master" * (member is self.cluster.master)] += 1
        self.totals["faults on a machine that held layers"] += holds_layers
        self.totals["requests open at a fault"] += self.clients.open

    def _strike(self, fault, member, seconds):
        try:
            fault(self.cluster, member, seconds)
        finally:
            member.busy.release()

    def _submit(self, lines):
        model = list(MODELS)[len(self.usage) % len(MODELS)]
        asked = self.rng.choices([q for q in self.questions if q.body["model"] == model], k=lines)
        path = self.cluster.site.folder / "job.jsonl"
        requests = (
            {"custom_id": str(number), "method": "POST", "url": q.path, "body": q.body}
            for number, q in enumerate(asked)
        )
        path.write_text("\n".join(map(json.dumps, requests)))
        result = self.cluster.master.daemons[0].ctl("submit", path, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["id"], {str(n): q.answer for n, q in enumerate(asked)}

    def _check_job(self, job, answers):
        master = self.cluster.master
        while not (now := master.ask("job", id=job))["finished"]:
            eventually(lambda then=now: master.ask("job", id=job) != then, HANG_SECONDS)
            time.sleep(0.5)
        data = b"".join(Client(master.daemons[0].socket).replies("job_results", id=job))
        checks.check_job([json.loads(line) for line in data.splitlines()], answers)
        self.totals["job lines"] += len(answers)

    def report(self):
        plans = sum(daemon.log_text().count('"planned"') for daemon in self.cluster.master.daemons)
        print(f"faults: {self.faults.total()}, {dict(sorted(self.faults.items()))}")
        print(f"requests: {self.clients.outcomes.total()}, {dict(self.clients.outcomes)}")
        print(f"plans: {plans}")
        print(f"longest request: {self.clients.longest:.0f} s")
        print(*(f"{name}: {count}" for name, count in self.totals.items()), sep="\n")
        for name in self.usage[0]:
            rounds = [usage[name] for usage in self.usage]
            rounds = [usage._replace(memory=usage.memory >> 20) for usage in rounds]
            print(f"{name} at rest (MiB, threads, files, stages):", *map(tuple, rounds))


def run(site, lan, minutes, seed):
    rng, catalog = random.Random(seed), site.folder / "master" / "catalog"
    models = {
        name: described(save_model(family, site.folder / name), catalog)
        for name, family in MODELS.items()
    }
    cluster = Cluster(site, lan, models)
    say("the models are loaded")
    asked = make_questions(rng, min(200, 20 + round(20 * minutes)))
    questions = answered(asked, cluster.url, cluster.home, rng)
    say(f"{len(questions)} of {len(asked)} questions have a firm answer")
    assert len(questions) > len(asked) / 2, "answers differ though nothing has been disturbed"
    cluster.slow_the_links()
    soak = Soak(cluster, questions, rng)
    for share in _ROUNDS:
        soak.round(60 * minutes * share)
    return soak


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="of faults (default: 20)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the daemons are ended
    with ExitStack() as stack:
        try:
            lan = stack.enter_context(open_lan())
        except pytest.skip.Exception as reason:
            return print(f"The soak is skipped: {reason}")
        log = stack.enter_context(NamedTemporaryFile("w", prefix="soak-", delete=False))
        say(f"if this fails, the daemons' logs will be in {log.name}")
        terminal = sys.stdout
        with redirect_stdout(log), Site() as site:
            soak = run(site, lan, options.minutes, options.seed)
            with redirect_stdout(terminal):
                soak.report()
        Path(log.name).unlink()
    return print("The soak passed.")


if __name__ == "__main__":
    main()
