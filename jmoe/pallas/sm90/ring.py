"""The ring of shared-memory stages between a producer warpgroup and its consumers."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.checks import static
from jmoe.pallas.gemm.inputs import Early
from jmoe.pallas.gemm.tile import MMA_M, Tile
from jmoe.pallas.mma.ptx import fragment
from jmoe.pallas.mma.staged import Operands, TileRun
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.simt.launch import warpgroup_index
from jmoe.pallas.simt.slab import SLAB_COLS
from jmoe.pallas.simt.warp import divide
from jmoe.pallas.sm90 import ptx


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ring:
    """The barriers of the ring. Step s of a block's work passes through slot s % stages.

    Ping-pong consumers form a team each, and cooperating consumers form one team together. A waiter
    must see every phase of a barrier, so each team has `full` barriers of its own. Those barriers
    also keep the teams in order, with no further lock.
    """

    full: Ref  # [teams * stages]
    empty: Ref  # [stages]. They span the cluster, since a multicast fills every block's slot.
    prepared: Ref
    met: Ref  # Only the interpreter needs this, for a swapped tile's `hand_over`.
    stages: int = static()
    consumers: int = static()
    teams: int = static()

    @classmethod
    def of(cls, stages: int, copies: int, tile: Tile) -> "Ring":
        """The types to allocate, for a producer that arrives `copies` times a stage."""
        consumers, teams = tile.consumers, tile.teams
        met = plgpu.Barrier(num_arrivals=consumers) if tile.swapped else None
        full = plgpu.Barrier(num_arrivals=copies, num_barriers=teams * stages)
        empty = plgpu.ClusterBarrier(
            collective_axes=("cluster",), num_arrivals=consumers // teams, num_barriers=stages
        )
        return cls(full, empty, plgpu.Barrier(), met, stages, consumers, teams)

    def place(self, step: Array, turn: Array) -> tuple[Array, Array]:
        """The slot for a step of the block's tile `turn`, and its index in `full`."""
        slot = divide(step, self.stages)[1]
        return slot, divide(turn, self.teams)[1] * self.stages + slot

    def acquire(self, step: Array, turn: Array) -> tuple[Array, Array]:
        """Waits until the step's slot is free, and returns what `place` does."""
        slot, full = self.place(step, turn)
        plgpu.barrier_wait(self.empty.at[slot])
        return slot, full


