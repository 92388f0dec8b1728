"""Taking a product from wgmma's registers to an epilogue.

wgmma leaves a tile transposed, with each thread holding scattered pairs. It is rounded to 16 bits
and passed through shared memory a unit of rows at a time, after which a thread holds 16 contiguous
bytes of one row. Epilogues therefore load and store whole cache lines, and mask by row.
"""

import dataclasses
import functools
from typing import Any

from jax import Array, lax
from jax.experimental import pallas as pl

from jmoe.pallas import intrinsics
from jmoe.pallas.epilogue import Epilogue, Slab
from jmoe.pallas.intrinsics import ROW_THREADS, SLAB_ROWS, Ref
from jmoe.pallas.launch import warpgroup_index
from jmoe.pallas.ring import tile_roles
from jmoe.pallas.schedule import Work
from jmoe.pallas.tile import MMA_M, Tile
from jmoe.pallas.warp import divide, divide_up

Product = list[list[Array]]  # [64, unit] pieces, by unit of rows and then by wgmma.


@dataclasses.dataclass(frozen=True)
class Staging:
    tile: Tile
    smem: Ref
    parts: int
    width: int  # Columns in each part of the whole result.

    def cut(self, blocks: list[Array]) -> Product:
        """The same number of pieces for a tile of any height. Those past its own go unread."""
        unit, height = self.tile.unit, blocks[0].shape[1]
        blocks = [block.astype(self.smem.dtype) for block in blocks]
        firsts = [min(first, height - unit) for first in range(0, self.tile.rows, unit)]
        return [[block[:, first : first + unit] for block in blocks] for first in firsts]

    def prefetch(self, work: Work, epilogue: Epilogue) -> None:
        @pl.loop(0, divide_up(work.live_rows, self.tile.unit))
        def _(unit: Array) -> None:
            for slab, _ in self._slabs(work, unit):
                epilogue.prefetch(slab)

    def unload(self, product: Product, work: Work, epilogue: Epilogue, outputs: Any) -> None:
        @pl.loop(0, divide_up(work.live_rows, self.tile.unit))
        def _(unit: Array) -> None:
            slabs, places = zip(*self._slabs(work, unit), strict=True)
            fetched = [epilogue.fetch(slab) for slab in slabs]
            intrinsics.sync_threads()  # Every thread has read the previous unit.
            lax.switch(unit, [functools.partial(self._write, pieces) for pieces in product])
            intrinsics.sync_threads()
            values = [self._read(row, col, slabs[0].width) for row, col in places]
            for slab, parts, operands in zip(slabs, values, fetched, strict=True):
                epilogue.finish(slab, parts, operands, outputs)

    def _write(self, pieces: list[Array]) -> None:
        for block, piece in enumerate(pieces):
            intrinsics.store_transposed(self.smem, warpgroup_index(), block * MMA_M, piece)

    def _read(self, row: Array, col: Array, width: int) -> list[Array]:
        owner, cols = warpgroup_index(), range(0, self.tile.cols, self.tile.cols // self.parts)
        return [intrinsics.load_staged(self.smem, owner, row, col + c, width=width) for c in cols]

    def _slabs(self, work: Work, unit: Array) -> list[tuple[Slab, tuple[Array, Array]]]:
        """Each slab of a unit of rows, with the thread's row and first column in shared memory."""
        tile, (_, sharer) = self.tile, tile_roles(self.tile)
        share = tile.cols // self.parts
        breadth = min(share, MMA_M)
        width = breadth // ROW_THREADS
        row, piece = divide(intrinsics.thread_index(), ROW_THREADS)
        first_col = work.col_tile * (share * tile.sharers) + sharer * breadth + piece * width
        slabs = []
        for staged_row in (row + first for first in range(0, tile.unit, SLAB_ROWS)):
            for staged_col in range(0, share, breadth):
                place, col = unit * tile.unit + staged_row, first_col + staged_col * tile.sharers
                live = (place < work.live_rows) & (col < self.width)
                slab = Slab(work.group, work.first_row + place, col, width, live)
                slabs.append((slab, (staged_row, staged_col + piece * width)))
        return slabs
