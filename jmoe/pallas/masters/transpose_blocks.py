"""The kernel that transposes block fp8 weights, for a backward pass that multiplies in fp8.

wgmma cannot transpose 8-bit operands. A square block keeps its scale, so no value changes.
"""

import functools
from collections.abc import Sequence

import jax
from jax import Array

from jmoe.pallas.masters.patches import PATCH_COLS, PATCH_ROWS, patch_corner, transposed
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.simt.launch import Target, block_index, launch
from jmoe.pallas.simt.slab import ROW_THREADS
from jmoe.pallas.simt.warp import divide
from jmoe.quant.fp8 import BLOCK, E4M3
from jmoe.quant.weight import QuantizedWeight


def transpose_blocks(weights: Sequence[QuantizedWeight], target: Target) -> QuantizedWeight:
    """One weight [E, in, out] for the outputs of all the `weights`, which are in whole blocks."""
    count, down, across = weights[0].scales.shape

    def body(sources: list[tuple[Ref, Ref]], outputs: tuple[Ref, Ref], _: tuple) -> None:
        intrinsics.follow_previous_kernel()
        band, col_block = divide(block_index(), across)
        (expert, row_block), (col, row) = divide(band, down), patch_corner()
        row, col = row + row_block * BLOCK, col + col_block * BLOCK

        def copy(values_gmem: Ref, scales_gmem: Ref, before: int) -> None:
            load = functools.partial(intrinsics.load, values_gmem, expert, width=PATCH_ROWS)
            patch = [load(row + i, col) for i in range(PATCH_COLS)]
            scale = intrinsics.load(scales_gmem, expert, row_block, col_block)
            for i, values in enumerate(transposed(patch)):
                place = expert, col + i, before * BLOCK + row
                intrinsics.store(outputs[0], *place, value=values, run=ROW_THREADS)
            place, first = (expert, col_block, before + row_block), intrinsics.thread_index() == 0
            intrinsics.store(outputs[1], *place, value=scale, where=first)

        for number, source in enumerate(sources):
            copy(*source, number * down)

    joined = len(weights) * down
    types = (
        jax.ShapeDtypeStruct((count, across * BLOCK, joined * BLOCK), E4M3),
        jax.ShapeDtypeStruct((count, across, joined), "float32"),
    )
    sources: list[tuple[Array, Array]] = [(weight.values, weight.scales) for weight in weights]
    arrays = launch(
        body, sources, types, name="transpose_blocks", target=target, blocks=count * down * across
    )
    return QuantizedWeight("fp8_block", *arrays, halves=False)
