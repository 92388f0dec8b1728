"""The GEMV's intrinsics. They are built as those of `simt.intrinsics` are, each with a twin."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jmoe.pallas.simt.intrinsics import QUAD, QUADS, THREADS, WARPS
from jmoe.pallas.simt.intrinsics.memory import locate, positions, registers
from jmoe.pallas.simt.intrinsics.primitive import (
    Ref,
    elements,
    emit,
    int_type,
    ptx,
    value_type,
    vector_of,
    with_twin,
)
from jmoe.pallas.simt.intrinsics.warp_mma import mma_16

PIECE_BYTES = 16
_WORDS = PIECE_BYTES // 4


def _load_piece_twin(ref: Ref, *index: Any, where: Any, streamed: bool = False) -> Array:
    size = jnp.dtype(ref.dtype).itemsize
    bits = lax.bitcast_convert_type(ref[...], f"uint{8 * size}")
    found = bits.at[positions(ref, index, PIECE_BYTES // size, where)].get(
        mode="fill", fill_value=0
    )
    return lax.bitcast_convert_type(found.reshape(THREADS, _WORDS, -1), jnp.int32)


@with_twin(_load_piece_twin)
def load_piece(ref: Ref, *index: Any, where: Any, streamed: bool = False) -> Array:
    """The 16 bytes at `ref[index]` in global memory as four int32s, or zeros if not `where`.

    A `streamed` piece is read only once, and so is kept out of L1.
    """
    dtype, hints = jnp.dtype(ref.dtype), ".L1::no_allocate.L2::128B" * streamed

    def build(memory: ir.Value, where: ir.Value, *index: ir.Value) -> list[ir.Value]:
        text = "".join(f"mov.b32 ${i}, 0; " for i in range(_WORDS))
        text += f"@$4 ld.global{hints}.v4.b32 {registers(0, _WORDS)}, [$5];"
        address = locate(memory, dtype, index)[1]
        return [vector_of(ptx(text, where, address, results=[int_type()] * _WORDS))]

    return emit(build, ref, where, *index, results=[value_type(jnp.int32, _WORDS)])[0]


def _dot_twin(lines: Sequence[Array], vectors: Array) -> Array:
    def by_quad(values: Array) -> Array:
        return values.astype(jnp.float32).reshape(WARPS, QUADS, -1)

    right = by_quad(vectors)
    products = [jnp.matmul(by_quad(line), right.mT, precision="highest") for line in lines]
    return jnp.concatenate([p.reshape(THREADS, QUADS // QUAD) for p in products], axis=1)


@with_twin(_dot_twin)
def dot(lines: Sequence[Array], vectors: Array) -> Array:
    """The float32 products of two lines of 16-bit weights with the vectors of a warp's quads.

    A quad holds one row of each line, and in `vectors` one vector of the same length.
    Its thread t gets the products of the first row with vectors 2t and 2t + 1, and then those of
    the second row.
    """
    words, dtype = vectors.shape[1] // 2, vectors.dtype

    def build(*operands: ir.Value) -> list[ir.Value]:
        packed = (llvm.bitcast(ir.VectorType.get((words,), int_type()), x) for x in operands)
        (top, bottom, right), sums = map(elements, packed), [mgpu_utils.c(0, ir.F32Type.get())] * 4
        for i in range(0, words, 2):
            left = top[i], bottom[i], top[i + 1], bottom[i + 1]
            sums = [*mma_16(left, right[i : i + 2], sums, dtype)]
        return [vector_of(sums)]

    return emit(build, *lines, vectors, results=[value_type(jnp.float32, 4)])[0]
