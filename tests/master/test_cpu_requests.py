"""CPU requests on a real worker that offers two CPUs, seen in its stages' real threads."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from cake.ctl.client import Client
from cake.host.cpus import detect_cpus
from cake.service.errors import CommandError
from tests.daemons import BIN, Site, eventually

pytestmark = pytest.mark.skipif(detect_cpus().threads < 2, reason="needs two cores")


class Cluster:
    def __init__(self, site, source):
        self.worker, self.source = site.worker("w", "--cpus=2"), source
        self.master = site.master(None, "--no-local-worker", workers=[self.worker]).healthy()
        eventually(lambda: self.master.status()["nodes"][0]["state"] == "up")
        self.cpus = {cpu for socket in self.master.node("w")["sockets"] for cpu in socket}
        self.control = Client(self.master.socket)

    def load(self, name, **options):
        self.control.ask("load", id=name, source=str(self.source), context=2048, **options)

    def model(self, name):
        return next((m for m in self.master.status()["models"] if m["id"] == name), {})

    def ask(self, name, tokens=2):
        options = {"max_tokens": tokens, "extra_body": {"ignore_eos": True}}
        return self.master.client.completions.create(model=name, prompt="Once", **options)

    def masks(self, name):
        """The CPUs of each of the stage's threads, the one that runs the steps first."""
        [pid] = (s["pid"] for s in self.worker.status()["stages"] if s["model"] == name)
        threads = sorted((t.id for t in psutil.Process(pid).threads()), key=lambda id: id != pid)
        try:
            return [os.sched_getaffinity(thread) for thread in threads]
        except ProcessLookupError:
            return self.masks(name)

    def used(self, name):
        return set().union(*self.masks(name))


@pytest.fixture(scope="module")
def running(tiny):
    with Site() as site:
        yield Cluster(site, tiny)


@pytest.fixture
def cluster(running):
    yield running
    for model in running.master.status()["models"]:
        running.control.ask("unload", id=model["id"])


def test_a_bad_request_is_a_usage_error_and_the_master_checks_it_too(cluster):
    for command in ("load", "plan", "submit"):
        result = cluster.master.ctl(command, cluster.source, "--cpus", "0")
        assert (result.returncode, "scatter" in result.stderr) == (2, True)
    with pytest.raises(CommandError, match="positive count"):
        cluster.load("a", cpus="2 tight")


def test_a_request_that_no_node_could_meet_is_refused_before_the_model_is_read(cluster):
    with pytest.raises(CommandError, match=r"no node could ever meet .*w offers \dx\d cpus"):
        cluster.control.ask("load", id="a", source="/nowhere", cpus="3")
    assert not cluster.master.status()["models"]


def test_a_daemon_cannot_offer_more_than_it_has(site):
    status, error = site.worker("w", "--cpus=100000").refusal()
    assert (status, "may use only" in error) == (2, True)


def test_a_pinned_model_has_its_cpu_and_the_others_make_way(cluster):
    cluster.load("shared", pin=True)
    cluster.ask("shared")
    bound = [mask for mask in cluster.masks("shared") if len(mask) == 1]
    assert len(bound) == 2
    assert set().union(*bound) == cluster.cpus

    options = ["--alias=own", "--context=2048", "--cpus=1", "--pin"]
    assert cluster.master.ctl("load", cluster.source, *options).returncode == 0
    own = cluster.model("own")
    assert own["cpu_request"] == "1 compact [pin]"
    assert "1 compact [pin]" in cluster.master.ctl("status").stdout
    assert cluster.used("own") == {int(own["stages"][0]["cpus"])}
    eventually(lambda: cluster.used("shared") == cluster.cpus - cluster.used("own"))
    assert cluster.ask("shared").usage == cluster.ask("own").usage

    cluster.control.ask("unload", id="own")
    eventually(lambda: cluster.used("shared") == cluster.cpus)


def test_models_with_no_request_divide_the_cpus_only_while_both_compute(cluster):
    cluster.load("a", pin=True)
    cluster.load("b", pin=True)
    asking = True

    def keep_asking(name):
        while asking:
            cluster.ask(name, 200)

    with ThreadPoolExecutor() as pool:
        try:
            jobs = [pool.submit(keep_asking, name) for name in "ab"]
            eventually(lambda: not cluster.used("a") & cluster.used("b"))
        finally:
            asking = False
        assert [job.result() for job in jobs] == [None, None]
    eventually(lambda: cluster.used("a") == cluster.used("b") == cluster.cpus)


def test_a_later_request_cannot_pass_one_that_waits_only_for_a_job(cluster):
    body = {"model": "night", "prompt": "Once", "max_tokens": 500, "ignore_eos": True}
    line = {"method": "POST", "url": "/v1/completions", "body": body}
    lines = [(n, json.dumps(line | {"custom_id": str(n)}).encode()) for n in range(1, 3000)]
    upload = cluster.control.ask("job_open")
    cluster.control.ask("job_add", upload=upload, lines=lines)
    cluster.control.ask("submit", upload=upload, name=None, source=str(cluster.source), cpus="1")
    eventually(lambda: cluster.model("night").get("stages"))
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(cluster.load, "whole", cpus="all")
        try:
            eventually(lambda: cluster.model("whole").get("state") == "waiting for CPUs")
            with pytest.raises(CommandError, match="night holds 1 and whole is ahead in the queue"):
                cluster.control.ask("plan", id="small", source=str(cluster.source), cpus="1")
        finally:
            cluster.control.ask("cancel", id=upload)
        loading.result()


def test_a_plan_checks_the_draft_model(cluster):
    with pytest.raises(CommandError, match="cannot serve /nowhere"):
        cluster.control.ask("plan", id="a", source=str(cluster.source), draft="/nowhere")


def test_all_waits_until_the_cpus_are_free_and_then_keeps_others_waiting(cluster):
    cluster.load("first", cpus="1")
    command = [BIN / "cakectl", "--socket", cluster.master.socket, "load", cluster.source]
    with subprocess.Popen([*command, "--alias=whole", "--cpus=all"]) as loading:
        eventually(lambda: cluster.model("whole").get("state") == "waiting for CPUs")
        assert "first holds 1" in cluster.model("whole")["error"]
        assert loading.poll() is None
        assert cluster.control.ask("plan", id="small", source=str(cluster.source), cpus="1")[
            "stages"
        ]
        cluster.control.ask("unload", id="first")
    assert loading.returncode == 0
    with pytest.raises(CommandError, match=r"needs a CPU to share.*whole holds 2"):
        cluster.control.ask("plan", id="other", source=str(cluster.source))
    plan = cluster.master.ctl("plan", cluster.source, "--cpus=2 scatter", "--json")
    assert "it needs '2 scatter'" in plan.stderr
    cluster.control.ask("unload", id="whole")
    plan = json.loads(cluster.master.ctl("plan", cluster.source, "--cpus=1", "--json").stdout)
    assert (plan["cpu_request"], plan["stages"][0]["cpus"]) == ("1 compact", str(min(cluster.cpus)))
