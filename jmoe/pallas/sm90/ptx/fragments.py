"""What only Hopper does with the fragments of `mma.ptx`."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from jmoe.pallas.mma.ptx.fragments import fragment_origin
from jmoe.pallas.mma.ptx.products import permuted
from jmoe.pallas.simt.intrinsics.memory import registers
from jmoe.pallas.simt.intrinsics.primitive import (
    THREADS,
    WARPS,
    Ref,
    base_address,
    constant,
    elements,
    emit,
    int_type,
    ptx,
    unswizzled,
    value_type,
    vector_of,
    with_twin,
)
from jmoe.pallas.simt.intrinsics.threads import meet, thread_index


def _load_columns_twin(stages: Ref, slot: Array, width: int) -> list[Array]:
    pitch = math.prod(stages.shape[2:])
    pairs = stages[slot][:width].reshape(-1, 4, 1, 2, pitch).repeat(2, axis=2)
    by_place = pairs.transpose(4, 1, 0, 2, 3).reshape(pitch, 4, -1)
    return [jnp.tile(values, (THREADS // 4, 1)) for values in by_place]


@with_twin(_load_columns_twin)
def load_columns(stages: Ref, slot: Array, width: int) -> list[Array]:
    """For each i, a thread vector of the float32 `stages[slot, col, i]`, or `stages[slot, col]`.

    `col` is the column of each of the thread's elements, in the order of `fragment_offsets(width)`.
    """
    pitch = math.prod(stages.shape[2:])
    count = min(2 * pitch, 4)  # The floats in one load. A thread's two columns are adjacent.

    def build(shared: ir.Value, first: ir.Value) -> list[ir.Value]:
        address, types = arith.addi(base_address(shared), first), [ir.F32Type.get()] * count

        def pair(col: int) -> list[ir.Value]:
            text = f"ld.shared.v{count}.f32 {registers(0, count)}, [${count} + "
            starts = range(col * pitch, (col + 2) * pitch, count)
            return [x for s in starts for x in ptx(f"{text}{4 * s}];", address, results=types)]

        pairs = [*map(pair, range(0, width, 8))]
        return [vector_of([x for p in pairs for x in 2 * p[i::pitch]]) for i in range(pitch)]

    first = 4 * pitch * (slot * stages.shape[1] + fragment_origin()[1])
    return emit(build, stages, first, results=[value_type(jnp.float32, width // 2)] * pitch)


Terms = Callable[[Array, Array], Iterator[tuple[int, Array, Ref]]]


def _sum_products_twin(fold: Callable, terms: Terms, count: int, width: int) -> list[Array]:
    def step(k: Array, slot: Array, sums: list[Array]) -> list[Array]:
        for i, left, right in terms(k, slot):
            sums[i] += left.astype(jnp.float32) @ right[...].astype(jnp.float32).T
        return sums

    return fold(step, [jnp.zeros((64, width), jnp.float32)] * count)


@with_twin(_sum_products_twin)
def sum_products(fold: Callable, terms: Terms, count: int, width: int) -> list[Array]:
    """`count` float32 sums [64, width], over the steps of a `fold` such as `Steps.fold`.

    For each `i, left, right` in `terms(k, slot)`, sum i gains `left @ right.T`. `left` is a
    fragment, which the interpreter's own wgmma would refuse.
    """

    def run(*sums: Ref) -> list[Array]:
        def step(k: Array, slot: Array, _: None) -> None:
            for i, left, right in terms(k, slot):
                plgpu.wgmma(sums[i], left, right.T)
                plgpu.wgmma_wait(1)  # The next fragment is made while this one is multiplied.
            # If a wgmma stayed in flight between steps, ptxas would wait after every wgmma.
            plgpu.wgmma_wait(0)

        fold(step, None)
        return [total[...] for total in sums]

    return pl.run_scoped(run, *[plgpu.ACC((64, width), jnp.float32)] * count)


def _hand_over_twin(values: Array, gives: Array, stages: Ref, slot: Array, barrier: Ref) -> Array:
    meet(barrier, 2)

    @pl.when(gives)
    def _() -> None:
        stages[slot] = values.view(stages.dtype).reshape(stages.shape[1:])

    meet(barrier, 2)
    return stages[slot].reshape(THREADS, -1).view(values.dtype)


@with_twin(_hand_over_twin)
def hand_over(values: Array, gives: Array, stages: Ref, slot: Array, barrier: Ref) -> Array:
    """Gives both of two warpgroups the float32 thread vector of the one that `gives` it.

    It passes through a slot of `byte_stages`, which must be just as large. Both warpgroups must be
    done with what the slot held, and TMA may fill it again once they have released it.
    """
    offsets = range(0, 4 * values.size, 16 * THREADS)
    first = slot * (4 * values.size) + 16 * thread_index()

    def write(shared: ir.Value, first: ir.Value, values: ir.Value) -> None:
        address = arith.addi(base_address(shared), first)
        for offset, four in zip(offsets, itertools.batched(elements(values), 4), strict=True):
            ptx(f"st.shared.v4.f32 [$0 + {offset}], {registers(1, 4)};", address, *four)
        ptx("fence.proxy.async.shared::cta;")

    def read(shared: ir.Value, first: ir.Value) -> list[ir.Value]:
        address, types = arith.addi(base_address(shared), first), [ir.F32Type.get()] * 4
        loads = [f"ld.shared.v4.f32 {registers(0, 4)}, [$4 + {offset}];" for offset in offsets]
        return [vector_of([x for text in loads for x in ptx(text, address, results=types)])]

    meet(barrier, 2)

    @pl.when(gives)
    def _() -> None:
        emit(write, unswizzled(stages), first, values)

    meet(barrier, 2)
    result = value_type(jnp.float32, values.shape[1])
    return emit(read, unswizzled(stages), first, results=[result])[0]


def _store_halves_twin(staging: Ref, owner: Array, half: int, block: Array) -> None:
    rows = block.reshape(WARPS, 2, 8, -1)[:, half]
    staging[owner, :, : block.shape[1]] = rows.reshape(8 * WARPS, -1)


@with_twin(_store_halves_twin)
def store_halves(staging: Ref, owner: Array, half: int, block: Array) -> None:
    """Stores the upper or lower 8 rows that warp w has of a 16-bit fragment, from row 8 * w on.

    Only `load_staged` can read them back.
    """
    (_, height, pitch), thread = staging.shape, thread_index()
    row = (thread >> 5) * 8 + (thread & 7)  # Lane l addresses row l % 8 of matrix l // 8.
    first = (owner * height + row) * pitch + permuted(row, thread & 24)

    def build(shared: ir.Value, offset: ir.Value, registers: Any) -> None:
        start = arith.addi(base_address(shared), offset)
        words = map(functools.partial(llvm.bitcast, int_type()), registers.flat[half::2])
        for i, four in enumerate(itertools.batched(words, 4)):
            text = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};"
            ptx(text, arith.xori(start, constant(64 * i)), *four)

    emit(build, staging, 2 * first, block)
