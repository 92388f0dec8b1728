"""vLLM's launch sequence for its Triton MoE kernels, at every config that might be their best."""

import functools
import importlib
import importlib.util
import json
import math
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from bench.formats import BLOCK, FP8, Quantized
from bench.models import Model
from bench.sides import Layer
from bench.workloads import Case

type Config = dict[str, int]

FIELDS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
FEW_ROWS_SWEEP = ((16, 32, 256, 1, 4, 4), (16, 64, 256, 1, 4, 3), (16, 128, 128, 1, 4, 3))
MANY_ROWS_SWEEP = ((64, 128, 64, 1, 4, 4), (128, 256, 64, 1, 8, 4), (128, 256, 64, 16, 8, 4))
MANY_FP8_ROWS_SWEEP = (
    (64, 128, 128, 1, 4, 3),
    (128, 128, 128, 16, 8, 3),
    (128, 256, 128, 16, 8, 3),
)
# The int4 kernel holds a float32 scale for each weight of its tile, so it wants smaller tiles.
FEW_INT4_ROWS_SWEEP = ((16, 32, 128, 1, 4, 3), (16, 64, 64, 1, 4, 4), (16, 64, 128, 1, 4, 3))
MANY_INT4_ROWS_SWEEP = ((64, 64, 64, 1, 4, 3), (64, 128, 64, 1, 8, 3), (128, 128, 64, 1, 8, 3))
CARDS = ("NVIDIA_H100_80GB_HBM3", "NVIDIA_H200")
UNQUANTISED = dict.fromkeys(
    ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"),
    False,
)


@functools.cache
def library() -> ModuleType:
    """The module with vLLM's kernel, from the pack or else an installed vLLM, with its CUDA ops."""
    if importlib.util.find_spec("vllm_moe"):
        pack = importlib.import_module("vllm_moe")
        torch.ops.load_library(str(Path(pack.__path__[0], "ops.so")))
        return pack
    importlib.import_module("vllm._custom_ops")
    return importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")


def scheme(model: Model) -> tuple[str | None, list[int] | None]:
    """vLLM's name for the format, and its `block_shape`."""
    if model.fp8:
        return "fp8_w8a8", [BLOCK, BLOCK] if model.group else None
    if model.group:
        return "int4_w4a16", [0, model.group]
    return "int8_w8a16" if model.format == "int8" else None, None


def configs(model: Model, tokens: int) -> dict[str, Config]:
    """vLLM's default, what it ships for either Hopper card, and three more, without repeats."""
    (_, experts, top_k, width, expert_width, format), (dtype, block) = model, scheme(model)
    found = [
        library().get_default_config(tokens, experts, expert_width, width, top_k, dtype, block)
    ]
    folder = Path(str(library().__file__)).parent / "configs"
    suffix = f",dtype={dtype}" if dtype else ""
    suffix += f",block_shape=[{BLOCK},{BLOCK}]" if format == "fp8_block" else ""
    for card in CARDS:
        path = folder / f"E={experts},N={expert_width},device_name={card}{suffix}.json"
        if path.exists():
            shipped = json.loads(path.read_bytes())
            nearest = min(filter(str.isdigit, shipped), key=lambda key: abs(int(key) - tokens))
            found.append(shipped[nearest])
    few, many = FEW_ROWS_SWEEP, MANY_FP8_ROWS_SWEEP if model.fp8 else MANY_ROWS_SWEEP
    if format == "int4":
        few, many = FEW_INT4_ROWS_SWEEP, MANY_INT4_ROWS_SWEEP
    sweep = few if tokens * top_k <= 16 * experts else many
    found += [dict(zip(FIELDS, values, strict=True)) for values in sweep]
    if format == "int4":
        found = [_for_int4(config, model) for config in found]
    return {"/".join(str(config.get(field, "-")) for field in FIELDS): config for config in found}


def _for_int4(config: Config, model: Model) -> Config:
    # An installed vLLM's default may be meant for its CUDA kernel, which takes fewer rows.
    config = config | {"BLOCK_SIZE_M": max(16, config["BLOCK_SIZE_M"]), "SPLIT_K": 1}
    if "BLOCK_SIZE_K" in config:  # The kernel reads past the weights if this leaves a remainder.
        config["BLOCK_SIZE_K"] = math.gcd(config["BLOCK_SIZE_K"], model.width, model.expert_width)
    return config


@triton.jit
def _swiglu(pre: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < width
    gate = tl.load(pre + 2 * row * width + columns, live).to(tl.float32)
    up = tl.load(pre + (2 * row + 1) * width + columns, live).to(tl.float32)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * up, live)


