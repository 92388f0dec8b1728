"""Each group's `left.T @ right`, summed over its rows: the gradient of grouped weights.

This kernel shares the GEMM's pipeline and staging, but not its schedule. ldmatrix transposes both
operands.
"""

import dataclasses
from typing import NamedTuple

from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas.gemm.epilogue import Store
from jmoe.pallas.gemm.gradient_schedule import GradientInputs, GradientSchedule, Task
from jmoe.pallas.gemm.inputs import Columns
from jmoe.pallas.gemm.schedule import Groups
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.mma.staging import Product, Staging, staging_type
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.simt.launch import Target, launch
from jmoe.pallas.sm80 import ptx
from jmoe.pallas.sm80.dense import staged_operands
from jmoe.pallas.sm80.pipeline import AsyncCopier, Loads, Pipeline, Steps
from jmoe.pallas.sm80.stages import occupancy


class _Scratch(NamedTuple):
    factors_smem: list[Ref]
    staging_smem: Ref
    row_starts: Ref
    pipeline: Pipeline


def weight_gradient(
    left: Columns, right: Columns, groups: Groups, tile: Tile, target: Target, dtype: str
) -> Array:
    """Each group's `left.T @ right`, summed over its rows. An empty group gets zeros."""
    inputs = GradientInputs(left, right, groups)
    residents, stages = occupancy(tile, groups.count, target.card)
    blocks = min(inputs.tiles(tile), residents * target.cores)

    def body(inputs: GradientInputs, out_gmem: Ref, scratch: _Scratch) -> None:
        schedule = GradientSchedule(inputs, tile, blocks, scratch.row_starts)
        _Block(tile, schedule, out_gmem, scratch).run()

    shapes = [(stages, tile.depth, width) for width in (tile.rows, tile.span)]
    scratch = _Scratch(
        [plgpu.SMEM(shape, left.rows.array.dtype) for shape in shapes],
        staging_type(tile, dtype),
        groups.table_type(),
        Pipeline.of(stages, tile.consumers),
    )
    stacked = launch(
        body,
        inputs,
        inputs.output_type(dtype),
        scratch,
        name="weight_gradient",
        target=target,
        blocks=blocks,
        warpgroups=tile.consumers,
    )
    return stacked.reshape(groups.count, left.width, right.width)


@dataclasses.dataclass(frozen=True)
class _Block:
    """The program of one block."""

    tile: Tile
    schedule: GradientSchedule
    out_gmem: Ref
    scratch: _Scratch

    def run(self) -> None:
        pipeline, schedule = self.scratch.pipeline, self.schedule
        intrinsics.follow_previous_kernel()
        pipeline.once(schedule.build)
        pipeline.synchronise()
        pipeline.run(schedule.count(), schedule.task, self._loads, self._multiply, self._finish)

    @property
    def _staging(self) -> Staging:
        return Staging(self.tile, self.scratch.staging_smem, (0,), self.out_gmem.shape[1])

    def _loads(self, task: Task) -> Loads:
        tile, schedule = self.tile, self.schedule
        boxes = [ptx.Box(smem, 0, tile.depth, tile.consumers) for smem in self.scratch.factors_smem]
        places = [box.places() for box in boxes]

        def copy(k: Array, copier: AsyncCopier, looked_up: list[list[Array]]) -> None:
            for factor, found, own, col, box in zip(
                schedule.inputs[:2], looked_up, places, schedule.columns(task), boxes, strict=True
            ):
                sources = factor.rows.sources(found, task.rows - k * tile.depth, own)
                cols = factor.offset + col, factor.offset + factor.width
                copier.gather(factor.rows.array, sources, cols, box, zero_fill=True)

        return Loads(task.steps, copy, lambda k: schedule.look_up(task, k, places))

    def _multiply(self, task: Task, steps: Steps) -> Product:
        tile, (left_smem, right_smem) = self.tile, self.scratch.factors_smem
        operands = staged_operands(tile, right_smem, parts=1, transposed=True)
        blocks = steps.multiply(tile, operands, left_smem, tile.rows, transposed=True)
        return self._staging.cut(blocks)

    def _finish(self, task: Task, product: Product) -> None:
        store = Store(self.out_gmem.dtype.name)
        self._staging.unload(product, self.schedule.work(task), store, self.out_gmem)
