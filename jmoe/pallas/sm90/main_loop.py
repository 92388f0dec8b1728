"""The grouped GEMM: one persistent, warp-specialised main loop for every projection.

Weights take wgmma's M side and tokens its N side. N is nearly free to choose, so a tile is only as
tall as its tokens need, from decoding to prefill. A producer warpgroup fills a ring of stages, the
weights by TMA and the tokens by a gather. Consumer warpgroups multiply, transpose the product
through shared memory, and hand it to the epilogue a slab of rows at a time.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jmoe.pallas.gemm.inputs import GemmInputs
from jmoe.pallas.gemm.schedule import Work, most_row_tiles
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.mma.compute import finish_tail, tile_product
from jmoe.pallas.mma.staged import StagedWeights, TileRun
from jmoe.pallas.mma.staging import staging_type
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.simt.launch import Target, launch
from jmoe.pallas.simt.warp import divide
from jmoe.pallas.sm90 import ptx
from jmoe.pallas.sm90.cost import streams
from jmoe.pallas.sm90.dealer import Queue, QueuePlan, RoundRobin
from jmoe.pallas.sm90.gather import gatherer, needs_gather, row_stages_type
from jmoe.pallas.sm90.ring import Ring, Steps, specialise
from jmoe.pallas.sm90.stages import kind_of, stage_count
from jmoe.pallas.sm90.swapped import staging_of
from jmoe.pallas.sm90.weights.copier import TmaCopier
from jmoe.pallas.sm90.weights.dense import StripWeights, needs_strips


class _Scratch(NamedTuple):
    """A block's shared memory and barriers."""

    weights_smem: Any
    rows_smem: tuple[Ref, Ref | None]
    staging_smem: Ref
    tables: tuple[Ref, Ref]
    ring: Ring
    posted: Ref  # The barriers of a `Queue`.


