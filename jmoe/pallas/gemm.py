"""The grouped GEMM: one persistent, warp-specialised main loop for every projection.

Weights take wgmma's M side and tokens its N side. N is nearly free to choose, so a tile is only as
tall as its tokens need, from decoding to prefill. A producer warpgroup fills a ring of stages, the
weights by TMA and the tokens by a gather. Consumer warpgroups multiply, transpose the product
through shared memory, and hand it to the epilogue a slab of rows at a time.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas import intrinsics
from jmoe.pallas.epilogue import Epilogue, Slab
from jmoe.pallas.intrinsics import ROW_THREADS, SLAB_ROWS, SWIZZLED, Ref
from jmoe.pallas.launch import Target, block_index, launch, warpgroup_index
from jmoe.pallas.ring import Ring, specialise
from jmoe.pallas.rows import Rows
from jmoe.pallas.schedule import Groups, Schedule, Work, most_row_tiles
from jmoe.pallas.tile import MMA_M, Tile
from jmoe.pallas.warp import divide, divide_up
from jmoe.pallas.weights import DenseWeights


class Inputs(NamedTuple):
    rows: Rows
    weights: DenseWeights
    groups: Groups
    epilogue: Epilogue
    upcoming: Array | None = None  # The next GEMM's weights, to start fetching as this one ends.


class _Scratch(NamedTuple):
    weights_smem: Ref
    rows_smem: Ref
    staging_smem: Ref
    tables: tuple[Ref, Ref]
    ring: Ring


def gemm(inputs: Inputs, tile: Tile, target: Target, name: str) -> Any:
    """Multiplies each group's rows by its weights, and returns the epilogue's outputs."""
    rows, weights, groups = inputs.rows, inputs.weights, inputs.groups
    dtype, stages = rows.array.dtype, tile.stages(groups.count)
    col_tiles = pl.cdiv(weights.width * len(weights.parts), tile.span)
    most_tiles = most_row_tiles(rows.count, groups.count, tile) * col_tiles
    clusters = min(most_tiles, max(1, target.cores * tile.waves // tile.cluster))

    def body(inputs: Inputs, outputs: Any, scratch: _Scratch) -> None:
        schedule = Schedule(tile, col_tiles, clusters, *scratch.tables)
        block = _Block(tile, inputs, outputs, scratch, schedule)
        specialise(
            scratch.ring,
            prepare=lambda: schedule.build(inputs.groups, rows.count),
            produce=block.produce,
            consume=block.consume,
        )

    scratch = _Scratch(
        weights.stages_type(tile, stages),
        plgpu.SMEM((stages, tile.rows, tile.depth), dtype, transforms=SWIZZLED),
        plgpu.SMEM(tile.staging_shape, dtype),
        (groups.table_type(), groups.table_type()),
        Ring.of(stages, len(weights.parts) + 1, tile.consumers, tile.teams),
    )
    return launch(
        body,
        inputs,
        inputs.epilogue.output_types(rows.count, weights.width, dtype),
        scratch,
        name=name,
        target=target,
        blocks=clusters,
        warpgroups=tile.consumers + 1,
        cluster=tile.cluster,
        approx_math=True,
    )


@dataclasses.dataclass(frozen=True)
class _Block:
    """The program of one block, as its producer and its consumers run it."""

    tile: Tile
    inputs: Inputs
    outputs: Any
    scratch: _Scratch
    schedule: Schedule

    @property
    def steps(self) -> int:
        """Stages that pass for each tile."""
        return self.inputs.rows.array.shape[1] // self.tile.depth

    def produce(self) -> None:
        count = self.schedule.count()
        pl.loop(0, count)(self._load_tile)
        if self.inputs.upcoming is not None and self.tile.prefetch:
            pl.when(count > 0)(self._prefetch)

    def _prefetch(self) -> None:
        group, place, row_tiles = self.schedule.locate(jnp.int32(0))
        upcoming = self.inputs.upcoming
        _, height, width = upcoming.shape
        share = divide_up(height, row_tiles * self.schedule.col_tiles)
        piece = min(width, max(64, self.tile.prefetch * 512 * 132 // self.schedule.clusters // 16) // 64 * 64)
        most = self.tile.prefetch * 512 * 132 // self.schedule.clusters // piece
        thread = intrinsics.thread_index()
        for first in range(0, most, 128):
            row = place * share + first + thread
            where = (first + thread < jnp.minimum(share, most)) & (row < height)
            intrinsics.prefetch(upcoming, group, row, 0, size=piece, where=where)

    def _load_tile(self, turn: Array) -> None:
        tile, scratch, (rows, weights, *_) = self.tile, self.scratch, self.inputs
        work, team = self.schedule.work(turn), divide(turn, tile.teams)[1]
        sources = rows.sources(work.first_row, work.live_rows, tile.rows)
        steps = self.steps // weights.segments

        def load_stage(segment: int, k: Array) -> None:
            step = segment * steps + k
            slot, full = scratch.ring.acquire(turn * self.steps + step, team)
            stage, barrier = scratch.weights_smem.at[slot], scratch.ring.full.at[full]
            weights.copy(tile, work.group, work.col_tile, segment, k * tile.depth, stage, barrier)
            # A dead row keeps stale bits. They reach only its own results, which nobody stores.
            intrinsics.gather_rows(
                rows.array, sources, step * tile.depth, scratch.rows_smem, slot, zero_fill=False
            )
            intrinsics.arrive_when_gathered(scratch.ring.full, full)

        for segment in range(weights.segments):
            pl.loop(0, steps)(functools.partial(load_stage, segment))

    def consume(self) -> None:
        tile = self.tile
        team, sharer = (warpgroup_index(), 0) if tile.turns else (0, warpgroup_index())
        heights = range(tile.unit, tile.rows + 1, tile.unit)

        @pl.loop(0, divide_up(self.schedule.count() - team, tile.teams))
        def _(i: Array) -> None:
            turn = i * tile.teams + team
            work = self.schedule.work(turn)
            units = divide_up(work.live_rows, tile.unit)
            multipliers = [functools.partial(self._multiply, h, turn, team, sharer) for h in heights]
            product = lax.switch(units - 1, multipliers)
            pl.loop(0, units)(functools.partial(self._finish_unit, work, product, sharer))

        end = self.schedule.row_starts[self.inputs.groups.count]
        worker = (block_index() * tile.cluster + lax.axis_index("cluster")) * tile.consumers
        workers = self.schedule.clusters * tile.cluster * tile.consumers
        self.inputs.epilogue.finish_tail(self.outputs, end, worker + warpgroup_index(), workers)

    def _multiply(self, height: int, turn: Array, team: Any, sharer: Any) -> list[list[Array]]:
        """The rounded product, as [64, unit] pieces indexed by unit of rows and then by wgmma."""
        tile, scratch = self.tile, self.scratch

        def accumulate(*accumulators: Ref) -> list[Array]:
            def multiply_stage(slot: Array) -> None:
                stage, tokens = scratch.weights_smem.at[slot], scratch.rows_smem.at[slot, :height]
                for block, acc in enumerate(accumulators):
                    plgpu.wgmma(acc, self.inputs.weights.operand(tile, stage, block, sharer), tokens.T)

            scratch.ring.drain(turn * self.steps, self.steps, team, multiply_stage, len(accumulators))
            return [acc[...].astype(scratch.staging_smem.dtype) for acc in accumulators]

        types = [plgpu.ACC((MMA_M, height), jnp.float32)] * (tile.cols // MMA_M)
        blocks = pl.run_scoped(accumulate, *types)
        # Every height must yield as many pieces. Those past its own are never looked at.
        firsts = [min(first, height - tile.unit) for first in range(0, tile.rows, tile.unit)]
        return [[block[:, first : first + tile.unit] for block in blocks] for first in firsts]

    def _finish_unit(self, work: Work, product: list[list[Array]], sharer: Any, unit: Array) -> None:
        staging_smem, epilogue, owner = self.scratch.staging_smem, self.inputs.epilogue, warpgroup_index()
        slabs = self._slabs(work, unit, sharer)
        fetched = [epilogue.fetch(slab) for slab, _, _ in slabs]

        def stage(pieces: list[Array]) -> Callable[[], None]:
            def write() -> None:
                for block, piece in enumerate(pieces):
                    intrinsics.store_transposed(staging_smem, owner, block * MMA_M, piece)

            return write

        intrinsics.sync_threads()  # Every thread has read the previous unit.
        lax.switch(unit, [*map(stage, product)])
        intrinsics.sync_threads()
        values = [
            [intrinsics.load(staging_smem, owner, row, col, width=slab.width) for col in cols]
            for slab, row, cols in slabs
        ]
        for (slab, _, _), parts, operands in zip(slabs, values, fetched, strict=True):
            epilogue.finish(slab, parts, operands, self.outputs)

    def _slabs(self, work: Work, unit: Array, sharer: Any) -> list[tuple[Slab, Array, list[Array]]]:
        """Each slab of a unit of rows, with a thread's row and its parts' columns in the staging."""
        tile, weights = self.tile, self.inputs.weights
        parts = len(weights.parts)
        share = tile.cols // parts
        breadth = min(share, MMA_M)
        row, piece = divide(intrinsics.thread_index(), ROW_THREADS)
        width = breadth // ROW_THREADS
        slabs = []
        for staged_row in (row + first for first in range(0, tile.unit, SLAB_ROWS)):
            for block in range(share // breadth):
                place = unit * tile.unit + staged_row
                col = work.col_tile * (tile.span // parts) + (block * tile.sharers + sharer) * breadth
                live = (place < work.live_rows) & (col < weights.width)
                slab = Slab(work.group, work.first_row + place, col + piece * width, width, live)
                cols = [part * share + block * breadth + piece * width for part in range(parts)]
                slabs.append((slab, staged_row, cols))
        return slabs
