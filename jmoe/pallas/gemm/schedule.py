"""Which tiles a block of the persistent grid computes.

The schedule follows from the group sizes alone, so the plan knows nothing of tactics. A group's
rows are dealt evenly, in grains, over as few tiles as hold them. That wastes half a grain for
each group on average. It leaves no very short tile, which would load a whole tile's weights for a
few tokens.
"""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.checks import static
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.simt.launch import block_index, cluster_rank
from jmoe.pallas.simt.warp import divide, divide_up, live_count, scan_into

_BAND = 16  # The row tiles in a band. See `banded`.


class RowTiling(NamedTuple):
    """How a group's rows are dealt to tiles."""

    rows: int  # The most rows in a tile.
    grain: int  # A tile's height is a multiple of this.
    cluster: int = 1  # The number of tiles that are computed together, on the same weights.


class Grouping(Protocol):
    """A pytree that tells a GEMM which rows each group has."""

    @property
    def count(self) -> int: ...

    def table_type(self) -> Ref:
        """The shared memory for each of the schedule's two tables."""

    def schedule(self, tiling: RowTiling, *arguments: Any) -> "Schedule":
        """The schedule over these groups. `arguments` are the remaining fields of `Schedule`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Groups of consecutive rows. A negative size counts as 0, and none passes the live rows.

    Each group starts where the one before it ends. With a `stride`, the groups instead start that
    many rows apart, and hold at most that many. With no `extents`, one group has all the rows.
    """

    extents: Array | None  # [G]: each group's size, or with `cumulative` the row at which it ends.
    live_rows: Array | None = None
    cumulative: bool = static(default=False)
    stride: int = static(default=0)

    @property
    def count(self) -> int:
        return 1 if self.extents is None else self.extents.shape[0]

    def table_type(self) -> Ref:
        return plgpu.SMEM((self.count + 1,), jnp.int32)

    def schedule(self, tiling: RowTiling, *arguments: Any) -> "Schedule":
        return Schedule(tiling, self, *arguments)

    def first_row(self, group: Array, start: Array) -> Array:
        """The first row of a group, given its entry `start` in the table of `write_starts`."""
        return group * self.stride if self.stride else start

    def covers(self, row: Array) -> Array:
        """Whether a row is inside one of the strided groups. The row may lie past the last one."""
        group, place = divide(row, self.stride)
        return place < intrinsics.load(self.extents, group, where=group < self.count)

    def write_starts(self, starts_smem: Ref, rows: int) -> None:
        """Writes the number of rows before each group, and then the total, to `starts_smem`."""
        limit = live_count(self.live_rows, rows)

        def extent(group: Array, where: Array) -> Array:
            if self.extents is None:
                return jnp.where(where, limit, 0)
            return jnp.clip(
                intrinsics.load(self.extents, group, where=where), 0, self.stride or limit
            )

        def add_up_to_limit(a: Array, b: Array) -> Array:
            return a + jnp.minimum(b, limit - a)

        scan_into(starts_smem, extent, jnp.maximum if self.cumulative else add_up_to_limit)


