"""The main loop and the staging of a swapped tile, which has its tokens on the M side of wgmma.

A consumer computes *blocks* of 64 tokens by the tile's whole span. A thread then needs the scales
of only two tokens, and a warp holds whole rows, so its epilogue waits for no other warp.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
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


class _Scales(NamedTuple):
    """The scales of one product: those of the thread's two rows, and of each run of columns."""

    by_row: Sequence[Array]
    by_run: Sequence[Array]

    def add(self, total: Array, product: Array) -> Array:
        both = [[own * scale for scale in self.by_run] for own in self.by_row]
        run, offsets = _WIDTH // len(self.by_run), fragment_offsets(_WIDTH)
        scale = intrinsics.pack([both[down // QUADS][col // run] for down, col in offsets])
        # Without the barrier, LLVM would put off this sum and hold two products at once.
        return lax.optimization_barrier(total + ptx.finished(product) * scale)


def sum_blocks(
    tile: Tile, steps: Steps, left: Side, right: Side, live_rows: Any, splits: bool = False
) -> list[Array]:
    """The consumer's blocks of `left @ right.T`, with each step's product scaled and added.

    A consumer makes two products a step, one after the other. The tensor cores idle if it spends
    longer between them than the other consumer's product lasts, so all that can is done while its
    own product runs.

    A tile with one live block would then take nearly as long as a full one. With `splits`, two
    cooperating consumers make one of its products each, and the second hands its sums to the first.
    """
    tops, firsts = _tops(tile), [*range(0, right.stages.shape[1], _WIDTH)]
    limits = [top for top in tops for _ in firsts]  # A product needs more live rows than this.
    if splits:
        tall, sharer = live_rows > MMA_M, warpgroup_index()
        own = jnp.where(tall, sharer * MMA_M, 0), jnp.where(tall, 0, sharer * _WIDTH)
        top, col = lax.optimization_barrier(own)
        tops, firsts, limits = [top], [col, _WIDTH], [0, MMA_M]
    corners = list(itertools.product(tops, firsts))
    # The barrier keeps the scales' addresses from holding registers through the epilogue.
    row = lax.optimization_barrier(fragment_origin()[0])

    def scales(k: Array, slot: Array) -> list[_Scales]:
        by_row = [[left.scales(k, slot, t + row + down, 1)[0] for down in (0, QUADS)] for t in tops]
        by_run = [right.scales(k, slot, first, _WIDTH) for first in firsts]
        return list(itertools.starmap(_Scales, itertools.product(by_row, by_run)))

    def step(k: Array, slot: Array, totals: list[Array]) -> list[Array]:
        start = functools.partial(ptx.multiply_fp8, left.stages, right.stages, slot)

        def add_first() -> tuple[Array, _Scales]:
            product = start(corners[0], _WIDTH, 0)
            intrinsics.sync_threads("warp")  # Or the loads would hold up the wgmmas.
            own, later = scales(k, slot)
            return own.add(totals[0], product), later

        # Separate branches also keep ptxas from overlapping the products, which would spill.
        live = [lax.optimization_barrier(live_rows) > limit for limit in limits]
        first, later = lax.cond(live[0], add_first, lambda: (totals[0], scales(k, slot)[1]))

        def add_second() -> Array:
            return later.add(totals[1], start(corners[1], _WIDTH, 0))

        def skip() -> Array:
            second = totals[1]
            if splits:
                through = warpgroup_index() == 1, right.stages, slot, steps.ring.met
                hand_over = functools.partial(ptx.hand_over, first, *through)
                second = lax.cond(k == steps.count - 1, hand_over, lambda: totals[1])
            intrinsics.sync_threads()  # No wgmma proves that every warp is done with the slot.
            return second

        return [first, lax.cond(live[1], add_second, skip)]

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
