"""How the two factors of a weight gradient pass through the ring, in 16 bits or in fp8."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas.gemm.gradient_schedule import GradientSchedule, Task
from jmoe.pallas.gemm.inputs import Columns
from jmoe.pallas.gemm.tile import MMA_M, Tile
from jmoe.pallas.masters.round_columns import SHARED_COLUMNS, chunk_of
from jmoe.pallas.mma.ptx import byte_stages
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.simt.slab import SLAB_COLS, slab_places
from jmoe.pallas.sm90 import ptx
from jmoe.pallas.sm90.ring import Steps
from jmoe.pallas.sm90.swapped import Side, sum_blocks

# Waits until the slot for one of the tile's steps is free. It returns what `Ring.place` does.
Acquire = Callable[[Array], tuple[Array, Array]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseFactors:
    """16-bit factors, which wgmma transposes. A group's last step zeroes its dead rows."""

    arrivals: ClassVar[int] = 1
    gathered: ClassVar[bool] = True

    smem: list[Ref]  # The stages of the left factor, and those of the right one.

    @classmethod
    def of(cls, tile: Tile, stages: int, dtype: Any) -> Self:
        """The types to allocate."""
        shapes = [(stages, tile.depth, width) for width in (tile.rows, tile.span)]
        return cls([plgpu.SMEM(shape, dtype, transforms=ptx.SWIZZLED) for shape in shapes])

    def load(self, schedule: GradientSchedule, task: Task, acquire: Acquire, full: Ref) -> None:
        depth = schedule.tile.depth
        cols, places = schedule.columns(task), [slab_places(depth)] * 2

        def load_stage(step: Array, looked_up: list[list[Array]]) -> list[list[Array]]:
            # The indices are loaded a step early, to hide their latency.
            upcoming = schedule.look_up(task, step + 1, places)
            slot, barrier = acquire(step)
            first, left = task.first_row + step * depth, task.rows - step * depth
            for factor, found, col, smem in zip(
                schedule.inputs[:2], looked_up, cols, self.smem, strict=True
            ):
                _load_factor(factor, found, first, left, col, (smem, slot), (full, barrier))
            ptx.arrive_when_gathered(full, barrier)
            return upcoming

        lax.fori_loop(0, task.steps, load_stage, schedule.look_up(task, 0, places))

    def multiply(self, tile: Tile, steps: Steps) -> list[Array]:
        (left_smem, right_smem), (_, sharer) = self.smem, tile.roles()

        def multiply_stage(accumulators: Sequence[Ref], slot: Array) -> None:
            for block, acc in enumerate(accumulators):
                cols = pl.ds(tile.first_output(block, sharer), MMA_M)
                plgpu.wgmma(acc, right_smem.at[slot, :, cols].T, left_smem.at[slot])

        return steps.accumulate(multiply_stage, (tile.cols, tile.rows))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fp8Factors:
    """Factors from `round_columns`. A step is a chunk of each, which TMA copies with its scales."""

    arrivals: ClassVar[int] = 4
    gathered: ClassVar[bool] = False

    smem: list[Ref]
    scales_smem: list[Ref]

    @classmethod
    def of(cls, tile: Tile, stages: int, dtype: Any) -> Self:
        """The types to allocate."""
        widths = tile.rows, tile.span
        return cls(
            [byte_stages(stages, width, tile.depth, dtype) for width in widths],
            [plgpu.SMEM((stages, width), jnp.float32) for width in widths],
        )

    def load(self, schedule: GradientSchedule, task: Task, acquire: Acquire, full: Ref) -> None:
        first, cols = chunk_of(task.group, task.first_row), schedule.columns(task)

        @pl.loop(0, task.steps)
        def _(step: Array) -> None:
            slot, barrier = acquire(step)
            for factor, col, smem, scales_smem in zip(
                schedule.inputs[:2], cols, self.smem, self.scales_smem, strict=True
            ):
                assert factor.rows.scales is not None
                span = pl.ds(factor.offset + col, smem.shape[1])
                sources: list[Ref] = [factor.rows.array, factor.rows.scales.array]
                boxes = sources[0].at[first + step, span], sources[1].at[first + step, 0, span]
                for box, stages in zip(boxes, (smem, scales_smem), strict=True):
                    plgpu.copy_gmem_to_smem(box, stages.at[slot], full.at[barrier])

    def multiply(self, tile: Tile, steps: Steps) -> list[Array]:
        """The factor on the M side has a scale for each column, and the other for each run."""

        def side(index: int) -> Side:
            def scales(k: Array, slot: Array, first: Any, count: int) -> list[Array]:
                cols = [first + col for col in range(0, count, SHARED_COLUMNS)]
                return [intrinsics.load(self.scales_smem[index], slot, col) for col in cols]

            return Side(self.smem[index], scales)

        sides = (side(0), side(1)) if tile.swapped else (side(1), side(0))
        # Every row is live, but with a constant to say so ptxas would drop the loop's branches.
        return sum_blocks(tile, steps, *sides, live_rows=steps.count * tile.depth)


def _load_factor(
    factor: Columns,
    looked_up: list[Array],
    first: Array,
    left: Array,
    col: Array,
    stage: tuple[Ref, Array],
    barrier: tuple[Ref, Array],
) -> None:
    """Starts to fill a stage from row `first` on, where the group has `left` more rows."""
    rows, (_, height, breadth) = factor.rows, stage[0].shape
    aligned = factor.offset % SLAB_COLS == 0

    def gather() -> None:
        sources = rows.sources(looked_up, left, slab_places(height))
        ptx.gather_rows(
            rows.array, sources, factor.offset + col, *stage, zero_fill=True, aligned=aligned
        )

    def copy() -> None:
        ptx.copy_rows(rows.array, (first, factor.offset + col), height, *stage, *barrier)

    # A box that is wider than a cache line must be made of whole lines.
    width = rows.array.shape[1]
    boxed = width >= breadth and (breadth == SLAB_COLS or (aligned and width % SLAB_COLS == 0))
    if rows.pair_of_row is None and rows.count >= height and boxed:
        lax.cond(left < height, gather, copy)
    else:
        gather()
