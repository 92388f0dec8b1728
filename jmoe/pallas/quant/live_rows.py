"""Which rows of an array are in use, and how a kernel deals them to its threads."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jmoe.checks import static
from jmoe.pallas.quant.rounding import Piece
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import THREADS, WARP, Ref
from jmoe.pallas.simt.launch import block_index
from jmoe.pallas.simt.slab import PIECE
from jmoe.pallas.simt.warp import divide, divide_up, live_count

BATCH = 8  # The number of pieces that a thread keeps in flight.
_WARPS = 4096  # This many warps fill the GPU.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LiveRows:
    """Which rows of an array are in use. The others are neither read nor written.

    Attributes:
        tokens: The most tokens. Each has the same number of rows.
        live_tokens: [1], the number of tokens in use, or None for all of them.
        row_of_pair: The rows of the tokens' pairs, if the array is in the order of a plan.
        counts: [groups]. If given, the array has equally many rows for each group, and the first
            `counts[g]` of them are in use.
    """

    tokens: int = static()
    live_tokens: Array | None = None
    row_of_pair: Array | None = None
    counts: Array | None = None

    @property
    def runs(self) -> int:
        """The number of equal runs that the indices form. Each run starts with its live indices."""
        return 1 if self.counts is None else self.counts.shape[0]

    def length(self, run: Array, indices: int) -> Array:
        """The number of live indices in a run."""
        if self.counts is not None:
            count = intrinsics.uniform(intrinsics.load(self.counts, run))
            return jnp.clip(count, 0, indices // self.runs)
        return live_count(self.live_tokens, self.tokens) * (indices // self.tokens)

    def row(self, index: Array, live: Array) -> tuple[Array, Array]:
        """The row for an index, and whether there is one."""
        if self.row_of_pair is None:
            return index, live
        row = intrinsics.load(self.row_of_pair, index, where=live)
        return row, live & (row >= 0)


class Share(NamedTuple):
    """A share of one row, as a `team` of threads loads it.

    A team is one warp or a whole warpgroup. It loads a strip at a time, which has a piece for each
    thread, and keeps a `batch` of strips in flight.
    """

    rows: Ref
    row: Array
    live: Array
    number: Array  # Which of the row's batches this share starts with.
    team: int
    batch: int

    def load(self, number: Array | int) -> list[Piece]:
        """The thread's piece of each strip in the row's batch `number`."""
        strip, place = self.team * PIECE, divide(intrinsics.thread_index(), self.team)[1]

        def piece(col: Array) -> Piece:
            live = self.live & (col < self.rows.shape[1])
            values = intrinsics.load(self.rows, self.row, col, where=live, width=PIECE)
            return Piece(self.row, col, live, values)

        first = number * (self.batch * strip) + place * PIECE
        return [piece(first + i * strip) for i in range(self.batch)]


class Walk:
    """Deals the live rows to teams. A team takes one batch of a row, or with `whole` all.

    With `uniform`, a team is always a whole warpgroup, so its row may steer control flow.
    """

    def __init__(
        self, rows: Array, live: LiveRows, whole: bool = False, uniform: bool = False
    ) -> None:
        self._count = len(rows if live.row_of_pair is None else live.row_of_pair)
        long = whole and rows.shape[1] > BATCH * WARP * PIECE
        self.team = THREADS if uniform or long else WARP
        strips, self._teams = pl.cdiv(rows.shape[1], self.team * PIECE), THREADS // self.team
        self._batch = min(strips, BATCH, BATCH if whole else pl.cdiv(self._count * strips, _WARPS))
        self.batches = pl.cdiv(strips, self._batch)
        self._shares = 1 if whole else self.batches
        self._run_blocks = pl.cdiv(self._count // live.runs * self._shares, self._teams)
        if live.runs > 1:  # Most blocks of a full grid would find only padding.
            self._run_blocks = min(self._run_blocks, pl.cdiv(_WARPS, live.runs))
        self.blocks = live.runs * self._run_blocks

    def for_shares(self, rows: Ref, live: LiveRows, visit: Callable[[Share], None]) -> None:
        """Calls `visit` for each of this thread's shares."""
        count, blocks, teams, shares = self._count, self._run_blocks, self._teams, self._shares
        run, block = divide(block_index(), blocks)
        length, own = live.length(run, count), divide(intrinsics.thread_index(), self.team)[0]

        @pl.loop(0, divide_up(divide_up(length * shares, teams) - block, blocks))
        def _(turn: Array) -> None:
            index, number = divide((turn * blocks + block) * teams + own, shares)
            found = live.row(run * (count // live.runs) + index, index < length)
            visit(Share(rows, *found, number, self.team, self._batch))
