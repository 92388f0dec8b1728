"""Storing a tile of a weight gradient while the tensor cores sum the next one.

Such a tile sums over one group's rows only, so its stores would take up to a quarter of its time.
A consumer instead rounds it to 16 bits and keeps it in registers. Between the next tile's steps it
writes one portion at a time to shared memory, and TMA takes that on to the result.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas.gemm.tile import MMA_M, Tile
from jmoe.pallas.mma.ptx import store_transposed
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.simt.launch import warpgroup_index
from jmoe.pallas.simt.warp import divide_up
from jmoe.pallas.sm90 import ptx

PORTION = 4096  # The elements that a consumer stores at a time.


def defers(tile: Tile, in_fp8: bool, dtype: str) -> bool:
    """Whether a weight gradient of this `dtype` defers its stores.

    Consumers that take turns hide each other's stores anyway. The registers hold a second tile only
    in 16 bits, and not beside the partial sums of fp8.
    """
    return not (tile.turns or in_fp8 or dtype == "float32")


class Finished(NamedTuple):
    """A consumer's share of a tile whose sums are complete."""

    blocks: list[Array]  # [64 columns, rows] each.
    corner: tuple[Array, Array, Array]  # The tile's group, first row and first column.
    portions: Array  # The number of portions that start inside the group's matrix.


@dataclasses.dataclass(frozen=True)
class DeferredStores:
    """One consumer's stores to `out_gmem`, which has a matrix for each group."""

    tile: Tile
    smem: Ref
    out_gmem: Ref

    @staticmethod
    def smem_type(tile: Tile, dtype: str) -> Ref:
        """A portion for each consumer, as a TMA box for each of its blocks."""
        boxes = tile.consumers * tile.cols // MMA_M
        return plgpu.SMEM((boxes, PORTION // tile.cols, MMA_M), dtype)

    def nothing(self) -> Finished:
        """What a consumer holds before its first tile."""
        zeros, zero = jnp.zeros((MMA_M, self.tile.rows), self.smem.dtype), jnp.int32(0)
        blocks = [plgpu.layout_cast(zeros, plgpu.Layout.WGMMA)] * (self.tile.cols // MMA_M)
        return Finished(blocks, (zero, zero, zero), zero)

    def keep(self, sums: list[Array], corner: tuple[Array, Array, Array]) -> Finished:
        rows = jnp.minimum(self.out_gmem.shape[1] - corner[1], self.tile.rows)
        blocks = [block.astype(self.smem.dtype) for block in sums]
        return Finished(blocks, corner, divide_up(rows, self.smem.shape[1]))

    def store(self, finished: Finished, first: Any, count: Any) -> None:
        """Starts to store up to `count` portions, from the one numbered `first`."""
        tile, height = self.tile, self.smem.shape[1]
        (group, row, col), own = finished.corner, warpgroup_index() * len(finished.blocks)

        def write(start: int) -> None:
            for number, block in enumerate(finished.blocks):
                store_transposed(self.smem, own + number, 0, block[:, start : start + height])

        @pl.loop(first, jnp.minimum(first + count, finished.portions))
        def _(portion: Array) -> None:
            ptx.wait_for_stores()
            intrinsics.sync_threads()
            lax.switch(portion, [functools.partial(write, s) for s in range(0, tile.rows, height)])
            ptx.fence_async()
            intrinsics.sync_threads()
            for number in range(len(finished.blocks)):
                corner = row + portion * height, col + tile.first_output(number, tile.roles()[1])
                ptx.store_box(self.smem, own + number, self.out_gmem, (group, *corner))

    def flush(self, finished: Finished) -> None:
        """Stores a whole tile, and waits until TMA no longer needs the shared memory."""
        self.store(finished, 0, finished.portions)
        ptx.wait_for_stores()
