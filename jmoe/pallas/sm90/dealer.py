"""How the tiles of a GEMM's schedule reach the blocks: round-robin, or through a queue.

Tiles differ in height and SMs in their distance from memory, so under round-robin some blocks idle
at the end. With a queue, a block takes its next tile from an atomic counter. No result depends on
which block computes a tile.

No kernel runs before the GEMM to zero the counter. The first block does that as it starts, and the
others draw only after some fixed turns. Should one still come too early, it finds whatever the
memory held, and either stops or computes a tile that will be dealt again. Every tile is computed
all the same, since the first block keeps drawing until the counter has passed the last one.
A GEMM that overwrites its input must compute no tile twice, so its blocks wait for the reset.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas.gemm.inputs import GemmInputs
from jmoe.pallas.gemm.schedule import Groups, Schedule, Work
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.simt.launch import block_index, buffer_bytes, cluster_rank
from jmoe.pallas.simt.warp import divide, divide_up
from jmoe.pallas.sm90 import ptx
from jmoe.pallas.sm90.ptx import MESSAGE

Visit = Callable[[Work, Array], None]  # It takes a tile, and that tile's turn in its block.


@dataclasses.dataclass(frozen=True)
class RoundRobin:
    """Each warpgroup finds its block's tiles for itself."""

    schedule: Schedule
    tile: Tile

    def fixed(self, turn: Array) -> Work:
        """The tile of one of the turns that first fill the ring."""
        return self.schedule.work(turn)

    def produce(self, visit: Visit) -> None:
        """Visits all of the block's tiles."""
        pl.loop(0, self.schedule.count())(lambda turn: visit(self.fixed(turn), turn))

    def consume(self, visit: Visit) -> None:
        """Visits the tiles of this consumer's team."""
        teams, team = self.tile.teams, self.tile.roles()[0]

        @pl.loop(0, divide_up(self.schedule.count() - team, teams))
        def _(own_turn: Array) -> None:
            turn = own_turn * teams + team
            visit(self.fixed(turn), turn)


class QueuePlan(NamedTuple):
    """What is known of a queue before the kernel runs.

    Attributes:
        first_word: Where the mailbox starts in the schedule's `tile_starts`. It lies in the padding
            of that table, since a buffer of its own would cost some tiles a stage.
        slots: The messages in the mailbox. The ring holds the producer back so far that every
            warpgroup has read a message by the time that its slot comes round again.
        fixed_turns: The turns that are dealt in order, before the first draw.
        ahead: Whether to draw before loading the previous tile, which hides the atomic's latency.
            Long tiles do not, so that those which share weights start at the same time.
        once: Whether computing a tile twice would change its result.
    """

    first_word: int
    slots: int
    fixed_turns: int
    ahead: bool
    once: bool

    @classmethod
    def of(
        cls, inputs: GemmInputs, tile: Tile, stages: int, steps: int, row_turns: float
    ) -> "QueuePlan | None":
        """The plan, or None for round-robin. One row of tiles takes the grid `row_turns` turns."""
        if not isinstance(inputs.groups, Groups):
            return None
        if inputs.early == "product":
            return None  # The producer never waits, so it may not write global memory.
        if tile.consumers == 4 and tile.rows > tile.unit:
            return None  # Its consumers would spill.
        entries, ahead = inputs.groups.count + 1, steps < 2 * stages
        plan = cls(
            first_word=pl.cdiv(entries, MESSAGE) * MESSAGE,
            slots=pl.cdiv(stages + 1, steps) + tile.teams - 1,
            fixed_turns=pl.cdiv(2 * stages, steps) + ahead,
            ahead=ahead,
            once=inputs.epilogue.may_overwrite is not None,
        )
        fits = 4 * plan.table_type().shape[0] <= buffer_bytes(4 * entries)
        return plan if fits and _row_tiles(inputs, tile) * row_turns > plan.fixed_turns else None

    def table_type(self) -> Ref:
        return plgpu.SMEM((self.first_word + self.slots * MESSAGE,), jnp.int32)

    def barrier_type(self) -> Ref:
        return plgpu.Barrier(num_barriers=self.slots)

    def counter_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((ptx.COUNTER if self.once else 1,), jnp.int32)


