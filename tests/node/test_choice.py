"""Two builds on one board, with real probe processes on made-up machines."""

import sys
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from cake.host.builds import CHOICES
from cake.host.cards import Gpu
from cake.service.builds import contender, probe
from cake.service.builds.board import Board
from cake.service.builds.choice import Entry, decide
from cake.service.builds.contender import Contender
from cake.service.builds.findings import Card, Fault, Probe
from cake.service.builds.verdict import judge
from cake.service.tasks import background
from cake.wire.messages import Choice
from cake.worker.trials import basics
from tests import machines
from tests.machines import BUSY, FULL, NO_CODE, TOO_OLD, Machine


class Node:
    """Does what cake-node does, but runs no daemon."""

    def __init__(self, folder):
        self.board, self.folder, self.serving = Board(folder), folder, None

    def verdict(self, device="auto", demo=False):
        return judge(self.board.entries(), self.board.choice(), self.serving, device, demo)

    def lines(self):
        return {line.build: line.text for line in self.verdict().report.probes}

    async def until(self, condition):
        with trio.fail_after(60):
            await self.board.until(lambda: self.serving and condition(self.verdict()))
        return self.verdict()

    async def settled(self):
        return await self.until(lambda v: v.state != "probing" and not v.report.switching)

    async def choose(self, build):
        self.board.choose(Choice(build, self.board.choice().serial + 1))
        return await self.settled()

    def contender(self, build):
        python = self.folder / build
        python.write_text(f'#!/bin/sh\nSTANDIN_BUILD={build} exec "{sys.executable}" "$@"\n')
        python.chmod(0o755)
        return Contender(self.board, build, True, str(python))

    async def serve(self):
        while True:
            self.serving = decide(self.board.entries(), self.board.choice(), True).build
            for entry in self.board.entries():
                self.board.update(entry.build, serving=entry.build == self.serving)
            await self.board.pause()


@asynccontextmanager
async def running(machine, builds=("cu13", "cu129")):
    node = Node(machine.path.parent)
    async with AsyncExitStack() as stack, background() as nursery:
        for build in builds:
            await stack.enter_async_context(node.board.joined(Entry(build)))
        for build in builds:
            nursery.start_soon(node.contender(build).keep_probed)
        nursery.start_soon(node.serve)
        await node.settled()
        yield node


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    for name, value in machine.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(contender, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr("cake.service.builds.board.POLL_SECONDS", 0.05)
    return machine


def offered(verdict):
    return [card.gpu.index for card in verdict.cards] + ["cpu"] * verdict.cpu


async def test_cuda_13_wins_when_it_passes_and_the_other_is_not_even_tried(machine):
    async with running(machine) as node:
        assert (node.serving, offered(node.verdict())) == ("cu13", [0, "cpu"])
        assert node.lines() == {"cu13": "cuda:0 (RTX 4090) passed"}
        assert offered(node.verdict("cuda")) == [0]
        assert "which has cuda:0" in node.verdict("cuda:1").refusal


async def test_a_machine_with_no_card_uses_its_cpu(machine):
    machine.become(cards=[], nvml="LibraryNotFound")
    async with running(machine) as node:
        assert (offered(node.verdict()), node.verdict().report.notice) == (["cpu"], None)
        assert "no NVIDIA card" in node.verdict("cuda").refusal
        assert "no NVIDIA card" in (await node.choose("cu129")).report.switch_error
        assert node.serving == "cu13"


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (TOO_OLD, "driver 570 is too old for CUDA 13"),
        (machines.INSUFFICIENT, "driver 570 is too old for CUDA 13"),
        (NO_CODE, "the CUDA 13 build has no code for cuda:0 (RTX 4090)"),
        ("wrong", "computes wrongly under the CUDA 13 build: ArithmeticError: a matrix product"),
        (
            "RuntimeError: new\nFor debugging...",
            "failed under the CUDA 13 build: RuntimeError: new",
        ),
    ],
)
async def test_the_older_build_serves_when_the_newer_fails(machine, failure, cause):
    machine.become({"cu13 basics": failure}, driver="570.133.07")
    async with running(machine) as node:
        assert (node.serving, offered(node.verdict())) == ("cu129", [0, "cpu"])
        assert cause in node.lines()["cu13"]
        assert node.lines()["cu13"].endswith("; using the CUDA 12.9 build")


async def test_a_probe_that_hangs_is_given_up(machine, monkeypatch):
    monkeypatch.setattr(probe, "SECONDS", 3)
    machine.become({"cu13 basics": "hang"})
    async with running(machine) as node:
        assert (node.serving, "hung" in node.lines()["cu13"]) == ("cu129", True)


@pytest.mark.parametrize(
    ("facts", "remedy"),
    [
        ({"nvml": "LibraryNotFound"}, "NVIDIA Container Toolkit"),
        ({"nvml": "DriverNotLoaded"}, "wait for it to load"),
        ({"nvml": "LibRmVersionMismatch"}, "restart the machine"),
        ({"nvml": "NoPermission"}, "Insufficient Permissions"),
        ({"nvml": "LibRmVersionMismatch", "cards": []}, "restart the machine"),
        ({"failures": {"basics": "RuntimeError: CUDA unknown error - this may"}}, "nvidia_uvm"),
        ({"failures": {"basics": machines.NO_DRIVER}}, "install the driver"),
        ({"failures": {"basics": machines.MISMATCH}}, "restart the machine"),
        ({"failures": {"basics": TOO_OLD}, "driver": "470.1"}, "driver to 525 or later"),
        ({"failures": {"basics": NO_CODE}, "cards": ["V100"]}, "cu126"),
    ],
)
async def test_an_unusable_card_is_never_quietly_replaced_by_the_cpu(machine, facts, remedy):
    machine.become(**facts)
    async with running(machine) as node:
        verdict, demo = node.verdict(), node.verdict(demo=True)
        assert (verdict.state, offered(verdict)) == ("failed", [])
        assert (demo.state, offered(demo)) == ("up", ["cpu"])
        assert remedy in verdict.report.notice
        assert remedy in demo.report.notice
        assert offered(node.verdict("cpu")) == ["cpu"]

        machine.become()
        assert (await node.until(lambda verdict: verdict.cards)).report.notice is None


