"""Multiplying by mma.sync, on 16-bit operands that ldmatrix takes from the stages.

Each warp has 16 of a block's 64 rows, so the four warps' registers together form a fragment.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from jmoe.pallas.mma.ptx.codes import displaced, swizzled
from jmoe.pallas.mma.ptx.fragments import by_thread, fragment, fragment_offsets, fragment_origin
from jmoe.pallas.simt.intrinsics.memory import registers
from jmoe.pallas.simt.intrinsics.primitive import (
    Ref,
    base_address,
    elements,
    emit,
    int_type,
    ptx,
    value_type,
    vector_of,
    with_twin,
)
from jmoe.pallas.simt.intrinsics.threads import column, pack, thread_index, zeros
from jmoe.pallas.simt.intrinsics.warp_mma import mma_16

SIDE = 16  # ldmatrix loads a square of this many rows and columns, as four 8 x 8 matrices.


def _load_left_twin(
    stages: Ref, slot: Array, output: Any, input_: Any, width: int, transposed: bool
) -> Array:
    # The offsets are stacked from scalars, because a kernel cannot close over an array.
    axes = zip(*fragment_offsets(width), strict=True)
    (down, across), (row, col) = (jnp.stack([*map(jnp.int32, a)]) for a in axes), fragment_origin()
    index = column(output) + (row & 7) + down, input_ + col + across
    return stages[slot][index[::-1] if transposed else index]


@with_twin(_load_left_twin)
def load_left(
    stages: Ref, slot: Array, output: Any, input_: Any, width: int, transposed: bool
) -> Array:
    """A left operand of `width` inputs, as a thread vector in the order of `fragment_offsets`.

    Each warp loads the 16 rows of the slot from its own `output` on, and the columns from `input_`,
    which is a multiple of `width`. With `transposed`, outputs are the slot's columns instead.
    """
    corner = (input_, output) if transposed else (output, input_)
    squares = _Squares(stages, transposed)

    def build(shared: ir.Value, origin: ir.Value) -> list[ir.Value]:
        origin = arith.addi(base_address(shared), origin)
        words = [w for first in range(0, width, SIDE) for w in squares.load(origin, 0, first)]
        element = shared.type.element_type
        return [llvm.bitcast(ir.VectorType.get((width // 2,), element), vector_of(words))]

    origin = squares.origin(slot, corner, down_first=not transposed)
    return emit(build, stages, origin, results=[value_type(stages.dtype, width // 2)])[0]


class Sums(NamedTuple):
    """Float32 sums, and the operands of a product that is still to be added to their last columns.

    That product keeps the tensor cores busy after a barrier, until the next operands have arrived.
    """

    totals: list[Array]  # A thread vector for each block, in the order of `fragment_offsets`.
    lefts: list[Array]  # The words of 16 inputs, for each block.
    right: Array

    @classmethod
    def zeros(cls, blocks: int, height: int, held: int) -> "Sums":
        """Sums of `height` columns, which are multiplied in runs of `held`."""
        left, right = (pack([jnp.int32(0)] * words) for words in (4, held // 4))
        return cls([zeros(height // 2)] * blocks, [left] * blocks, right)


def _add_products_twin(
    sums: Sums,
    lefts: Sequence[Array],
    inputs: range,
    stages: Ref,
    slot: Array,
    transposed: bool = False,
) -> Sums:
    stage = stages[slot] if transposed else stages[slot].T
    right = stage[inputs.start : inputs.stop, : 2 * sums.totals[0].shape[1]].astype(jnp.float32)
    first = inputs.start % (2 * lefts[0].shape[1])
    factors = [fragment(left)[:, first : first + len(inputs)].astype(jnp.float32) for left in lefts]
    totals = [t + by_thread(left @ right) for t, left in zip(sums.totals, factors, strict=True)]
    return sums._replace(totals=totals)


@with_twin(_add_products_twin)
def add_products(
    sums: Sums,
    lefts: Sequence[Array],
    inputs: range,
    stages: Ref,
    slot: Array,
    transposed: bool = False,
) -> Sums:
    """Adds `left @ right.T` over some of a slot's `inputs`, for each block and its left operand.

    A left operand is a thread vector in the order of `fragment_offsets`. It covers an aligned run
    of inputs that includes these. `right` is the slot's first rows, or if it is `transposed` its
    first columns.
    """
    words, height = lefts[0].shape[1] // 2, 2 * sums.totals[0].shape[1]
    squares, share = _Squares(stages, transposed), 4 * sums.right.shape[1]

    def build(shared: ir.Value, origin: ir.Value, *operands: ir.Value) -> list[ir.Value]:
        origin, (totals, held) = arith.addi(base_address(shared), origin), _split(operands[count:])
        packed = [
            llvm.bitcast(ir.VectorType.get((words,), int_type()), x) for x in operands[:count]
        ]
        for first, top in itertools.product(inputs[::SIDE], range(0, height, share)):
            rows = range(top, top + share, SIDE)
            right = [w for row in rows for w in squares.load(origin, row, first, share < SIDE)]
            _multiply(totals, held, (top - share) % height, stages.dtype)
            word = first // 4 % words
            held = [*(elements(left)[word : word + 4] for left in packed), right]
        return [*map(vector_of, (*totals, *held))]

    (leaves, tree), count = jax.tree.flatten(sums), len(lefts)
    origin = squares.origin(slot, (0, 0), down_first=transposed)
    results = [value_type(leaf.dtype, leaf.shape[1]) for leaf in leaves]
    return jax.tree.unflatten(tree, emit(build, stages, origin, *lefts, *leaves, results=results))


@with_twin(lambda sums, dtype: sums.totals)
def settled(sums: Sums, dtype: Any) -> list[Array]:
    """The totals with their last product, whose operands are in `dtype`."""

    def build(*operands: ir.Value) -> list[ir.Value]:
        totals, held = _split(operands)
        _multiply(totals, held, 2 * len(totals[0]) - 4 * len(held[-1]), dtype)
        return [*map(vector_of, totals)]

    results = [value_type(jnp.float32, total.shape[1]) for total in sums.totals]
    return emit(build, *jax.tree.leaves(sums), results=results)


def _split(leaves: Sequence[ir.Value]) -> tuple[list[list[ir.Value]], list[list[ir.Value]]]:
    """The registers of the totals in a `Sums`, and those of the operands that it holds."""
    values, blocks = [*map(elements, leaves)], len(leaves) // 2
    return values[:blocks], values[blocks:]


def _multiply(
    totals: list[list[ir.Value]], operands: list[list[ir.Value]], top: int, dtype: Any
) -> None:
    """Adds a product over 16 inputs to `totals`, from column `top` on. `right` comes last."""
    *lefts, right = operands
    for n, pair in enumerate(itertools.batched(right, 2), top // 8):
        for total, left in zip(totals, lefts, strict=True):
            own = slice(4 * n, 4 * n + 4)
            total[own] = mma_16(left, pair, total[own], dtype)


class _Squares:
    """Loads of 16 x 16 squares from a slot, whose rows are inputs if it is `transposed`."""

    def __init__(self, stages: Ref, transposed: bool) -> None:
        _, self._height, width = stages.shape
        self._pitch, self._transposed = 2 * width, transposed

    def origin(self, slot: Array, corner: tuple[Any, Any], down_first: bool) -> Array:
        """The offset that this thread gives ldmatrix for the square at a row and column.

        Lane l addresses row l % 8 of matrix l // 8. The second matrix lies below the first with
        `down_first`, and otherwise beside it.
        """
        lane = thread_index()
        second, third = lane & 8, (lane & 16) >> 1
        down, across = (second, third) if down_first else (third, second)
        row = slot * self._height + corner[0] + (lane & 7) + down
        return swizzled(row, 2 * (corner[1] + across), self._pitch)

    def load(
        self, origin: ir.Value, outer: int, input_: int, half: bool = False
    ) -> Sequence[ir.Value]:
        """The thread's registers of the square at those offsets from `origin`, or of its half."""
        (row, col), count = (input_, outer) if self._transposed else (outer, input_), 4 >> half
        address, immediate = displaced(origin, swizzled(row, 2 * col, self._pitch))
        name = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * self._transposed}.shared.b16"
        text = f"{name} {registers(0, count)}, [${count} + {immediate}];"
        return ptx(text, address, results=[int_type()] * count)
