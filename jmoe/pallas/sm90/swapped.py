"""The main loop and the staging of a swapped tile, which has its tokens on the M side of wgmma.

A consumer computes *blocks* of 64 tokens by the tile's whole span. A thread then needs the scales
of only two tokens, and a warp holds whole rows, so its epilogue waits for no other warp.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array, lax
from jax.experimental import pallas as pl

from jmoe.pallas.gemm.epilogue import Epilogue
from jmoe.pallas.gemm.schedule import Work
from jmoe.pallas.gemm.tile import MMA_M, Tile
from jmoe.pallas.mma.ptx import fragment, fragment_offsets, fragment_origin, load_staged
from jmoe.pallas.mma.staging import Product, Share, Staging
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import QUADS, WARP, Ref
from jmoe.pallas.simt.launch import warpgroup_index
from jmoe.pallas.simt.slab import ROW_THREADS
from jmoe.pallas.simt.warp import divide, warp_and_lane
from jmoe.pallas.sm90 import ptx
from jmoe.pallas.sm90.ring import Steps

_WIDTH = 128  # The columns of a block that fit in the registers a second time, beside its sums.


def _tops(tile: Tile) -> list[Any]:
    """The first row of each of the consumer's blocks."""
    return [0, MMA_M] if tile.turns else [warpgroup_index() * MMA_M]


class Side(NamedTuple):
    """One operand's stages of e4m3, with its scales.

    `scales(k, slot, first, count)` gives those of `count` rows from `first` on in step `k`. They
    come as thread scalars that each serve an equal run of the rows.
    """

    stages: Ref
    scales: Callable[[Array, Array, Any, int], Sequence[Array]]


def sum_blocks(tile: Tile, steps: Steps, left: Side, right: Side, live_rows: Any) -> list[Array]:
    """The consumer's blocks of `left @ right.T`, with each step's product scaled and added."""
    firsts, (row, _) = range(0, right.stages.shape[1], _WIDTH), fragment_origin()
    corners = list(itertools.product(_tops(tile), firsts))

    def add(k: Array, slot: Array, top: Any, first: int, total: Array) -> Array:
        by_run = right.scales(k, slot, first, _WIDTH)
        by_row = {down: left.scales(k, slot, top + row + down, 1)[0] for down in (0, QUADS)}
        product = ptx.multiply_fp8(left.stages, right.stages, slot, (top, first), _WIDTH, 0)
        both = {down: [own * scale for scale in by_run] for down, own in by_row.items()}
        run = _WIDTH // len(by_run)
        scale = intrinsics.pack([both[down][col // run] for down, col in fragment_offsets(_WIDTH)])
        # Without the barrier, LLVM would put off this sum and hold two products at once.
        return lax.optimization_barrier(total + ptx.finished(product) * scale)

    def skip(total: Array) -> Array:
        intrinsics.sync_threads()  # No wgmma proves that every warp has seen the slot fill.
        return total

    def step(k: Array, slot: Array, totals: list[Array]) -> list[Array]:
        for i, (top, first) in enumerate(corners):
            # Separate branches also keep ptxas from overlapping the products, which would spill.
            live = lax.optimization_barrier(live_rows) > top
            added = functools.partial(add, k, slot, top, first)
            totals[i] = lax.cond(live, added, (lambda same: same) if i else skip, totals[i])
        return totals

    totals = steps.fold(step, [intrinsics.zeros(_WIDTH // 2)] * len(corners))
    by_block = itertools.batched(map(intrinsics.unpack, totals), len(firsts))
    return [fragment(intrinsics.pack([*itertools.chain(*block)])) for block in by_block]


class _Unit(NamedTuple):
    """The upper or lower 8 rows that each warp has of a block, in some columns of each part."""

    block: int
    half: int
    cols: range


@dataclasses.dataclass(frozen=True)
class SwappedStaging(Staging):
    """Each warp passes its own rows through its quarter of the buffer."""

    def cut(self, blocks: list[Array]) -> Product:
        # Without the barrier the sums would stay in float32, and a long epilogue would spill.
        return [[lax.optimization_barrier(block)] for block in self._rounded(blocks)]

    def _for_units(self, work: Work, visit: Callable[[_Unit], None]) -> None:
        breadth = min(columns := self.tile.span // self.parts, _WIDTH)

        def visit_block(block: int) -> None:
            for half, first in itertools.product((0, 1), range(0, columns, breadth)):
                visit(_Unit(block, half, range(first, first + breadth)))

        for block, top in enumerate(_tops(self.tile)):
            pl.when(work.live_rows > top)(functools.partial(visit_block, block))

    def _share(self, unit: _Unit, epilogue: Epilogue) -> Share:
        warp, lane = warp_and_lane()
        top = _tops(self.tile)[unit.block] + (2 * warp + unit.half) * QUADS
        own = [divide(lane, ROW_THREADS)[0] + down for down in range(0, QUADS, WARP // ROW_THREADS)]
        rows, firsts = [(top + r, warp * QUADS + r) for r in own], unit.cols[:: epilogue.breadth]
        return Share(rows, {first: first for first in firsts}, epilogue.breadth // ROW_THREADS)

    def _send(
        self, product: Product, unit: _Unit, share: Share, plane: Callable[[Array], Array]
    ) -> list[list[Array]]:
        [block], owner = product[unit.block], warpgroup_index()
        col = divide(warp_and_lane()[1], ROW_THREADS)[1] * share.width

        @functools.cache
        def by_row(first: int) -> list[Array]:
            intrinsics.sync_threads("warp")  # Every thread has read what the buffer held before.
            columns = plane(block[:, first : first + share.width * ROW_THREADS])
            ptx.store_halves(self.smem, owner, unit.half, columns)
            intrinsics.sync_threads("warp")
            return [load_staged(self.smem, owner, r, col, width=share.width) for _, r in share.rows]

        starts = range(0, self.tile.span, self.tile.span // self.parts)
        places = itertools.product(range(len(share.rows)), share.cols)
        return [[by_row(start + first)[i] for start in starts] for i, first in places]


def staging_of(tile: Tile) -> type[Staging]:
    return SwappedStaging if tile.swapped else Staging