def gemm(inputs: GemmInputs, tile: Tile, target: Target, name: str, holds: Any = None) -> Any:
    """Multiplies each group's rows by its weights, and returns the epilogue's outputs."""
    rows, weights, groups, epilogue = inputs.rows, inputs.weights, inputs.groups, inputs.epilogue
    output_types = epilogue.output_types(rows.count, weights.width)
    streamed = streams(inputs, jax.tree.leaves(output_types)[0], tile)
    stages = stage_count(tile, groups.count, weights.scheme, weights.layout, weights.width)
    col_tiles = pl.cdiv(weights.width * len(weights.parts), tile.span)
    most_tiles = most_row_tiles(rows.count, groups.count, tile.tiling) * col_tiles
    clusters = min(most_tiles, max(1, target.cores // tile.cluster))

    in_strips = not weights.scheme and needs_strips(weights.length, weights.width, weights.layout)
    kind = StripWeights if in_strips else kind_of(weights.scheme, weights.layout)
    arrivals = 1 if in_strips else 1 + len(weights.parts)  # One for the rows, and one a copy.
    staged = kind(**vars(weights))
    queue = QueuePlan.of(inputs, tile, stages, staged.steps(tile.depth), col_tiles / clusters)

    def body(inputs: GemmInputs, results: tuple[Any, Ref], scratch: _Scratch) -> None:
        (outputs, counter), weights = results, kind(**vars(inputs.weights))
        schedule = inputs.groups.schedule(tile.tiling, col_tiles, clusters, *scratch.tables)
        dealer: RoundRobin | Queue = RoundRobin(schedule, tile)
        if queue:
            dealer = Queue(schedule, tile, queue, counter, scratch.posted)
        block = _Block(tile, inputs, weights, outputs, scratch, dealer, streamed)
        specialise(
            scratch.ring,
            prepare=lambda: schedule.build(rows.count),
            produce=block.produce,
            consume=block.consume,
            early=inputs.early,
            lean=rows.scales is not None,
        )

    scratch = _Scratch(
        staged.stages_type(tile, stages),
        row_stages_type(rows, tile, stages),
        staging_type(tile, epilogue.product_dtype),
        (groups.table_type(), (queue or groups).table_type()),
        Ring.of(stages, arrivals, tile),
        queue and queue.barrier_type(),
    )
    outputs, _ = launch(
        body,
        inputs,
        (output_types, queue and queue.counter_type()),
        scratch,
        name=name,
        target=target,
        blocks=clusters,
        warpgroups=tile.consumers + 1,
        cluster=tile.cluster,
        reads_early=inputs.reads_early,
        holds=holds,
        may_overwrite=epilogue.may_overwrite,
    )
    return outputs


@dataclasses.dataclass(frozen=True)
class _Block:
    """The program of one block, as its producer and its consumers run it."""

    tile: Tile
    inputs: GemmInputs
    weights: StagedWeights
    outputs: Any
    scratch: _Scratch
    dealer: RoundRobin | Queue
    streamed: bool

    @property
    def steps(self) -> int:
        """The number of steps in each tile's main loop."""
        return self.weights.steps(self.tile.depth)

    def _steps_of(self, turn: Array) -> Steps:
        gathered = needs_gather(self.inputs.rows, self.tile)
        return Steps(self.scratch.ring, turn, turn * self.steps, self.steps, gathered)

    def produce(self) -> None:
        """The producer's program, which fills the ring for each of the block's tiles."""
        preloaded = jnp.int32(0)
        if self.inputs.early == "weights":
            steps = self.dealer.schedule.count() * self.steps
            preloaded = jnp.minimum(steps, self.scratch.ring.stages)
            pl.loop(0, preloaded)(self._preload)
            intrinsics.wait_for_previous_kernel()
        self.dealer.produce(functools.partial(self._load_tile, preloaded))

    def _preload(self, step: Array) -> None:
        """Loads the weights of one of the first steps while the previous kernel still runs."""
        turn, k = divide(step, self.steps)
        self._load_weights(self.dealer.fixed(turn), turn, k)

    def _load_tile(self, preloaded: Array, work: Work, turn: Array) -> None:
        """Loads all the steps of a tile. The block's first `preloaded` steps have their weights."""
        ring = self.scratch.ring
        depth, aligned = self.tile.depth, self.weights.is_aligned(self.tile.depth)
        steps, stages = self._steps_of(turn), self.scratch.rows_smem
        gather = gatherer(self.inputs.rows, self.tile, work, steps, stages, aligned)

        # The barrier prevents unrolling, which would keep every address of a short loop in the
        # producer's few registers.
        @pl.loop(0, lax.optimization_barrier(jnp.int32(self.steps)))
        def _(k: Array) -> None:
            step = steps.first + k
            pl.when(step >= preloaded)(lambda: self._load_weights(work, turn, k))
            slot, full = ring.place(step, turn)
            # A step may take columns past its segment's end. Their weights are zeros.
            gather(k, self.weights.first_column(k, depth), slot, ring.full, full)
            ptx.arrive_when_gathered(ring.full, full)

    def _load_weights(self, work: Work, turn: Array, k: Array) -> None:
        tile, ring = self.tile, self.scratch.ring
        slot, full = ring.acquire(turn * self.steps + k, turn)

        def copy(weights: StagedWeights, matrix: Array) -> None:
            own = work._replace(group=matrix)
            copier = TmaCopier(tile, own, slot, ring.full, full, self.streamed)
            weights.copy(tile, own, k, self.scratch.weights_smem, slot, copier)

        self.weights.for_group(work.group, copy)

    def consume(self) -> None:
        """A consumer's program: its team's tiles, and then its share of the uncovered rows."""
        self.dealer.consume(self._compute_tile)
        finish_tail(self.inputs, self.tile, self.dealer.schedule, self.outputs)

    def _compute_tile(self, work: Work, turn: Array) -> None:
        tile, inputs, scratch, weights = self.tile, self.inputs, self.scratch, self.weights
        staging = staging_of(tile)(tile, scratch.staging_smem, weights.offsets, weights.width)
        steps = self._steps_of(turn)

        def multiply(height: int) -> list[Array]:
            smem = scratch.weights_smem, *scratch.rows_smem
            return weights.multiply(TileRun(tile, work, height, steps, inputs.rows, *smem))

        product = tile_product(
            inputs, work, staging, multiply, tile.rows if tile.swapped else tile.unit
        )
        if inputs.early == "product":
            intrinsics.wait_for_previous_kernel()
        staging.unload(product, work, inputs.epilogue, self.outputs, inputs.term)
