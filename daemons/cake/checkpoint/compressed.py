"""Compressed safetensors, where several stored tensors make one matrix.

The matrix is listed under the name and shape that it would have if dense, over its main tensor's
bytes, with the kind "PACKED/HOW": what a back end holds, and how the checkpoint stores it. Its
other tensors are *companions*, named after it. Nothing is rewritten on disk.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from cake.checkpoint.spec import DENSE_KINDS, CheckpointError, Shape, Tensor

PARTS = (":scales", ":zeros")
PACKED_KINDS = (
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4"),
)
# GGUF types with no kernel. The gguf package decodes them, and they are held as F32.
RARE_KINDS = (
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
    *("TQ1_0", "TQ2_0", "NVFP4"),
)
# How the checkpoint's own kernels rounded activations, which stay more exact here.
_ACTIVATIONS = (
    *(".input_scale", "activation_scale", ".input_scale_ub"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
)

Config = Mapping[str, Any]
Tensors = dict[str, Tensor]


def check(config: Config | None) -> None:
    """Refuse, by name, a `quantization_config` that cannot be read exactly."""
    try:
        if config:
            _gatherer(config)
    except (AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(f"its quantization_config is malformed: {error!r}") from None


def gather(tensors: Tensors, config: Config | None) -> Tensors:
    if not config:
        return tensors
    gatherer = _gatherer(config)
    found = {name: tensor for name, tensor in tensors.items() if not name.endswith(_ACTIVATIONS)}
    for name in list(found):
        try:
            if name in found:
                gatherer(found, name, config)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            raise CheckpointError(f"tensor {name} does not fit its quantization_config") from None
    return found


def readable(tensor: Tensor) -> bool:
    return "/" in tensor.kind or tensor.kind in (*DENSE_KINDS, *PACKED_KINDS, *RARE_KINDS)


def held(tensor: Tensor) -> Tensor:
    """The kind and size that a matrix has in a back end's memory, with its companions."""
    kind, weights = tensor.kind.partition("/")[0], prod(tensor.shape)
    if kind in RARE_KINDS:
        return replace(tensor, kind="F32", size=4 * weights)
    if kind == "IQ4_XS":
        return replace(tensor, size=weights // 256 * 138)
    if kind == tensor.kind:
        return tensor
    block = block_of(kind)
    extra = 1 if kind == "MXFP4" else 8 if kind.endswith("F32") else 4
    return replace(tensor, kind=kind, size=tensor.size + weights // block * extra)


def block_of(packed: str) -> int:
    return 32 if packed == "MXFP4" else int(packed.split("_")[1])


def blank(tensor: Tensor) -> bool:
    """Whether it is all zeros, like the biases that GPTQ tools give to layers that have none."""
    return not _content(tensor).strip(b"\0")


def _content(tensor: Tensor) -> bytes:
    with Path(tensor.path).open("rb") as file:
        file.seek(tensor.offset)
        return file.read(tensor.size)


def _gatherer(config: Config) -> Callable[[Tensors, str, Config], None]:
    method = config.get("quant_method")
    if method is None and "bits" in config:
        raise CheckpointError("its quantisation names no quant_method; MLX's is not supported")
    if method in ("gptq", "awq"):
        how = _format(config)
        _allow(f"{method} format", how, ("gptq", "gptq_v2") if method == "gptq" else ("gemm",))
        _allow(f"{method} with bits", config.get("bits", config.get("w_bit", 4)), (4,))
        _allow(f"{method} with zero_point", config.get("zero_point", True), (True,))
        for rule in (config, *(config.get("dynamic") or {}).values()):
            _allow(f"{method} with bits", rule.get("bits", 4), (4,))
        grouped = config.get("group_size", 128) != -1
        if config.get("desc_act") and grouped and not config.get("static_groups"):
            raise CheckpointError(_ACT_ORDER)
        return _gather_columns
    if method == "compressed-tensors":
        _allow(f"{method} format", config.get("format"), (*_FLOAT_FORMATS, "pack-quantized"))
        floats = config["format"] in _FLOAT_FORMATS
        for weights in (group["weights"] for group in config["config_groups"].values()):
            numbers = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
            _allow(f"{method} with weights", numbers, ("float8" if floats else "int4",))
            if weights.get("actorder") in (True, "group", "dynamic"):
                raise CheckpointError(_ACT_ORDER)
        if config.get("transform_config"):
            raise CheckpointError(f"{method} with a transform_config is not supported")
        return _gather_fp8 if floats else _gather_rows
    _allow("quantisation", method, ("fp8", "fbgemm_fp8", "mxfp4", *_INTEGER_METHODS))
    return _gather_mxfp4 if method == "mxfp4" else _gather_fp8


_FLOAT_FORMATS = ("float-quantized", "naive-quantized")
_INTEGER_METHODS = ("gptq", "awq", "compressed-tensors")
_ACT_ORDER = "GPTQ with act-order (desc_act) is not supported; use one without it, AWQ or GGUF"


def _allow(what: str, value: object, known: tuple[object, ...]) -> None:
    if value not in known:
        choices = ", ".join(map(str, known))
        raise CheckpointError(f"{what} {value!r} is not supported; cake reads {choices}")


def _format(config: Config) -> str:
    names = (config.get(key) for key in ("checkpoint_format", "version", "format"))
    default = "gemm" if config["quant_method"] == "awq" else "gptq"
    marlin = "marlin" if config.get("is_marlin_format") else None
    llm_awq = "llm-awq" if config.get("backend") == "llm-awq" else None
    return str(marlin or llm_awq or next(filter(None, names), default)).lower()


def _take(tensors: Tensors, name: str, kinds: tuple[str, ...], shape: Shape = ()) -> Tensor:
    if (tensor := tensors.pop(name, None)) is None:
        raise CheckpointError(f"tensor {name} is missing")
    _allow(f"tensor {name} of type", tensor.kind, kinds)
    if shape and tensor.shape != shape:
        raise CheckpointError(f"tensor {name} has shape {tensor.shape}, expected {shape}")
    return tensor


def _block(name: str, blocks: tuple[int, ...], *lengths: int) -> int:
    for block in blocks:
        if not any(length % block for length in lengths):
            return block
    raise CheckpointError(f"tensor {name} has groups of weights that are no multiple of 32")


def _int4(name: str, how: str, inputs: int, groups: int, scales: Tensor) -> str:
    if inputs % groups:
        raise CheckpointError(f"tensor {name} has {inputs} inputs in {groups} unequal groups")
    block = _block(name, (128, 64, 32), inputs // groups)
    return f"INT4_{block}{'' if scales.kind == 'F16' else '_F32'}/{how}"


def _gather_columns(tensors: Tensors, name: str, config: Config) -> None:
    """GPTQ's words are [input / 8, output] and AWQ's [input, output / 8]."""
    if not name.endswith(".qweight"):
        return
    stem, how = name.removesuffix("qweight"), _format(config)
    words, scales = _take(tensors, name, ("I32",)), _take(tensors, f"{stem}scales", DENSE_KINDS)
    groups, outputs = scales.shape
    inputs = 2 * words.size // outputs
    stored = (inputs, outputs // 8) if how == "gemm" else (inputs // 8, outputs)
    _take({name: words}, name, ("I32",), stored)
    zeros = _take(tensors, f"{stem}qzeros", ("I32",), (groups, outputs // 8))
    kind = _int4(name, how, inputs, groups, scales)
    if order := tensors.pop(f"{stem}g_idx", None):
        plain = b"".join(n.to_bytes(4, "little") * (inputs // groups) for n in range(groups))
        if _content(order) != plain:
            raise CheckpointError(_ACT_ORDER)
    _put(
        tensors, f"{stem}weight", replace(words, kind=kind, shape=(outputs, inputs)), scales, zeros
    )


def _gather_rows(tensors: Tensors, name: str, config: Config) -> None:
    """compressed-tensors' words are [output, input / 8]."""
    if not name.endswith(".weight_packed"):
        return
    stem = name.removesuffix("_packed")
    words, scales = _take(tensors, name, ("I32",)), _take(tensors, f"{stem}_scale", DENSE_KINDS)
    outputs, inputs, groups = words.shape[0], 8 * words.shape[1], scales.shape[-1]
    _take({name: scales}, name, DENSE_KINDS, (outputs, groups))
    parts = [scales]
    if f"{stem}_zero_point" in tensors:
        parts.append(_take(tensors, f"{stem}_zero_point", ("I32",), (-(-outputs // 8), groups)))
    tensors.pop(f"{stem}_shape", None)  # which the model's own shape is checked against
    kind = _int4(name, "rows", inputs, groups, scales)
    _put(tensors, stem, replace(words, kind=kind, shape=(outputs, inputs)), *parts)


def _gather_mxfp4(tensors: Tensors, name: str, config: Config) -> None:
    if not name.endswith("_blocks"):
        return
    stem, (*rows, blocks, _) = name.removesuffix("_blocks"), tensors[name].shape
    values = _take(tensors, name, ("U8",), (*rows, blocks, 16))
    scales = _take(tensors, f"{stem}_scales", ("U8",), (*rows, blocks))
    _put(tensors, stem, replace(values, kind="MXFP4/pairs", shape=(*rows, 32 * blocks)), scales)


def _gather_fp8(tensors: Tensors, name: str, config: Config) -> None:
    """One scale serves the whole matrix, a row, or a tile. HOW is that tile's height and width."""
    if (values := tensors[name]).kind != "F8_E4M3":
        return None
    suffix = "_scale" if f"{name}_scale" in tensors else "_scale_inv"
    scales = _take(tensors, name + suffix, DENSE_KINDS)
    *leading, outputs, inputs = values.shape
    groups = config.get("config_groups", {}).values()
    named = [
        config.get("weight_block_size"),
        *(g["weights"].get("block_structure") for g in groups),
    ]
    for height, width in (*filter(None, named), (outputs, inputs), (1, inputs)):
        grid = (*leading, -(-outputs // height), -(-inputs // width))
        if [n for n in grid if n > 1] == [n for n in scales.shape if n > 1]:
            kind = f"FP8_{_block(name, (128, 32), width, inputs)}/{height}x{width}"
            return _put(tensors, name, replace(values, kind=kind), scales)
    raise CheckpointError(f"tensor {name}{suffix} has shape {scales.shape}, which fits no tiling")


def _put(tensors: Tensors, name: str, matrix: Tensor, *companions: Tensor) -> None:
    tensors[name] = matrix
    tensors.update({name + suffix: part for suffix, part in zip(PARTS, companions, strict=False)})
