"""Small matrix products within each warp, on operands that its threads loaded themselves.

A warp is eight *quads* of four threads. A *line* of an operand is eight of its rows, one for each
quad, and each thread of the quad holds a quarter of the row. Which quarter does not matter if both
operands agree, so a thread can load whatever is contiguous in memory.

The tensor cores multiply in tf32, which holds every bfloat16 and float16 exactly.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jmoe.pallas.simt.intrinsics.conversions import round_to_tf32
from jmoe.pallas.simt.intrinsics.memory import registers
from jmoe.pallas.simt.intrinsics.primitive import (
    THREADS,
    WARP,
    WARPS,
    constant,
    elements,
    emit,
    int_type,
    ptx,
    targets_sm,
    value_type,
    vector_of,
    with_twin,
)
from jmoe.pallas.simt.intrinsics.threads import pack, unpack

QUAD = 4
QUADS = WARP // QUAD

_OPERANDS = f"{registers(0, 4)}, {registers(4, 4)}, {registers(8, 2)}, {registers(10, 4)}"
_MMA = f"mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {_OPERANDS};"


class Lines(NamedTuple):
    """An operand of `add_products`, as float32 thread scalars that were widened from `dtype`.

    `values` has an even number of them for each line. A `dtype` of None means tf32.
    """

    values: Sequence[Sequence[Array]]
    dtype: Any


def _add_products_twin(sums: Sequence[Array], left: Lines, right: Lines) -> list[Array]:
    def rounded(lines: Lines) -> Array:
        values = pack([value for line in lines.values for value in line])
        values = values.reshape(WARPS, QUADS, QUAD, len(lines.values), -1)
        return lax.reduce_precision(values, exponent_bits=8, mantissa_bits=10)

    product = jnp.einsum("wmtik,wntjk->iwmnj", rounded(left), rounded(right), precision="highest")
    return list(jnp.stack(sums) + jnp.reshape(product, (len(sums), THREADS, -1)))


@with_twin(_add_products_twin)
def add_products(sums: Sequence[Array], left: Lines, right: Lines) -> list[Array]:
    """`sums + left @ right.T` in each warp. `sums` has a thread vector for each left line.

    With n right lines, line j in quad q gives the product's column `n * q + j`. Thread t of a quad
    holds 2 n columns of the quad's row, from column `2 * n * t` on. No row or column affects
    another's bits. float32 operands are rounded to tf32.
    """
    if not targets_sm(90):
        left, right = _rounded(left), _rounded(right)
    height, count, depth = len(left.values), len(right.values), len(left.values[0])

    def build(*operands: ir.Value) -> list[ir.Value]:
        totals = [elements(total) for total in operands[:height]]
        lines = list(itertools.batched(operands[height:], depth))
        lefts = [_tf32(line, left.dtype) for line in lines[:height]]
        rights = [_tf32(line, right.dtype) for line in lines[height:]]
        if height % 2:  # The instruction takes two left lines.
            lefts.append([constant(0)] * depth)
            totals.append([mgpu_utils.c(0, ir.F32Type.get())] * 2 * count)
        steps = itertools.product(range(0, depth, 2), range(0, height, 2), range(count))
        for k, i, j in steps:
            top, bottom = lefts[i : i + 2]
            factors = top[k], bottom[k], top[k + 1], bottom[k + 1], *rights[j][k : k + 2]
            before = *totals[i][j::count], *totals[i + 1][j::count]
            after = ptx(_MMA, *factors, *before, results=[ir.F32Type.get()] * 4)
            totals[i][j::count], totals[i + 1][j::count] = after[:2], after[2:]
        return [vector_of(total) for total in totals[:height]]

    values = itertools.chain(*left.values, *right.values)
    return emit(build, *sums, *values, results=[value_type(jnp.float32, 2 * count)] * height)


def _rounded(lines: Lines) -> Lines:
    """The operand in tf32 already, for a card that cannot round to nearest even itself."""
    if jnp.dtype(lines.dtype).itemsize == 2:
        return lines
    return Lines([unpack(round_to_tf32(pack(line))) for line in lines.values], None)


def _tf32(line: Sequence[ir.Value], dtype: Any) -> list[ir.Value]:
    """The tf32 bits of a line. Values that came from 16 bits need no rounding."""
    if dtype is None or jnp.dtype(dtype).itemsize == 2:
        return [llvm.bitcast(int_type(), x) for x in line]
    text = "cvt.rn.tf32.f32 $0, $1;"
    return [mgpu_utils.inline_ptx(text, x, result_types=int_type()) for x in line]


def mma_16(
    left: Sequence[ir.Value], right: Sequence[ir.Value], sums: Sequence[ir.Value], dtype: Any
) -> Sequence[ir.Value]:
    """Emits one m16n8k16 product of words that hold `dtype`, and returns the four new sums."""
    kind = "bf16" if dtype == jnp.bfloat16 else "f16"
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {_OPERANDS};"
    return ptx(text, *left, *right, *sums, results=[ir.F32Type.get()] * 4)
