"""The three kernels. A pair is a token's choice of one expert, numbered token * K + slot.

They keep to Triton's built-in operations and to constant loop bounds, which is all that its
interpreter can run in a process that also compiles.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction


def is_interpreted(tensor: torch.Tensor) -> bool:
    return not tensor.is_cuda


class Kernel:
    """Compiled for a GPU, and interpreted for the CPU."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.compiled, self.interpreted = triton.jit(function), InterpretedFunction(function)

    def __call__(
        self, grid: tuple[int, ...], out: torch.Tensor, *args: Any, **options: Any
    ) -> None:
        with torch.cuda.device_of(out):
            function = self.interpreted if is_interpreted(out) else self.compiled
            function[grid](out, *args, **options)


@Kernel
def align(
    block_pairs: tl.tensor,
    block_experts: tl.tensor,
    sorted_pairs: tl.tensor,
    first_pairs: tl.tensor,
    first_blocks: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Deals each expert's run of `sorted_pairs` into its blocks, and pads the last with -1."""
    block = tl.program_id(0).to(tl.int64)
    expert = tl.load(block_experts + block)
    if expert < EXPERTS:
        start = tl.load(first_pairs + expert) + (block - tl.load(first_blocks + expert)) * BLOCK
        places = start + tl.arange(0, BLOCK)
        pairs = tl.load(sorted_pairs + places, places < tl.load(first_pairs + expert + 1), -1)
        tl.store(block_pairs + block * BLOCK + tl.arange(0, BLOCK), pairs)


@Kernel
def grouped_gemm(
    out: tl.tensor,
    lhs: tl.tensor,
    lhs_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    w_zeros: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    block_pairs: tl.tensor,
    block_experts: tl.tensor,
    blocks: tl.tensor,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    GROUP_SIZE_M: tl.constexpr,
) -> None:
    """out[pair] = weights[pair] * lhs[pair // PAIRS_PER_ROW] @ w[expert].T + bias[expert]"""
    # GROUP_SIZE_M blocks go through the columns together, to share the weights in L2.
    group_tiles = GROUP_SIZE_M * ((OUTPUTS + BLOCK_SIZE_N - 1) // BLOCK_SIZE_N)
    first = tl.program_id(0) // group_tiles * GROUP_SIZE_M
    tile, height = tl.program_id(0) % group_tiles, tl.minimum(blocks - first, GROUP_SIZE_M)
    block = (first + tile % height).to(tl.int64)
    columns = tile // height * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)[None, :]

    expert = tl.load(block_experts + block)
    if expert < EXPERTS:
        pairs = tl.load(block_pairs + block * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M))[:, None]
        live_pairs, live_columns = pairs >= 0, columns < OUTPUTS
        lhs_rows, w_rows = pairs // PAIRS_PER_ROW, expert * OUTPUTS + columns
        groups = (INPUTS + GROUP - 1) // GROUP  # The scales of one row.
        total = tl.full((BLOCK_SIZE_M, BLOCK_SIZE_N), 0, tl.float32)
        for start in range(0, INPUTS, BLOCK_SIZE_K):
            ks = start + tl.arange(0, BLOCK_SIZE_K)
            a = tl.load(lhs + lhs_rows * INPUTS + ks[None, :], live_pairs & (ks < INPUTS), 0.0)
            k = ks[:, None]
            live = live_columns & (k < INPUTS)
            if FORMAT == "int4_w4a16":
                codes = tl.load(w + (w_rows * INPUTS + k) // 2, live, 0) >> k % 2 * 4 & 15
                zeros = 8
                if w_zeros is not None:
                    zeros = tl.load(w_zeros + w_rows // 2 * groups + k // GROUP, live, 0)
                    zeros = (zeros >> columns % 2 * 4 & 15).to(tl.float32)
                scales = tl.load(w_scales + w_rows * groups + k // GROUP, live, 0)
                b = ((codes.to(tl.float32) - zeros) * scales).to(a.dtype)
            else:
                b = tl.load(w + w_rows * INPUTS + k, live, 0.0)
            if FORMAT == "fp8_w8a8":  # A step stays within one group.
                a_scales = tl.load(lhs_scales + lhs_rows * groups + start // GROUP, live_pairs)
                b_scales = tl.load(w_scales + w_rows * groups + start // GROUP, live_columns)
                total += tl.dot(a, b, input_precision="ieee") * a_scales * b_scales
            else:
                total = tl.dot(a, b, total, input_precision="ieee")
        if weights is not None:
            total *= tl.load(weights + pairs, live_pairs)
        if bias is not None:
            total += tl.load(bias + expert * OUTPUTS + columns, live_columns).to(tl.float32)
        tl.store(out + pairs * OUTPUTS + columns, total, live_pairs & live_columns)


@Kernel
def combine(
    out: tl.tensor,
    y: tl.tensor,
    weights: tl.tensor,
    pair_experts: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[token] = the sum of weights[pair] * y[pair] over its pairs that have an expert here."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for slot in range(TOP_K):
        pairs = rows * TOP_K + slot
        live = tl.load(pair_experts + pairs, rows < tokens, EXPERTS) < EXPERTS
        term = tl.load(y + pairs * WIDTH + columns, live & (columns < WIDTH), 0)
        if weights is not None:
            term *= tl.load(weights + pairs, live, 0)
        total += term
    tl.store(out + rows * WIDTH + columns, total, (rows < tokens) & (columns < WIDTH))