def swiglu(pre: Tensor) -> Tensor:
    """Stands in for vLLM's CUDA activation, whose library is too large for the pack."""
    rows, width = len(pre), pre.shape[1] // 2
    out, block = pre.new_empty(rows, width), min(1024, triton.next_power_of_2(width))
    grid = (rows, triton.cdiv(width, block))
    _swiglu[grid](pre, out, width, block, num_warps=max(1, block // 256))
    return out


@triton.jit
def _to_fp8(
    source: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    groups: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)[:, None]
    per_row = (WIDTH + GROUP - 1) // GROUP
    row, columns = group // per_row, group % per_row * GROUP + tl.arange(0, GROUP)[None, :]
    live = (group < groups) & (columns < WIDTH)
    if GATED:
        gate = tl.load(source + 2 * row * WIDTH + columns, live, 0.0).to(tl.float32)
        up = tl.load(source + (2 * row + 1) * WIDTH + columns, live, 0.0).to(tl.float32)
        x = gate * tl.sigmoid(gate) * up
    else:
        x = tl.load(source + row * WIDTH + columns, live, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-10) / 448
    tl.store(values + row * WIDTH + columns, x / scale, live)
    tl.store(scales + group, scale, group < groups)


def to_fp8(source: Tensor, group: int | None, *, gated: bool) -> tuple[Tensor, Tensor]:
    """Stands in for vLLM's CUDA quantisers, by token or by group. `gated` does SwiGLU first."""
    rows, width = len(source), source.shape[1] // (2 if gated else 1)
    group = group or triton.next_power_of_2(width)
    values, step = source.new_empty(rows, width, dtype=FP8), max(1, 1024 // group)
    scales = source.new_empty(rows, triton.cdiv(width, group), dtype=torch.float32)
    grid, warps = (triton.cdiv(scales.numel(), step),), min(16, step * group // 256)
    _to_fp8[grid](
        source, values, scales, scales.numel(), width, group, step, gated, num_warps=warps
    )
    return values, scales


def align(
    ids: Tensor, experts: int, block: int, *, may_skip: bool
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The pairs sorted into blocks, each block's expert, and the padded number of rows."""
    pairs = ids.numel()
    if may_skip and 4 * pairs <= experts:  # vLLM then gives every pair a block of its own.
        return None, ids.view(-1), ids.new_full((1,), pairs * block)
    rows = min(pairs * block, pairs + experts * (block - 1))
    plan = ids.new_empty(rows), ids.new_empty(triton.cdiv(rows, block)), ids.new_empty(1)
    torch.ops._moe_C.moe_align_block_size(ids, experts, block, *plan, None, None)
    return plan


def quantized_gemm(
    model: Model, rows: Tensor, w: Quantized, out: Tensor, common: tuple[Any, ...], *, gated: bool
) -> None:
    """Activations in fp8 get a scale for each token or group, as jmoe's do."""
    (dtype, block), row_scales = scheme(model), None
    if model.fp8:
        rows, row_scales = to_fp8(rows, model.group, gated=gated)
    elif gated:
        rows = swiglu(rows)
    if model.format == "int4":
        library().invoke_fused_moe_wna16_triton_kernel(
            rows, w.values, out, w.scales, None, *common, False, True, block
        )
        return
    flags = UNQUANTISED | {f"use_{dtype}": True, "per_channel_quant": model.fp8 and not block}
    library().invoke_fused_moe_triton_kernel(
        *(rows, w.values, out, row_scales, w.scales, *common),
        **flags,
        block_shape=block,
        per_out_ch_quant=model.format in ("fp8_channel", "int8"),
    )


def layer(model: Model, config: Config, case: Case) -> Tensor:
    x, pairs = case.x, (len(case.x), model.top_k)
    weights = case.logits.new_empty(pairs)
    ids, unused = (x.new_empty(pairs, dtype=torch.int32) for _ in range(2))
    torch.ops._moe_C.topk_softmax(weights, ids, unused, case.logits, True, None, None)
    plan = align(ids, model.experts, config["BLOCK_SIZE_M"], may_skip=model.format != "int4")

    def gemm(rows: Tensor, w: Tensor, *, down: bool) -> Tensor:
        out, uses_of_row = x.new_empty(*pairs, w.shape[1]), 1 if down else model.top_k
        common = (weights, *plan, down, uses_of_row, config, tl.bfloat16)
        if case.quantized:
            quantized_gemm(model, rows, case.quantized[down], out, common, gated=down)
        else:
            operands = (swiglu(rows) if down else rows, w, out, None, None)
            library().invoke_fused_moe_triton_kernel(*operands, *common, **UNQUANTISED)
        return out

    y = gemm(gemm(x, case.w1, down=False).flatten(0, 1), case.w2, down=True)
    out = torch.empty_like(x)
    torch.ops._moe_C.moe_sum(y, out, None, None)
    return out


def variants(model: Model, tokens: int) -> dict[str, Layer]:
    """Labelled by their FIELDS, with vLLM's default first."""
    return {
        label: functools.partial(layer, model, config)
        for label, config in configs(model, tokens).items()
    }
