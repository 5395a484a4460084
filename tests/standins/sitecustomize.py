"""Gives a probe's processes the made-up machine in the file that STANDIN_MACHINE names.

Python runs this at start-up when its folder is on PYTHONPATH. Other processes are left alone.
"""

import json
import os
import sys
import time
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory


def survey(machine):
    import pynvml

    from cake.host import gpus

    def start():
        if machine.get("nvml"):
            raise getattr(pynvml, f"NVMLError_{machine['nvml']}")()

    cards = machine.get("cards", [])
    pynvml.nvmlInit = start
    pynvml.nvmlSystemGetDriverVersion = lambda: machine.get("driver", "580.65.06")
    pynvml.nvmlDeviceGetCount = lambda: len(cards)
    pynvml.nvmlDeviceGetHandleByIndex = lambda index: index
    pynvml.nvmlDeviceGetUUID = lambda index: f"GPU-{index}"
    pynvml.nvmlDeviceGetName = lambda index: cards[index]
    pynvml.nvmlDeviceGetCudaComputeCapability = lambda i: (7, 0) if "V100" in cards[i] else (8, 9)
    with TemporaryDirectory() as bus:
        gpus.PCI = Path(bus)
        for name, kind in {"sound": "0x040300", "video": "0x030000"}.items():
            if name == "sound" or cards:
                (gpus.PCI / name).mkdir()
                (gpus.PCI / name / "vendor").write_text("0x10de\n")
                (gpus.PCI / name / "class").write_text(f"{kind}\n")
        print(json.dumps(asdict(gpus.survey())))
    return 0


def trial(machine, name):
    from cake.host.builds import own_build

    build, card = os.environ.get("STANDIN_BUILD") or own_build(), os.environ["CUDA_VISIBLE_DEVICES"]
    keys = [f"{build} {card} {name}", f"{build} {name}", f"{card} {name}", name]
    failure = next(filter(None, map(machine.get("failures", {}).get, keys)), None)
    if failure == "hang":
        time.sleep(60)
    if failure == "wrong":
        failure = compute_wrongly()
    if failure:
        print(f"Traceback (most recent call last):\n  ...\n{failure}", file=sys.stderr)
    return int(bool(failure))


def compute_wrongly():
    """The real trial, on a device whose half-precision products have one bad element."""
    import torch

    from cake.worker.trials.basics import check

    class Faulty(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if "matmul" in function.__name__ and result.dtype == torch.float16:
                result[5, 7] += 4
            return result

    try:
        with Faulty():
            check("cpu")
    except ArithmeticError as error:
        return f"ArithmeticError: {error}"
    return None


module = sys.orig_argv[-1]
if module == "cake.host.gpus" or module.startswith("cake.worker.trials."):
    machine = json.loads(Path(os.environ["STANDIN_MACHINE"]).read_text())
    status = survey(machine) if "gpus" in module else trial(machine, module.rpartition(".")[2])
    sys.stdout.flush()
    os._exit(status)
