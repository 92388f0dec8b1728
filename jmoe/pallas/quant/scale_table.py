"""Scales and zero points, which travel through the ring beside the weights that they belong to.

TMA cannot stride most of these arrays, so the producer's threads copy them. Each copy takes a cycle
of shared memory, so rows that share their entries are staged together.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.checks import static
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.simt.warp import divide

_SHARED_ROWS = 32  # Every tile takes a multiple of this many rows from each part of the weights.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScaleTable:
    """A table with an entry for each block of `down` rows by `across` columns of some matrices.

    Attributes:
        array: [matrices, blocks down, blocks across].
        across: The columns in a block, or 0 for whole rows.
        restart: The number of rows after which blocks start afresh, or 0.
        nibbles: Whether an entry is a byte with four bits for each of its two rows.
        uneven: Whether a half of the rows starts off a multiple of 32, so that a tile's rows
            cannot share staged entries.
        gain: A factor by which each entry is multiplied when it is read.
    """

    array: Array
    down: int = static(default=1)
    across: int = static(default=0)
    restart: int = static(default=0)
    nibbles: bool = static(default=False)
    uneven: bool = static(default=False)
    gain: float = static(default=1.0)

    @classmethod
    def of(cls, array: Array, **blocks: Any) -> "ScaleTable":
        """The table for an array that may lack its last axes."""
        return cls(array.reshape(*array.shape, *[1] * (3 - array.ndim)), **blocks)

    @classmethod
    def spread(cls, array: Array, rows: int, gain: float = 1.0) -> "ScaleTable":
        """The table for [matrices] or [matrices, n] entries, which divide the `rows` evenly."""
        return cls.of(array, down=rows * len(array) // array.size, gain=gain)

    @classmethod
    def by_row(cls, array: Array, across: int) -> "ScaleTable":
        """The table for one matrix, given its entries as [rows, blocks across]."""
        return cls(array.reshape(1, *array.shape), across=across)

    @property
    def rows_per_entry(self) -> int:
        """The number of rows that share one staged row of entries.

        It is either one, or a part's share of the narrowest tile.
        """
        return 1 if self.uneven or self.down % (2 * _SHARED_ROWS) else _SHARED_ROWS

    def load(self, matrix: Any, row: Array, where: Array, col: Array | int = 0) -> Array:
        """The entry for one element, straight from global memory."""
        index = matrix, self._block_of(row), self._entry_of(col)
        return self._value(intrinsics.load(self.array, *index, where=where), row)

    def stages_type(self, stages: int, height: int, breadth: int) -> Ref:
        """The shared memory for the entries of tiles of `height` rows by `breadth` columns."""
        return plgpu.SMEM(
            (stages, height // self.rows_per_entry, self._runs(breadth).pitch), self.array.dtype
        )

    def copy(
        self,
        source: Sequence[Any],
        breadth: int,
        stages: Ref,
        slot: Array,
        place: Array,
        where: Any,
    ) -> None:
        """Starts to fill staged row `place`. `source` is a matrix, a row or -1, and a column."""
        matrix, row, col = source
        block = jnp.where(row < 0, -1, self._block_of(jnp.maximum(row, 0)))
        index, runs = (matrix, block, self._entry_of(col)), self._runs(breadth)
        intrinsics.gather_run(self.array, index, stages, slot, place, runs=runs, where=where)

    def read(
        self,
        source: Sequence[Any],
        breadth: int,
        stages: Ref,
        slot: Array,
        origin: tuple[Any, Any],
        offsets: Sequence[tuple[int, int]],
    ) -> Array:
        """A thread vector of the entries for the tile's elements at `offsets` from `origin`.

        `source` is what `copy` was given for the origin's row.
        """
        (matrix, row, col), (place, within) = source, origin
        first_block, runs = matrix * self.array.shape[1], self._runs(breadth)

        @functools.cache
        def entry(down: int, across: int) -> Array:
            skew = runs.skew(first_block + self._block_of(row + down), self._entry_of(col))
            staged_row = divide(place, self.rows_per_entry)[0] + down // self.rows_per_entry
            value = intrinsics.load(
                stages, slot, staged_row, skew + self._entry_of(within) + across
            )
            return self._value(value, row + down)

        return intrinsics.pack(
            [entry(d - d % self.rows_per_entry, self._entry_of(a)) for d, a in offsets]
        )

    def _value(self, entry: Array, row: Array) -> Array:
        if self.nibbles:
            return (entry >> 4 * (row & 1)) & 15
        return entry if self.gain == 1 else entry * self.gain

    def _runs(self, breadth: int) -> intrinsics.Runs:
        count = max(self._entry_of(breadth), 1)
        return intrinsics.Runs(count, self.array.shape[2], self.array.dtype.itemsize)

    def _block_of(self, row: Array) -> Array:
        if not self.restart:
            return divide(row, self.down)[0]
        half, row = divide(row, self.restart)
        return half * pl.cdiv(self.restart, self.down) + divide(row, self.down)[0]

    def _entry_of(self, col: Any) -> Any:
        return col >> (self.across.bit_length() - 1) if self.across else 0
