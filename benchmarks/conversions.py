"""Checks every family on GGUF files that llama.cpp's own converter and quantiser wrote.

The float32 file must give transformers' logits. The Q4_K_M file must give the logits of the
float32 file that llama.cpp decodes it back into. Run: python -m benchmarks.conversions [FAMILY...]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from benchmarks.peer import Peer, download
from cake.checkpoint.catalog import open_checkpoint
from cake.kernels.cpu.backend import Cpu
from cake.kernels.reference import Reference
from cake.wire.stages import Span
from tests import families
from tests.ggufs import ARCHITECTURES, ASSUMED
from tests.models import SMOL, VOCABULARY, save

_BOUND = 1e-4
# Widths that hold whole blocks of 256 weights, or the quantiser would choose other types.
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
_CHANGES: dict[str, dict[str, Any]] = {
    "phi3": families.longrope(24),
    "gemma3": {"query_pre_attn_scalar": 64},
    "qwen3_moe": {"moe_intermediate_size": 256},
    "qwen3_5": {"linear_value_head_dim": 64, "linear_key_head_dim": 64},
    "qwen3_5_moe": {"linear_value_head_dim": 64, "moe_intermediate_size": 256},
}
_FUSED = ("--fuse-qkv", "--fuse-gate-up-exps")


def _run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-3000:]}")


def _as_model(path: Path) -> Any:
    """The reference back end on a file, in place of transformers."""
    checkpoint, _ = open_checkpoint(str(path), path.parent, lambda *progress: None)
    (stage,), pages = families.load_stages(checkpoint, Reference("cpu", "float32"), []), (0, 1, 2)

    def logits(tokens: torch.Tensor) -> Any:
        count = tokens.shape[1]
        spans = [Span(0, count, pages, window_pages=pages)]
        rows = [stage.forward(row, spans, range(count)).copy() for row in tokens.numpy()]
        return SimpleNamespace(logits=torch.tensor(np.stack(rows)))

    return logits


def _add_prediction_block(path: Path) -> None:
    """Qwen3.5's checkpoints have one more block, which the converter keeps and cake must skip."""
    tensors = load_file(path)
    last = {name: tensor.clone() for name, tensor in tensors.items() if ".layers.3." in name}
    block = {"mtp.layers.0." + name.split(".layers.3.")[1]: t for name, t in last.items()}
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    block |= {f"mtp.{name}.weight": torch.ones(256) for name in norms}
    save_file(tensors | block | {"mtp.fc.weight": torch.ones(256, 512)}, path)


def _keep_tokenizer(path: Path) -> None:
    """Or AutoTokenizer would put Qwen's rules on SmolLM2's vocabulary, which no GGUF names."""
    own = {"auto_map": {"AutoTokenizer": [None, None]}}
    path.write_text(json.dumps(json.loads(path.read_text()) | own))


def _errors(peer: Peer, family: str, work: Path) -> dict[str, float]:
    changes = ASSUMED.get(family, {}) | _SIZES | _CHANGES.get(family, {})
    model = families.random_model(family, **changes)
    folder = save(model, work / "model", download(SMOL))
    if family in ("qwen2", "qwen3_5_moe"):
        _keep_tokenizer(folder / "tokenizer_config.json")
    if family.startswith("qwen3_5"):
        _add_prediction_block(folder / "model.safetensors")
    script = peer.source / "convert_hf_to_gguf.py"
    convert = [sys.executable, script, folder, "--outtype", "f32"]
    whole, fused, small, decoded = (work / f"{name}.gguf" for name in "wfsd")
    _run(*convert, "--outfile", whole)
    _run(peer.bin / "llama-quantize", whole, small, "Q4_K_M", 1)
    _run(peer.bin / "llama-quantize", "--allow-requantize", small, decoded, "F32", 1)
    cases = {"F32": (model, whole), "Q4_K_M": (_as_model(decoded), small)}
    if family in ("qwen2", "qwen3_5_moe"):
        _run(*convert, *_FUSED, "--split-max-tensors", 30, "--outfile", fused)
        cases["fused and split"] = model, min(work.glob("f-*.gguf"))
    return {
        name: float(families.worst_error(right, path, work, Cpu("float32")))
        for name, (right, path) in cases.items()
    }


def main() -> None:
    converted = [name.removesuffix("_text") for name in ARCHITECTURES]
    parser = argparse.ArgumentParser("python -m benchmarks.conversions", description=__doc__)
    parser.add_argument("families", nargs="*", default=converted, metavar="FAMILY")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/cake-bench")
    options = parser.parse_args()
    peer, failed = Peer(options.folder), []
    peer.build()
    for family in options.families:
        with TemporaryDirectory(dir=peer.folder) as work:
            errors = _errors(peer, family, Path(work))
        print(
            f"{family:12}", *(f"{name}: {error:.1e} " for name, error in errors.items()), flush=True
        )
        failed += [f"{family} {name}" for name, error in errors.items() if not error < _BOUND]
    if failed:
        sys.exit(f"relative error of the logits above {_BOUND}: {', '.join(failed)}")


if __name__ == "__main__":
    main()
