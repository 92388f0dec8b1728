"""Swizzled stages, and reading the codes of quantised weights from them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from jmoe.pallas.simt.intrinsics.memory import registers
from jmoe.pallas.simt.intrinsics.primitive import (
    Ref,
    base_address,
    constant,
    emit,
    int_type,
    ptx,
    unswizzled,
    value_type,
    vector_of,
    with_twin,
)
from jmoe.pallas.simt.intrinsics.threads import column, thread_index

_PIECE_BITS = 0x70  # The bits of an address that a swizzle changes.


def byte_stages(stages: int, rows: int, pitch: int, dtype: Any) -> Ref:
    """The type of swizzled stages whose rows have 32 or 64 bytes, or a multiple of 128.

    Stages with rows of up to 128 bytes are not tiled, so TMA can fill them from rows of any length,
    with zeros past the end.
    """
    transforms = [plgpu.TilingTransform((8, 128))] * (pitch > 128)  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(min(pitch, 128))  # type: ignore[abstract]
    return plgpu.SMEM((stages, rows, pitch), dtype, transforms=(*transforms, swizzle))


def swizzled(row: Any, col: Any, pitch: int) -> Any:
    """The offset of byte `col` of a row, in an untiled stage whose rows have `pitch` bytes.

    The 16-byte pieces of a row are permuted, so that the same piece of eight consecutive rows lies
    in eight different banks. Up to a pitch of 128, that is the order in which TMA writes.
    """
    line, address = min(pitch, 128), row * pitch + col
    return address ^ ((address >> (2 + (pitch // line).bit_length())) & (line - 16))


def displaced(origin: ir.Value, offset: int) -> tuple[ir.Value, int]:
    """The address and the immediate that add a `swizzled` offset to a `swizzled` origin.

    The two must have no bit in common before the swizzle.
    """
    return arith.xori(origin, constant(offset & _PIECE_BITS)), offset & ~_PIECE_BITS


def _load_codes_twin(
    stages: Ref, slot: Array, row: Array, col: Array, offsets: Sequence[tuple[int, int]], size: int
) -> Array:
    stage = lax.bitcast_convert_type(stages[slot], jnp.uint8).astype(jnp.int32)
    # The offsets are stacked from scalars, because a kernel cannot close over an array.
    down, across = (jnp.stack([*map(jnp.int32, axis)]) for axis in zip(*offsets, strict=True))
    rows, cols = column(row) ^ down, column(col) ^ across
    words = functools.reduce(
        jnp.add, [stage[rows, cols + i] << 8 * (4 - size + i) for i in range(size)]
    )
    return words >> 8 * (4 - size)


@with_twin(_load_codes_twin)
def load_codes(
    stages: Ref, slot: Array, row: Array, col: Array, offsets: Sequence[tuple[int, int]], size: int
) -> Array:
    """A thread vector with the int8 or int16 at each offset from `stages[slot, row, col]`.

    No offset may have a bit in common with `row` or `col`. The swizzle then splits into the
    thread's part and the offset's, and most addresses cost no instruction.
    """
    _, height, pitch = stages.shape

    def build(shared: ir.Value, origin: ir.Value) -> list[ir.Value]:
        origin = arith.addi(base_address(shared), origin)
        codes: list[ir.Value] = []
        for offset in offsets:
            address, immediate = displaced(origin, swizzled(*offset, pitch))
            text = f"ld.shared.s{8 * size} $0, [$1 + {immediate}];"
            codes += ptx(text, address, results=[int_type()])
        return [vector_of(codes)]

    origin = slot * (height * pitch) + swizzled(row, col, pitch)
    return emit(build, unswizzled(stages), origin, results=[value_type(jnp.int32, len(offsets))])[0]


def _load_words_twin(stages: Ref, slot: Array, row: Array, col: int) -> Array:
    own = 4 * (thread_index() & 3)
    words = [
        _load_codes_twin(stages, slot, row + down, col + piece + own, [(0, 0)], 4)
        for piece, down in itertools.product((0, 16), (0, 8))
    ]
    return jnp.concatenate(words, axis=1)


@with_twin(_load_words_twin)
def load_words(stages: Ref, slot: Array, row: Array, col: int) -> Array:
    """Four int32s for thread t of a quad: word t of the pieces at bytes `col` and `col + 16`.

    Each piece gives a word from `row`, which is the thread's own row of a fragment, and then one
    from eight rows below.
    """
    (_, height, pitch), lane = stages.shape, thread_index()

    def build(shared: ir.Value, origin: ir.Value) -> list[ir.Value]:
        address, immediate = displaced(arith.addi(base_address(shared), origin), col)
        text = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {registers(0, 4)}, [$4 + {immediate}];"
        return [vector_of(ptx(text, address, results=[int_type()] * 4))]

    origin = slot * (height * pitch) + swizzled((row & -16) + (lane & 15), lane & 16, pitch)
    return emit(build, unswizzled(stages), origin, results=[value_type(jnp.int32, 4)])[0]