def _row_tiles(inputs: GemmInputs, tile: Tile) -> float:
    """About how many row tiles there are. A queue with none to draw would only add its latency."""
    groups, mean = inputs.groups.count, inputs.mean_rows
    rows = inputs.rows.count if mean is None else mean * groups
    return max(rows / (tile.rows * tile.cluster), min(rows, groups))


@dataclasses.dataclass(frozen=True)
class Queue:
    """The producer draws each tile's number, finds its place, and posts that to the whole cluster.

    A consumer thus starts a tile without searching the schedule. A message has the first fields of
    a `Work`, and the one after a block's last tile has -1 in each.
    """

    schedule: Schedule
    tile: Tile
    plan: QueuePlan
    counter: Ref  # In global memory.
    posted: Ref  # A barrier for each slot of the mailbox.

    def fixed(self, turn: Array) -> Work:
        return self.schedule.numbered(self._in_order(turn), cluster_rank())

    def produce(self, visit: Visit) -> None:
        def visit_and_post(work: Work, turn: Array) -> None:
            early = self._draw(turn + 1) if self.plan.ahead else None
            visit(work, turn)
            ticket = self._draw(turn + 1) if early is None else early
            self._post(turn + 1, self._undrawn + ticket)

        resets = (block_index() == 0) & (cluster_rank() == 0)
        if self.plan.once:
            ptx.meet_at_reset(self.counter, resets, cluster_rank() == 0, self.schedule.clusters)
        else:
            ptx.reset_counter(self.counter, resets)
        self._post(jnp.int32(0), block_index())
        self._for_messages(visit_and_post)

    def consume(self, visit: Visit) -> None:
        teams, team = self.tile.teams, self.tile.roles()[0]

        def visit_if_own(work: Work, turn: Array) -> None:
            pl.when(teams == 1 or divide(turn, teams)[1] == team)(lambda: visit(work, turn))

        self._for_messages(visit_if_own)

    def _in_order(self, turn: Array) -> Array:
        return block_index() + turn * self.schedule.clusters

    @property
    def _undrawn(self) -> int:
        """The tiles of the fixed turns. Ticket 0 is for the one after them."""
        return self.plan.fixed_turns * self.schedule.clusters

    def _draw(self, turn: Array) -> Array:
        """The cluster's ticket for a turn. Only the thread that posts gets the true one."""
        draws = (turn >= self.plan.fixed_turns) & (cluster_rank() == 0)
        return ptx.draw_ticket(self.counter, draws, self._in_order(turn) - self._undrawn)

    def _slot(self, turn: Array) -> tuple[Ref, Array, Ref, Array]:
        """A turn's place in the mailbox, and its barrier, each as an array and an index."""
        slot = divide(turn, self.plan.slots)[1]
        return self.schedule.tile_starts, self.plan.first_word + slot * MESSAGE, self.posted, slot

    def _post(self, turn: Array, number: Array) -> None:
        ranks = range(self.tile.cluster)
        messages = lax.cond(
            (number >= 0) & (number < self.schedule.total()),
            lambda: [[*self.schedule.numbered(number, rank)[:MESSAGE]] for rank in ranks],
            lambda: [[jnp.int32(-1)] * MESSAGE for _ in ranks],
        )
        ptx.post_messages(messages, *self._slot(turn))

    def _for_messages(self, visit: Visit) -> None:
        def receive(turn: Array) -> Array:
            """Returns the next turn, or -1 after the last."""
            phase = divide(turn, self.plan.slots)[0]
            work = Work(*ptx.receive_message(*self._slot(turn), phase))

            @pl.when(is_tile := work.group >= 0)
            def _() -> None:
                visit(work._replace(sole=self.schedule.row_tiles(work.group) == 1), turn)

            return jnp.where(is_tile, turn + 1, -1)

        lax.while_loop(lambda turn: turn >= 0, receive, jnp.int32(0))
