"""Matrices of 64 rows in registers, as wgmma takes its left operand and leaves its result.

Each thread holds two rows, eight apart, and of every eight columns two neighbours.
"""

import itertools
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir

from jmoe.pallas.intrinsics.primitive import WARPS, elements, emit, vector_of, with_twin
from jmoe.pallas.intrinsics.threads import thread_index


def fragment_origin() -> tuple[Array, Array]:
    """The row and column of the thread's first element."""
    thread = thread_index()
    return (thread >> 5) * 16 + ((thread >> 2) & 7), (thread & 3) * 2


def fragment_offsets(width: int) -> list[tuple[int, int]]:
    """The row and column of each of a thread's elements, from its origin."""
    places = itertools.product(range(0, width, 8), (0, 8), (0, 1))
    return [(row, col + neighbour) for col, row, neighbour in places]


def _fragment_twin(values: Array) -> Array:
    by_place = values.reshape(WARPS, 8, 4, -1, 2, 2)
    return by_place.transpose(0, 4, 1, 3, 2, 5).reshape(64, -1)


@with_twin(_fragment_twin)
def fragment(values: Array) -> Array:
    """The [64, n] matrix of a thread vector that is in the order of `fragment_offsets(n)`."""
    shape = 64, 2 * values.shape[1]

    def build(values: ir.Value) -> list[Any]:
        pairs = [vector_of(pair) for pair in itertools.batched(elements(values), 2)]
        registers = np.array(pairs, object).reshape(mgpu.WGMMA_LAYOUT.registers_shape(shape))
        return [
            mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)
        ]

    return emit(build, values, results=[jax.core.ShapedArray(shape, values.dtype)], pure=True)[0]
