"""Taking a product from the tensor cores' registers to an epilogue.

They leave a tile transposed, with each thread holding scattered pairs. The tile is rounded to 16
bits and passed through shared memory a unit of rows at a time, after which a thread holds 16
contiguous bytes of one row. Epilogues therefore load and store whole cache lines, and mask by row.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas.gemm.epilogue import Epilogue, Slab
from jmoe.pallas.gemm.schedule import Work
from jmoe.pallas.gemm.tile import MMA_M, Tile
from jmoe.pallas.mma import ptx
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.simt.launch import BUFFER_ALIGNMENT, buffer_bytes, warpgroup_index
from jmoe.pallas.simt.slab import ROW_THREADS, row_and_piece, slab_places
from jmoe.pallas.simt.warp import divide_up
from jmoe.quant.format import Scheme

Product = list[list[Array]]  # [64, unit] blocks, by unit of rows and then by outputs.

_PLANE = jnp.uint16


def staging_shape(tile: Tile) -> tuple[int, int, int]:
    return tile.consumers, tile.unit, tile.cols


def staging_type(tile: Tile, product_dtype: str) -> Ref:
    """The type of the buffer. A float32 product passes through it twice, 16 bits at a time."""
    dtype = _PLANE if product_dtype == "float32" else product_dtype
    return plgpu.SMEM(staging_shape(tile), dtype)


def unstaged_bytes(tile: Tile, groups: int, scheme: Scheme | None) -> int:
    """A block's shared memory beside its stages: this buffer, two tables and the barriers."""
    buffers = 2 * math.prod(staging_shape(tile)), 4 * (groups + 1), 4 * (groups + 1)
    padding = 0 if scheme is None else 3  # Up to three buffers of scales and zero points.
    return sum(map(buffer_bytes, buffers)) + (1 + padding) * BUFFER_ALIGNMENT


class Share(NamedTuple):
    """A consumer's slabs of a unit of rows."""

    rows: Sequence[tuple[Array, Array]]  # The thread's row of each, in the tile and as staged.
    cols: dict[int, Any]  # Maps a slab's first column in a part, as staged, to that in the tile.
    width: int  # The number of columns that each thread holds.


@dataclasses.dataclass(frozen=True)
class Staging:
    """Passes a consumer's [64 outputs, tokens] blocks through `smem` to an epilogue."""

    tile: Tile
    smem: Ref
    offsets: tuple[int, ...]  # The place of each part among the columns of a term.
    width: int  # The number of columns in each part of the whole result.

    @property
    def parts(self) -> int:
        return len(self.offsets)

    def cut(self, blocks: list[Array]) -> Product:
        """Cuts the blocks into units of rows, the same number for a tile of any height.

        The units past the tile's own height are never read.
        """
        unit, height = self.tile.unit, blocks[0].shape[1]
        blocks = self._rounded(blocks)
        firsts = [min(first, height - unit) for first in range(0, self.tile.rows, unit)]
        return [[block[:, first : first + unit] for block in blocks] for first in firsts]

    def prefetch(self, work: Work, epilogue: Epilogue, term: Ref | None) -> None:
        """Prefetches into L2 what `unload` will read of the term and the epilogue's arrays."""

        def visit(unit: Any) -> None:
            for slab in self._slabs(work, self._share(unit, epilogue)):
                for offset in () if term is None else self.offsets:
                    intrinsics.prefetch(term, slab.row, slab.col + offset, where=slab.live)
                epilogue.prefetch(slab)

        self._for_units(work, visit)

    def unload(
        self,
        product: Product,
        work: Work,
        epilogue: Epilogue,
        outputs: Any,
        term: Ref | None = None,
    ) -> None:
        """Hands the product to the epilogue, after adding the adapters' `term` to it."""

        def fetch(slab: Slab) -> tuple[list[Array], Any]:
            offsets = () if term is None else self.offsets
            return [slab.load(term, slab.row, offset) for offset in offsets], epilogue.fetch(slab)

        def visit(unit: Any) -> None:
            slabs = self._slabs(work, share := self._share(unit, epilogue))
            fetched = [*map(fetch, slabs)]
            values = self._transpose(product, unit, share)
            for slab, parts, (terms, operands) in zip(slabs, values, fetched, strict=True):
                if terms:
                    parts = [part + own for part, own in zip(parts, terms, strict=True)]
                epilogue.finish(slab, parts, operands, outputs)

        self._for_units(work, visit)

    def _for_units(self, work: Work, visit: Callable[[Any], None]) -> None:
        pl.loop(0, divide_up(work.live_rows, self.tile.unit))(visit)

    def _rounded(self, blocks: list[Array]) -> list[Array]:
        in_planes = self.smem.dtype == _PLANE
        return blocks if in_planes else [block.astype(self.smem.dtype) for block in blocks]

    def _transpose(self, product: Product, unit: Any, share: Share) -> list[list[Array]]:
        """Passes a unit of rows through shared memory. Returns the parts of each of its slabs."""
        send = functools.partial(self._send, product, unit, share)
        if self.smem.dtype != _PLANE:
            return send(lambda block: block)
        high, low = (send(functools.partial(_plane, shift)) for shift in (16, 0))
        return jax.tree.map(_joined, high, low)

    def _send(
        self, product: Product, unit: Any, share: Share, plane: Callable[[Array], Array]
    ) -> list[list[Array]]:
        """`_transpose` for the 16 bits of each element that `plane` takes."""
        starts = range(0, self.tile.cols, self.tile.cols // self.parts)

        def write(blocks: list[Array]) -> None:
            for number, block in enumerate(blocks):
                ptx.store_transposed(self.smem, warpgroup_index(), number * MMA_M, plane(block))

        def read(row: Array, first: int) -> list[Array]:
            owner, col = warpgroup_index(), first + row_and_piece()[1] * share.width
            load = functools.partial(ptx.load_staged, self.smem, owner, row, width=share.width)
            return [load(col + start) for start in starts]

        intrinsics.sync_threads()  # Every thread has read what the buffer held before.
        lax.switch(unit, [functools.partial(write, blocks) for blocks in product])
        intrinsics.sync_threads()
        return [read(row, first) for (_, row), first in itertools.product(share.rows, share.cols)]

    def _share(self, unit: Any, epilogue: Epilogue) -> Share:
        tile, (_, sharer) = self.tile, self.tile.roles()
        run = min(tile.cols // self.parts, MMA_M)  # The sharers take turns at so many columns.
        firsts = range(0, tile.cols // self.parts, breadth := min(run, epilogue.breadth))
        cols = {c: (c // run * tile.sharers + sharer) * run + c % run for c in firsts}
        rows = [(unit * tile.unit + row, row) for row in slab_places(tile.unit)]
        return Share(rows, cols, breadth // ROW_THREADS)

    def _slabs(self, work: Work, share: Share) -> list[Slab]:
        origin = work.col_tile * (self.tile.span // self.parts) + row_and_piece()[1] * share.width
        cols = [origin + first for first in share.cols.values()]
        return [
            Slab(
                work.first_row + row, col, share.width, (row < work.live_rows) & (col < self.width)
            )
            for (row, _), col in itertools.product(share.rows, cols)
        ]


def _plane(shift: int, block: Array) -> Array:
    """The 16 bits of each float32 from bit `shift` up."""
    return (lax.bitcast_convert_type(block, jnp.uint32) >> shift).astype(_PLANE)


def _joined(high: Array, low: Array) -> Array:
    """The float32 values whose halves are `high` and `low`."""
    return lax.bitcast_convert_type(high << 16 | low, jnp.float32)