@dataclasses.dataclass(frozen=True)
class Steps:
    """The `count` steps of the block's tile `turn`, from the block's step `first` on."""

    asynchronous: ClassVar[bool] = True

    ring: Ring
    turn: Array
    first: Array
    count: Array | int
    gathered: bool  # Whether wgmma reads what cp.async wrote.
    # Other work to do after step k, while its wgmmas may still be in flight.
    meanwhile: Callable[[Array], None] = lambda k: None

    def joint_slot(self, k: Array, size: int) -> tuple[Array, Array]:
        """Step k's slot in a buffer that is filled every `size` steps, and its place in that run.

        The buffer has as many slots as the ring and fills them no faster, so the ring's barriers
        guard it too. Every tile must have the same `count`.
        """
        run, place = divide(k, size)
        return divide(self.turn * pl.cdiv(self.count, size) + run, self.ring.stages)[1], place

    def accumulate(
        self, multiply: Callable[[Sequence[Ref], Array], None], shape: tuple[int, int]
    ) -> list[Array]:
        """The float32 sum over the steps, in blocks of one wgmma each.

        `multiply(accumulators, slot)` issues a step's wgmmas, one for each accumulator.
        """

        def run(*accumulators: Ref) -> list[Array]:
            def step(k: Array, slot: Array, _: None) -> None:
                multiply(accumulators, slot)
                plgpu.wgmma_wait(len(accumulators))

            self.fold(step, None, late=True)
            return [acc[...] for acc in accumulators]

        height, width = shape
        return pl.run_scoped(run, *[plgpu.ACC((MMA_M, width), jnp.float32)] * (height // MMA_M))

    def sum_products(self, run: TileRun, operands: Operands) -> list[Array]:
        """Multiplies operands in registers by the staged rows."""
        blocks = run.tile.cols // MMA_M

        def terms(k: Array, slot: Array) -> Iterator[tuple[int, Array, Ref]]:
            order = itertools.product(range(0, run.tile.depth, SLAB_COLS), range(blocks))
            for (first, block), values in zip(order, operands(k, slot), strict=True):
                tokens = run.rows_smem.at[slot, : run.height, pl.ds(first, SLAB_COLS)]
                yield block, fragment(values), tokens

        return ptx.sum_products(self.fold, terms, blocks, run.height)

    def fold[T](self, step: Callable[[Array, Array, T], T], initial: T, late: bool = False) -> T:
        """Folds `step(k, slot, carry)` over the steps, and releases each slot after its step.

        A step's last use of its slot must be a wgmma. All four warps take part in a wgmma, so one
        thread can then release the slot. With `late`, a step may leave its own wgmmas in flight,
        and its slot is released after the next step.
        """
        empty = self.ring.empty

        def consume(k: Array, slot: Array, state: tuple[T, Array]) -> tuple[T, Array]:
            carry, previous = step(k, slot, state[0]), state[1]
            ptx.arrive_once(empty, *((previous, k > 0) if late else (slot,)))
            self.meanwhile(k)
            return carry, slot

        result, last = self._when_full(consume, (initial, self._first_slot()))
        if late:
            plgpu.wgmma_wait(0)
            ptx.arrive_once(empty, last, jnp.greater(self.count, 0))
        return result

    def _first_slot(self) -> Array:
        return divide(self.first, self.ring.stages)[1]

    def _when_full[T](self, consume: Callable[[Array, Array, T], T], initial: T) -> T:
        """Folds `consume(k, slot, carry)` over the steps, first waiting for each slot to fill."""
        stages, team = self.ring.stages, divide(self.turn, self.ring.teams)[1]

        def step(k: Array, state: tuple[T, Array]) -> tuple[T, Array]:
            carry, slot = state
            plgpu.barrier_wait(self.ring.full.at[team * stages + slot])
            if self.gathered:
                ptx.fence_async()
            return consume(k, slot, carry), lax.select(slot == stages - 1, 0, slot + 1)

        return lax.fori_loop(0, self.count, step, (initial, self._first_slot()))[0]


def specialise(
    ring: Ring,
    prepare: Callable[[], None],
    produce: Callable[[], None],
    consume: Callable[[], None],
    early: Early = None,
    lean: bool = False,
) -> None:
    """Gives each warpgroup its role. The last one runs `prepare` for all, and then produces.

    If `early` is "weights", `produce` must itself wait for the previous kernel, and if it is
    "product", `consume` must. With `lean`, the producer leaves more registers to the consumers.
    """
    spare = 8 * lean

    def producer() -> None:
        if ring.consumers == 2:
            plgpu.set_max_registers(56 - 2 * spare, action="decrease")
        if not early:
            intrinsics.wait_for_previous_kernel()
        prepare()
        plgpu.barrier_arrive(ring.prepared)
        produce()
        # The next kernel is released only now, so that its early loads queue behind this kernel's
        # and keep DRAM busy between the two.
        intrinsics.follow_previous_kernel()
        # A block must outlive the arrivals that the rest of its cluster sends it.
        pl.loop(0, ring.stages)(lambda slot: plgpu.barrier_wait(ring.empty.at[slot]))

    def consumer() -> None:
        if ring.consumers == 2:
            plgpu.set_max_registers(224 + spare, action="increase")
        opens = warpgroup_index() < ring.consumers // ring.teams
        pl.loop(0, ring.stages)(
            lambda slot: plgpu.barrier_arrive(ring.empty.at[slot], predicate=opens)
        )
        if early != "product":
            intrinsics.wait_for_previous_kernel()
        plgpu.barrier_wait(ring.prepared)
        consume()

    # Pallas lowers a conditional's false branch twice, so the short producer goes there.
    lax.cond(warpgroup_index() < ring.consumers, consumer, producer)
