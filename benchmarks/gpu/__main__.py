"""Checks a machine's first card: the probe, the kernel and model tests, and the speed targets.

It needs no network. It exits with 0 only if every part passes and every target is met.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.gpu.models import Shape, write
from benchmarks.gpu.speed import Model, measure

_ROOT = Path(__file__).parents[2]
_SPARE = 6 << 30  # bytes of the card that are left for contexts, KV and scratch


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make gpu-check GPU_ARGS=", description=__doc__)
    parser.add_argument("--only", choices=["tests", "speed"])
    parser.add_argument("--folder", type=Path, help="for up to 27 GB of temporary files")
    return parser.parse_args()


def _tests() -> bool:
    """Those that use the card. The others in their folder are left to `make test`."""
    names = ("kernels", "sampling", "backend", "families")
    tests = [f"tests/kernels/cuda/test_{name}.py" for name in names]
    processes = min(8, len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] >> 31)
    options = ["-q", "--tb=short", "--timeout=120", f"--numprocesses={processes}", "--dist=load"]
    environment = os.environ | {"TEST_ON_CARD": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "pytest", *tests, *options]
    return subprocess.run(command, cwd=_ROOT, env=environment).returncode == 0


def _shape(folder: Path) -> Shape:
    """Llama 3 8B's, with fewer layers if the card or the disk is too small for them all."""
    whole = Shape()
    room = min(torch.cuda.mem_get_info()[0] - _SPARE, shutil.disk_usage(folder).free * 0.55)
    layers = int(room / 2 - 2 * whole.vocabulary * whole.hidden) // whole.layer_weights
    return replace(whole, layers=max(2, min(whole.layers, layers)))


def _models(folder: Path, shape: Shape) -> list[Model]:
    paths = {mix: folder / f"{mix}.gguf" for mix in ("BF16", "Q4_K_M")}
    return [Model(path, write(path, shape, mix)) for mix, path in paths.items()]


def main() -> None:
    options, start = _options(), time.monotonic()
    os.environ |= {"HF_HUB_OFFLINE": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if subprocess.run([sys.executable, "-m", "cake.node.probe"]).returncode:
        sys.exit("gpu-check needs an NVIDIA card that works, and this machine has none")
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    with TemporaryDirectory(dir=options.folder) as work, ThreadPoolExecutor(1) as pool:
        shape = _shape(Path(work))
        writing = options.only != "tests" and pool.submit(_models, Path(work), shape)
        passed = options.only == "speed" or _tests()
        if writing:
            print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}, {shape}")
            dtype = torch.bfloat16 if native else torch.float16
            for text, met in measure("cuda:0", dtype, shape, *writing.result()):
                verdict = {None: "", True: "met", False: "MISSED"}[met]
                print(f"{time.monotonic() - start:4.0f} s  {verdict:7}{text}", flush=True)
                passed &= met is not False
    print(f"gpu-check {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
