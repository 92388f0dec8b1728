"""The pipeline of shared-memory stages, which a block's warpgroups both fill and multiply.

Without setmaxnreg a producer warpgroup would hold as many registers as a consumer, so there is
none. Each step waits for its own copies, meets the block at a barrier, starts the copies of a later
step into the slot that has just been freed, and multiplies.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.checks import static
from jmoe.pallas.gemm.tile import MMA_M, Tile
from jmoe.pallas.mma.ptx import fragment
from jmoe.pallas.mma.staged import Operands, TileRun
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.simt.launch import warpgroup_index
from jmoe.pallas.sm80 import ptx

_SHORT = 32  # Up to this height a tile is bound by its loads or its decoding.
_HELD = 64 * 32  # The rows that stay in registers across a barrier, times the depth, with no spill.


class Loads(NamedTuple):
    """The copies of one tile's steps.

    `copy(k, copier, found)` starts those of step k. `found` is the result of `look_up(k)`, which
    is called a step earlier to hide the latency of its loads.
    """

    steps: Array | int
    copy: Callable[[Array, "AsyncCopier", Any], None]
    look_up: Callable[[Any], Any] = lambda k: None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Step k of every tile passes through slot k % stages."""

    barrier: Ref | None  # Only the interpreter uses it.
    stages: int = static()
    warpgroups: int = static()

    @classmethod
    def of(cls, stages: int, warpgroups: int) -> "Pipeline":
        """The types to allocate."""
        barrier = plgpu.Barrier(num_arrivals=warpgroups) if warpgroups > 1 else None
        return cls(barrier, stages, warpgroups)

    def once(self, action: Callable[[], None], where: Array | bool = True) -> None:
        """If `where` is true, calls `action` in the first warpgroup alone."""
        pl.when(where & (self.warpgroups == 1 or warpgroup_index() == 0))(action)

    def synchronise(self) -> None:
        intrinsics.meet(self.barrier, self.warpgroups)

    def run[T, P](
        self,
        count: Array,
        locate: Callable[[Array], T],
        loads: Callable[[T], Loads],
        multiply: Callable[[T, "Steps"], P],
        finish: Callable[[T, P], None],
    ) -> None:
        """Computes the block's `count` tiles. `locate(turn)` gives the others their argument.

        A tile's first stages are requested before the previous tile's epilogue, which hides them.
        """

        def start(turn: Array) -> None:
            pl.when(turn < count)(lambda: self._fill(loads(locate(turn))))

        start(jnp.int32(0))

        @pl.loop(0, count)
        def _(turn: Array) -> None:
            place = locate(turn)
            product = multiply(place, Steps(self, loads(place)))
            self.synchronise()  # Every warp has read the last stages.
            start(turn + 1)
            finish(place, product)

    def request(self, loads: Loads, k: Array, slot: Array, found: Any) -> Any:
        """Starts step k's copies, if there is such a step, and returns the next one's `found`.

        A step past the end commits an empty group, so that a wait can always count the same number.
        """
        upcoming = loads.look_up(k + 1)
        loads.copy(k, AsyncCopier(self, slot, k < loads.steps), found)
        ptx.commit_copies()
        return upcoming

    def _fill(self, loads: Loads) -> None:
        """Requests a tile's first steps, into all the slots but one."""
        _rolled(
            self.stages - 1, lambda k, found: self.request(loads, k, k, found), loads.look_up(0)
        )


class Steps(NamedTuple):
    """The steps of a tile whose first stages have been requested."""

    pipeline: Pipeline
    loads: Loads

    @property
    def asynchronous(self) -> bool:
        return False

    def sum_products(self, run: TileRun, operands: Operands) -> list[Array]:
        """Multiplies the operands by the staged rows, into [64 outputs, height] blocks."""
        return self.multiply(run.tile, operands, run.rows_smem, run.height)

    def multiply(
        self, tile: Tile, operands: Operands, stages: Ref, height: int, transposed: bool = False
    ) -> list[Array]:
        """`sum_products` for any stages of the right operand. See `ptx.add_products`."""
        (pipeline, loads), blocks = self, tile.cols // MMA_M
        ahead = pipeline.stages - 1
        # A tall tile issues its copies once the tensor cores have work. A short one waits on them.
        lead = ptx.SIDE if height > _SHORT else 0
        held = math.gcd(height, 32 if transposed else max(_HELD // tile.depth, 32))

        def step(k: Array, state: tuple[ptx.Sums, Array, Array, Any]) -> Any:
            sums, slot, freed, found = state
            ptx.wait_for_copies(ahead - 1)
            # Then all the threads' copies have landed, and none still reads the previous slot.
            pipeline.synchronise()
            if not lead:
                found = pipeline.request(loads, k + ahead, freed, found)
            for i, lefts in enumerate(itertools.batched(operands(k, slot), blocks)):
                width = 2 * lefts[0].shape[1]
                inputs = range(i * width, (i + 1) * width)
                if lead and i == 0:
                    sums = ptx.add_products(sums, lefts, inputs[:lead], stages, slot, transposed)
                    found = pipeline.request(loads, k + ahead, freed, found)
                    inputs = inputs[lead:]
                sums = ptx.add_products(sums, lefts, inputs, stages, slot, transposed)
            return sums, lax.select(slot == ahead, 0, slot + 1), slot, found

        zeros = ptx.Sums.zeros(blocks, height, held)
        state = zeros, jnp.int32(0), jnp.int32(ahead), loads.look_up(ahead)
        sums, *_ = _rolled(loads.steps, step, state)
        padding = [jnp.float32(0)] * (-height % tile.unit // 2)  # An epilogue takes whole units.
        totals = map(intrinsics.unpack, ptx.settled(sums, stages.dtype))
        return [fragment(intrinsics.pack([*total, *padding])) for total in totals]


class AsyncCopier(NamedTuple):
    """The `Copier` for one slot. Every warpgroup of the block must make the same calls.

    The copies start only if `where` is true. A branch would keep ptxas from spreading their
    arithmetic among the products.
    """

    pipeline: Pipeline
    slot: Array
    where: Array

    def copy_box(
        self, source: Ref, corner: tuple[Any, Any, Any], stages: Ref, first: int, height: int
    ) -> None:
        box = ptx.Box(stages, first, height, self.pipeline.warpgroups)
        ptx.copy_box(source, corner, box, self.slot, self.where)

    def gather(
        self, source: Ref, rows: list[Array], cols: Any, box: ptx.Box, *, zero_fill: bool
    ) -> None:
        ptx.gather_rows(source, rows, cols, box, self.slot, self.where, zero_fill=zero_fill)

    def once(self, copy: Callable[[], None]) -> None:
        self.pipeline.once(copy, self.where)


def _rolled[S](count: Array | int, step: Callable[[Array, S], S], state: S) -> S:
    """A loop that is never unrolled, since every step's addresses would then take registers."""

    def body(k: Array, state: S) -> S:
        ptx.forbid_unrolling()
        return step(k, state)

    # The barrier stops LLVM, but ptxas sees through it.
    return lax.fori_loop(0, lax.optimization_barrier(jnp.int32(count)), body, state)