class Work(NamedTuple):
    """The place of one tile in the result: its group, its rows and its span of outputs."""

    group: Array
    first_row: Array
    live_rows: Array
    col_tile: Array
    sole: Array | bool = True  # Whether no other cluster reads these weights.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The tiles of all the groups, numbered in order, for a grid of `clusters` to share."""

    tiling: RowTiling
    groups: Any  # The `Grouping` that made this schedule.
    col_tiles: int
    clusters: int
    row_starts: Ref  # [G + 1] in shared memory: the number of rows before each group.
    # [G + 1] or more: the row tiles before each group. The tiles of a cluster count as one.
    tile_starts: Ref

    def build(self, rows: int) -> None:
        """Fills both tables. One warpgroup does this for its whole block."""
        self.groups.write_starts(self.row_starts, rows)

        def row_tiles(group: Array, where: Array) -> Array:
            start, end = (intrinsics.load(self.row_starts, group + i, where=where) for i in (0, 1))
            return divide_up(end - start, self.tiling.rows * self.tiling.cluster)

        scan_into(self.tile_starts, row_tiles, count=self.groups.count)

    def total(self) -> Array:
        """How many tiles there are. The tiles of a cluster count as one."""
        return self.tile_starts[self.groups.count] * self.col_tiles

    def row_tiles(self, group: Array) -> Array:
        return self.tile_starts[group + 1] - self.tile_starts[group]

    def count(self) -> Array:
        """How many tiles this block gets if they are dealt round-robin."""
        return divide_up(self.total() - block_index(), self.clusters)

    def work(self, turn: Array) -> Work:
        """This block's tile number `turn`, if they are dealt round-robin."""
        group, row_tile, col_tile, row_tiles = self._locate(block_index() + turn * self.clusters)
        if self.tiling.rows > self.tiling.grain:
            row_tile = self._rotated(turn, row_tile, row_tiles)
        return self._placed(group, row_tile, col_tile, row_tiles, cluster_rank())

    def numbered(self, number: Array, rank: Array | int) -> Work:
        """The share that a cluster's block `rank` has of the tile with this number."""
        return self._placed(*self._locate(number), rank)

    def _locate(self, number: Array) -> tuple[Array, Array, Array, Array]:
        """Finds a tile by bisection: its group, its row and column, and the group's row tiles."""
        row_tile, groups = divide(number, self.col_tiles)[0], self.groups.count
        group = jnp.int32(0)
        for bit in reversed(range((groups - 1).bit_length())):
            probe = jnp.minimum(group + (1 << bit), groups)
            group = jnp.where(self.tile_starts[probe] <= row_tile, probe, group)
        place, row_tiles = number - self.tile_starts[group] * self.col_tiles, self.row_tiles(group)
        return group, *banded(place, row_tiles, self.col_tiles), row_tiles

    def _placed(
        self, group: Array, row_tile: Array, col_tile: Array, row_tiles: Array, rank: Array | int
    ) -> Work:
        share = row_tile * self.tiling.cluster + rank
        start, grain = self.row_starts[group], self.tiling.grain
        size = self.row_starts[group + 1] - start
        least, spare = divide(divide_up(size, grain), row_tiles * self.tiling.cluster)
        offset = grain * (share * least + jnp.minimum(share, spare))
        height = grain * jnp.where(share < spare, least + 1, least)
        first = self.groups.first_row(group, start) + offset
        return Work(group, first, jnp.clip(size - offset, 0, height), col_tile, row_tiles == 1)

    def _rotated(self, turn: Array, row_tile: Array, row_tiles: Array) -> Array:
        """Moves a block on by one row tile in each turn, where the grid would keep it on one.

        That is so if a group's count of row tiles divides the grid. The blocks that got the short
        tiles would then run ahead, too far to share the weights in L2, and would idle at the end.
        """
        divisors = sum(1 << n for n in range(2, _BAND + 1) if self.clusters % n == 0)
        stuck = (divisors >> jnp.minimum(row_tiles, _BAND + 1)) & 1
        # A column may have begun in the turn before, and all of its tiles must move alike.
        begun = turn - (block_index() < row_tile)
        return divide(row_tile + begun * stuck, row_tiles)[1]


def banded(place: Array, row_tiles: Array | int, col_tiles: int) -> tuple[Array, Array]:
    """The row and column of a group's tile number `place`.

    Tiles run down a band of rows before they move to the next column. One wave of the grid is then
    about square, and its operands stay in L2.
    """
    band, place = divide(place, _BAND * col_tiles)
    col_tile, row_tile = divide(place, jnp.minimum(row_tiles - band * _BAND, _BAND))
    return band * _BAND + row_tile, col_tile


def most_row_tiles(rows: int, groups: int, tiling: RowTiling) -> int:
    """An upper bound on the number of row tiles, however the rows fall into groups."""
    return min(rows, pl.cdiv(rows, tiling.rows * tiling.cluster) + groups - 1)
