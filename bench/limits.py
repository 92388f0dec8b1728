"""Measures the card's read bandwidth and dense matmul rate."""

import torch
import triton
import triton.language as tl

from bench.floor import Limits
from bench.timing import Graph, race

FLOATS, BLOCK = 2**30, 2**13
SQUARE = 8192


@triton.jit
def _sum_blocks(values: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    block = tl.program_id(0).to(tl.int64)
    tl.store(sums + block, tl.sum(tl.load(values + block * BLOCK + tl.arange(0, BLOCK))))


def measure_limits() -> Limits:
    """Both on random data, since zeros draw less power and so run at a higher clock."""
    values, sums = torch.randn(FLOATS, device="cuda"), torch.empty(FLOATS // BLOCK, device="cuda")
    a, b = torch.randn(2, SQUARE, SQUARE, device="cuda", dtype=torch.bfloat16)
    read_us, matmul_us = (
        race({"card": {"alone": Graph([call] * 4)}})["card"]["alone"]
        for call in (lambda: _sum_blocks[(len(sums),)](values, sums, BLOCK), lambda: a @ b.T)
    )
    return Limits(values.nbytes / read_us, 2 * SQUARE**3 / matmul_us)
