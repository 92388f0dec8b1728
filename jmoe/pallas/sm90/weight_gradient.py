"""Each group's `left.T @ right`, summed over its rows: the gradient of grouped weights.

This kernel shares the GEMM's ring and staging, but not its schedule.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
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
from jmoe.pallas.simt.warp import divide, divide_up
from jmoe.pallas.sm90.deferred import DeferredStores, Finished, defers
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
    blocks, deferred = min(inputs.tiles(tile), target.cores), defers(tile, in_fp8, dtype)
    matrices = jax.ShapeDtypeStruct((groups.count, left.width, right.width), dtype)

    def body(inputs: GradientInputs, out_gmem: Ref, scratch: _Scratch) -> None:
        schedule = GradientSchedule(inputs, tile, blocks, scratch.row_starts)
        block = _Block(tile, schedule, out_gmem, scratch)
        specialise(
            scratch.ring,
            prepare=schedule.build,
            produce=block.produce,
            consume=block.consume_and_defer if deferred else block.consume,
            lean=in_fp8 or deferred,
        )

    factors = (Fp8Factors if in_fp8 else DenseFactors).of(tile, stages, left.rows.array.dtype)
    scratch = _Scratch(
        factors,
        (DeferredStores.smem_type if deferred else staging_type)(tile, dtype),
        groups.table_type(),
        Ring.of(stages, factors.arrivals, tile),
    )
    result = launch(
        body,
        inputs,
        matrices if deferred else inputs.output_type(dtype),
        scratch,
        name="weight_gradient",
        target=target,
        blocks=blocks,
        warpgroups=tile.consumers + 1,
    )
    return result.reshape(matrices.shape)


@dataclasses.dataclass(frozen=True)
class _Block:
    """The program of one block, as its producer and its consumers run it."""

    tile: Tile
    schedule: GradientSchedule
    out_gmem: Ref
    scratch: _Scratch

    def produce(self) -> None:
        """The producer's program, which fills the ring with both factors."""
        ring = self.scratch.ring

        def load(task: Task, steps: Steps, _: None) -> None:
            def acquire(step: Array) -> tuple[Array, Array]:
                return ring.acquire(steps.first + step, steps.turn)

            self.scratch.factors.load(self.schedule, task, acquire, ring.full)

        self._fold_tiles(load, None)

    def consume(self) -> None:
        """A consumer's program, which computes and stores each tile of its team."""
        tile, (team, _) = self.tile, self.tile.roles()
        staging = staging_of(tile)(tile, self.scratch.staging_smem, (0,), self.out_gmem.shape[1])
        store = Store(self.out_gmem.dtype.name)

        def compute(task: Task, steps: Steps) -> None:
            product = staging.cut(self.scratch.factors.multiply(tile, steps))
            staging.unload(product, self.schedule.work(task), store, self.out_gmem)

        def compute_if_own(task: Task, steps: Steps, _: None) -> None:
            pl.when(divide(steps.turn, tile.teams)[1] == team)(lambda: compute(task, steps))

        self._fold_tiles(compute_if_own, None)

    def consume_and_defer(self) -> None:
        """`consume` for a lone team, which spreads a tile's stores over the next tile's steps."""
        stores = DeferredStores(self.tile, self.scratch.staging_smem, self.out_gmem)

        def compute(task: Task, steps: Steps, previous: Finished) -> Finished:
            each = divide_up(previous.portions, jnp.maximum(task.steps, 1))

            def store_some(step: Array | int) -> None:
                stores.store(previous, step * each, each)

            pl.when(task.steps == 0)(lambda: store_some(0))
            steps = dataclasses.replace(steps, meanwhile=store_some)
            sums = self.scratch.factors.multiply(self.tile, steps)
            return stores.keep(sums, (task.group, *self.schedule.columns(task)))

        stores.flush(self._fold_tiles(compute, stores.nothing()))

    def _fold_tiles[T](self, visit: Callable[[Task, Steps, T], T], initial: T) -> T:
        """Folds `visit(task, steps, carry)` over this block's tiles, in order."""
        ring, gathered = self.scratch.ring, self.scratch.factors.gathered

        def run(turn: Array, state: tuple[Array, T]) -> tuple[Array, T]:
            (first, carry), task = state, self.schedule.task(turn)
            steps = Steps(ring, turn, first, task.steps, gathered)
            return first + task.steps, visit(task, steps, carry)

        return lax.fori_loop(0, self.schedule.count(), run, (jnp.int32(0), initial))[1]
