"""Triton kernels in place of those of vLLM's CUDA library that is too large for the pack."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bench.formats import FP8


@triton.jit
def _swiglu(pre: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < width
    gate = tl.load(pre + 2 * row * width + columns, live).to(tl.float32)
    up = tl.load(pre + (2 * row + 1) * width + columns, live).to(tl.float32)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * up, live)


def swiglu(pre: Tensor) -> Tensor:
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
    """Quantises by token or by group. `gated` does SwiGLU first."""
    rows, width = len(source), source.shape[1] // (2 if gated else 1)
    group = group or triton.next_power_of_2(width)
    values, step = source.new_empty(rows, width, dtype=FP8), max(1, 1024 // group)
    scales = source.new_empty(rows, triton.cdiv(width, group), dtype=torch.float32)
    grid, warps = (triton.cdiv(scales.numel(), step),), min(16, step * group // 256)
    _to_fp8[grid](
        source, values, scales, scales.numel(), width, group, step, gated, num_warps=warps
    )
    return values, scales
