"""Gives a made-up machine's stage processes simulated cards, which are quick on paper.

A card faults once if a file with its name appears beside the machine's description.
"""

import os
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).parents[4]


def simulate():
    sys.path.append(str(ROOT))
    from cake.kernels.cuda.card import Card
    from cake.worker import timing

    def find():
        from cake.kernels.cuda import graphs
        from tests.kernels.cuda.simulation import SimulatedCard, interpreted

        graphs.bucket = lambda rows: 8 if rows <= 8 else 1 << 20  # the interpreter is slow
        Card.interpreting = interpreted()
        Card.interpreting.__enter__()
        return SimulatedCard()

    def wait(card):
        fault = Path(os.environ["STANDIN_MACHINE"]).with_name(os.environ["CUDA_VISIBLE_DEVICES"])
        if fault.exists():
            fault.unlink()
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def measure(job, real=timing.measure):
        if job.target == "cpu":  # other tests reuse these figures
            return real(job)
        return timing.Speeds("", {job.key(kind): (1e13, 1e13) for kind in job.kinds})

    Card.find, Card.wait, timing.measure = find, wait, measure


if "cake.worker.stage" in sys.orig_argv:
    simulate()
elif "cake.worker.main" in sys.orig_argv:
    from cake.host import gpus

    gpus.read = lambda uuid: gpus.Reading(8 << 30, 8 << 30)
runpy.run_path(str(ROOT / "tests/standins/sitecustomize.py"))