@pytest.mark.parametrize("failure", [BUSY, FULL])
async def test_a_full_card_is_busy_and_no_reason_to_change_build(machine, failure):
    machine.become({"cu13 basics": failure})
    async with running(machine) as node:
        assert (offered(node.verdict()), list(node.lines())) == ([], ["cu13"])
        assert "full or in exclusive use" in node.verdict().report.notice
        machine.become()
        await node.until(lambda verdict: verdict.cards)
        assert node.serving == "cu13"


async def test_one_bad_card_leaves_the_others_and_a_busy_one_joins_later(machine):
    cards = ["V100", "RTX 4090", "RTX 3090"]
    machine.become({"GPU-0 basics": NO_CODE, "GPU-2 basics": BUSY}, cards)
    async with running(machine) as node:
        assert (node.serving, offered(node.verdict())) == ("cu13", [1, "cpu"])
        assert node.verdict("cuda:0").state == "failed"
        machine.become({"GPU-0 basics": NO_CODE, "GPU-1 basics": FULL}, cards)  # of our own model
        await node.until(lambda verdict: offered(verdict) == [1, 2, "cpu"])


@pytest.mark.parametrize(
    ("failure", "remedy"),
    [
        ("RuntimeError: Triton Error [CUDA]: device kernel image is invalid", "upgrade the NVIDIA"),
        ("RuntimeError: Failed to find C compiler. Please specify via CC", "install gcc"),
        ("main.c:5:10: fatal error: Python.h: No such file or directory", "Python's headers"),
    ],
)
async def test_a_card_counts_without_triton(machine, failure, remedy):
    machine.become({"compiler": failure})
    async with running(machine) as node:
        assert (node.serving, remedy in node.lines()["cu13"]) == ("cu13", True)
        assert node.verdict().cards[0].triton


async def test_a_card_that_is_taken_from_a_running_container(machine, monkeypatch):
    monkeypatch.setattr(contender, "CHECK_SECONDS", 0.1)
    async with running(machine) as node:
        machine.become(nvml="Unknown")
        assert "CDI" in (await node.until(lambda v: v.state == "gpu lost")).report.notice
        assert node.serving == "cu13"
        machine.become(nvml="DriverNotLoaded", cards=[])
        await node.until(lambda verdict: verdict.state == "failed")
        machine.become({"basics": FULL})  # of the stages that ran on meanwhile
        await node.until(lambda verdict: verdict.cards)


async def test_an_operators_choice_is_taken_only_after_a_pass(machine):
    async with running(machine) as node:
        for failure, why in ((NO_CODE, "has no code"), (BUSY, "is full")):
            machine.become({"cu129 basics": failure})
            verdict = await node.choose("cu129")
            assert (node.serving, offered(verdict)) == ("cu13", [0, "cpu"])
            assert why in verdict.report.switch_error
        machine.become()
        await node.until(lambda verdict: node.serving == "cu129")
        await node.choose("none")
        assert node.serving == "cu129"
        assert (await node.choose("auto")).report.switch_error is None
        assert node.serving == "cu13"


async def test_choosing_a_build_whose_image_is_not_running(machine):
    async with running(machine, ["cu129"]) as node:
        assert "start its image" in (await node.choose("cu13")).report.switch_error


def test_the_real_trial_passes_on_a_device_that_computes_rightly():
    basics.check("cpu")
    with pytest.raises(ArithmeticError):
        basics.compare("x", basics.torch.tensor([float("nan")]), basics.torch.ones(1))


faults = st.none() | st.builds(Fault, st.just("cause"), st.just("remedy"), kind=...)
cards = st.builds(Card, st.just(Gpu(0, "GPU-0", "card")), faults)
probes = st.none() | st.builds(Probe, st.just(True), cards=st.tuples(cards))
probes |= st.builds(Probe, st.just(True), fault=faults.filter(bool))


@given(st.tuples(probes, probes, probes), st.sampled_from(CHOICES), st.integers(0, 2), st.data())
def test_no_build_is_taken_unproved_and_the_cpu_never_stands_in(found, chosen, serving, data):
    builds, choice = ("cu13", "cu129", "cpu"), Choice(chosen, 1)
    entries = [
        Entry(build, serving=index == serving, probe=probe, serial=data.draw(st.integers(0, 1)))
        for index, (build, probe) in enumerate(zip(builds, found, strict=True))
    ]
    taken = entries[builds.index(decide(entries, choice, True).build)]
    assert taken.serving or (taken.probe.good and taken.serial == choice.serial)
    assert decide(entries[::-1], choice, True).build == taken.build
    verdict = judge(entries, choice, builds[serving], "auto", demo=False)
    assert verdict.cpu == bool(verdict.cards) == (verdict.state == "up")
    assert verdict.state in ("up", "probing") or verdict.report.notice
