"""The grouped GEMM for cards without wgmma: one persistent main loop for every projection.

As on Hopper, weights take the M side of the product and tokens its N side, so that a tile is only
as tall as its tokens need and decoded weights stay in registers. Every format is multiplied in 16
bits.
"""

import dataclasses
from typing import Any, NamedTuple

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas.gemm.inputs import GemmInputs
from jmoe.pallas.gemm.schedule import Schedule, Work, most_row_tiles
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.mma.compute import finish_tail, tile_product
from jmoe.pallas.mma.staged import StagedWeights, TileRun
from jmoe.pallas.mma.staging import Product, Staging, staging_type
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.simt.launch import Target, launch
from jmoe.pallas.sm80 import ptx
from jmoe.pallas.sm80.pipeline import AsyncCopier, Loads, Pipeline, Steps
from jmoe.pallas.sm80.stages import height_step, kind_of, occupancy


class _Scratch(NamedTuple):
    """A block's shared memory."""

    weights_smem: Any
    rows_smem: Ref
    staging_smem: Ref
    tables: tuple[Ref, Ref]
    pipeline: Pipeline


def gemm(inputs: GemmInputs, tile: Tile, target: Target, name: str, holds: Any = None) -> Any:
    """Multiplies each group's rows by its weights, and returns the epilogue's outputs."""
    rows, weights, groups, epilogue = inputs.rows, inputs.weights, inputs.groups, inputs.epilogue
    kind = kind_of(weights.scheme, weights.layout)
    residents, stages = occupancy(tile, groups.count, target.card, weights.scheme, weights.layout)
    col_tiles = pl.cdiv(weights.width * len(weights.parts), tile.span)
    most_tiles = most_row_tiles(rows.count, groups.count, tile.tiling) * col_tiles
    blocks = min(most_tiles, residents * target.cores)

    def body(inputs: GemmInputs, outputs: Any, scratch: _Scratch) -> None:
        schedule = inputs.groups.schedule(tile.tiling, col_tiles, blocks, *scratch.tables)
        _Block(tile, inputs, kind(**vars(inputs.weights)), outputs, scratch).run(schedule)

    scratch = _Scratch(
        kind(**vars(weights)).stages_type(tile, stages),
        plgpu.SMEM((stages, tile.rows, tile.depth), rows.array.dtype),
        staging_type(tile, epilogue.product_dtype),
        (groups.table_type(), groups.table_type()),
        Pipeline.of(stages, tile.consumers),
    )
    return launch(
        body,
        inputs,
        epilogue.output_types(rows.count, weights.width),
        scratch,
        name=name,
        target=target,
        blocks=blocks,
        warpgroups=tile.consumers,
        holds=holds,
        may_overwrite=epilogue.may_overwrite,
    )


@dataclasses.dataclass(frozen=True)
class _Block:
    """The program of one block."""

    tile: Tile
    inputs: GemmInputs
    weights: StagedWeights
    outputs: Any
    scratch: _Scratch

    def run(self, schedule: Schedule) -> None:
        pipeline = self.scratch.pipeline
        intrinsics.follow_previous_kernel()
        pipeline.once(lambda: schedule.build(self.inputs.rows.count))
        pipeline.synchronise()
        pipeline.run(schedule.count(), schedule.work, self._loads, self._multiply, self._finish)
        finish_tail(self.inputs, self.tile, schedule, self.outputs)

    @property
    def _staging(self) -> Staging:
        weights = self.weights
        return Staging(self.tile, self.scratch.staging_smem, weights.offsets, weights.width)

    def _loads(self, work: Work) -> Loads:
        tile, rows, weights, scratch = self.tile, self.inputs.rows, self.weights, self.scratch
        box = ptx.Box(scratch.rows_smem, 0, tile.rows, tile.consumers)
        places = box.places()
        pairs = rows.look_up(work.first_row, work.live_rows, places)
        sources = rows.sources(pairs, work.live_rows, places)

        def copy(k: Array, copier: AsyncCopier, _: None) -> None:
            end = (weights.locate(k, tile.depth)[0] + 1) * weights.length
            cols = weights.first_column(k, tile.depth), end
            # The stale bits in a dead row reach only that row's results, which are never stored.
            copier.gather(rows.array, sources, cols, box, zero_fill=False)
            stage = scratch.weights_smem, copier.slot, copier
            weights.for_group(
                work.group, lambda own, group: own.copy(tile, work._replace(group=group), k, *stage)
            )

        return Loads(weights.steps(tile.depth), copy)

    def _multiply(self, work: Work, steps: Steps) -> Product:
        def multiply(height: int) -> list[Array]:
            operands = self.inputs.rows, self.scratch.weights_smem, self.scratch.rows_smem
            return self.weights.multiply(TileRun(self.tile, work, height, steps, *operands))

        return tile_product(self.inputs, work, self._staging, multiply, height_step(self.tile))

    def _finish(self, work: Work, product: Product) -> None:
        self._staging.unload(product, work, self.inputs.epilogue, self.outputs, self.inputs.term)
