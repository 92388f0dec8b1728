"""Each group's `left.T @ right`, summed over its rows: the gradient of grouped weights.

This kernel shares the GEMM's ring and staging, but not its schedule.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jmoe.pallas.gemm.epilogue import Store
from jmoe.pallas.gemm.gradient_schedule import GradientInputs, GradientSchedule, Task
from jmoe.pallas.gemm.inputs import Columns
from jmoe.pallas.gemm.schedule import Groups
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.mma.staging import staging_type
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.simt.launch import Target, launch
from jmoe.pallas.simt.warp import divide
from jmoe.pallas.sm90.factors import DenseFactors, Fp8Factors
from jmoe.pallas.sm90.ring import Ring, Steps, specialise
from jmoe.pallas.sm90.stages import gradient_stage_count
from jmoe.pallas.sm90.swapped import staging_of


class _Scratch(NamedTuple):
    factors: DenseFactors | Fp8Factors
    staging_smem: Ref
    row_starts: Ref
    ring: Ring


def weight_gradient(
    left: Columns, right: Columns, groups: Groups, tile: Tile, target: Target, dtype: str
) -> Array:
    """Each group's `left.T @ right`, summed over its rows. An empty group gets zeros."""
    inputs, in_fp8 = GradientInputs(left, right, groups), left.rows.scales is not None
    stages = gradient_stage_count(tile, groups.count, in_fp8)
    blocks = min(inputs.tiles(tile), target.cores)

    def body(inputs: GradientInputs, out_gmem: Ref, scratch: _Scratch) -> None:
        schedule = GradientSchedule(inputs, tile, blocks, scratch.row_starts)
        block = _Block(tile, schedule, out_gmem, scratch)
        specialise(
            scratch.ring,
            prepare=schedule.build,
            produce=lambda: block.for_tiles(block.load),
            consume=lambda: block.for_tiles(block.multiply),
            lean=in_fp8,
        )

    factors = (Fp8Factors if in_fp8 else DenseFactors).of(tile, stages, left.rows.array.dtype)
    scratch = _Scratch(
        factors,
        staging_type(tile, dtype),
        groups.table_type(),
        Ring.of(stages, factors.arrivals, tile),
    )
    stacked = launch(
        body,
        inputs,
        inputs.output_type(dtype),
        scratch,
        name="weight_gradient",
        target=target,
        blocks=blocks,
        warpgroups=tile.consumers + 1,
    )
    return stacked.reshape(groups.count, left.width, right.width)


@dataclasses.dataclass(frozen=True)
class _Block:
    """The program of one block, as its producer and its consumers run it."""

    tile: Tile
    schedule: GradientSchedule
    out_gmem: Ref
    scratch: _Scratch

    def for_tiles(self, visit: Callable[[Task, Array, Array], None]) -> None:
        """Calls `visit(task, turn, first_step)` for each of this block's tiles, in order."""

        def run(turn: Array, first_step: Array) -> Array:
            task = self.schedule.task(turn)
            visit(task, turn, first_step)
            return first_step + task.steps

        lax.fori_loop(0, self.schedule.count(), run, jnp.int32(0))

    def load(self, task: Task, turn: Array, first_step: Array) -> None:
        """Fills the ring with both factors, for every step of one tile."""
        ring = self.scratch.ring

        def acquire(step: Array) -> tuple[Array, Array]:
            return ring.acquire(first_step + step, turn)

        self.scratch.factors.load(self.schedule, task, acquire, ring.full)

    def multiply(self, task: Task, turn: Array, first_step: Array) -> None:
        """Computes and stores one tile, if it belongs to this consumer's team."""
        tile, (team, _) = self.tile, self.tile.roles()
        staging = staging_of(tile)(tile, self.scratch.staging_smem, (0,), self.out_gmem.shape[1])

        def run() -> None:
            factors = self.scratch.factors
            steps = Steps(self.scratch.ring, turn, first_step, task.steps, factors.gathered)
            product = staging.cut(factors.multiply(tile, steps))
            store = Store(self.out_gmem.dtype.name)
            staging.unload(product, self.schedule.work(task), store, self.out_gmem)

        pl.when(divide(turn, tile.teams)[1] == team)(run)
