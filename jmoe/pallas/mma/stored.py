"""Staging quantised weights: their bytes as a checkpoint stores them, and their tables."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jmoe.pallas.gemm.schedule import Work
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.mma import ptx
from jmoe.pallas.mma.coefficients import ByOutput, offset_of
from jmoe.pallas.mma.staged import Copier, StagedWeights, TileRun
from jmoe.pallas.quant.codecs import Stored
from jmoe.pallas.quant.scale_table import ScaleTable
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import THREADS, Ref
from jmoe.pallas.simt.warp import divide
from jmoe.quant.format import Scheme
from jmoe.quant.weight import weight_bits

Offsets = Sequence[tuple[int, int]]


class StoredWeights(StagedWeights):
    """Quantised weights, whose parts have `Stored` segments."""

    scheme: Scheme

    @property
    def _transposed(self) -> bool:
        """Whether the GEMM sums across the stored rows, as a backward pass does."""
        return self.layout == "in_out"

    def stages_type(self, tile: Tile, stages: int) -> tuple[Ref, list[Ref]]:
        (height, breadth), stored = self._box(tile), self._any
        values = ptx.byte_stages(stages, height, self._bytes(breadth), stored.values.dtype)
        return values, [
            table.stages_type(stages, height, breadth) for table in self._staged(stored)
        ]

    def copy(
        self, tile: Tile, work: Work, k: Array, stages: Any, slot: Array, copier: Copier
    ) -> None:
        (values_smem, tables_smem), (height, breadth) = stages, self._box(tile)
        share = height // len(self.parts)

        def copy_tables(i: int, stored: Stored, row: Array, col: Array) -> None:
            for table, smem in zip(self._staged(stored), tables_smem, strict=True):
                count = share // table.rows_per_entry
                for place in (intrinsics.thread_index() + t for t in range(0, count, THREADS)):
                    own = row + place * table.rows_per_entry
                    index = work.group, jnp.where(own < stored.values.shape[1], own, -1), col
                    table.copy(index, breadth, smem, slot, i * count + place, place < count)

        def copy_part(i: int, stored: Stored, row: Array, col: Array) -> None:
            corner = work.group, row, self._bytes(col)
            copier.copy_box(stored.values, corner, values_smem, i * share, share)
            copier.once(functools.partial(copy_tables, i, stored, row, col))

        for i, part in enumerate(self.parts):
            corner = self._corner(tile, work, k, part.offset)
            copies = [functools.partial(copy_part, i, stored, *corner) for stored in part.segments]
            lax.switch(self.locate(k, tile.depth)[0], copies)

    def _staged(self, stored: Stored) -> tuple[ScaleTable, ...]:
        """The tables that go through the ring. Outer scales do too, if the sum runs across them."""
        inner, outer = stored.tables
        return (*inner, outer) if self._transposed and outer else inner

    def _outer_scales(self, run: TileRun) -> Callable[[list[Array]], list[Array]]:
        """A function that scales the product's blocks by output, if the format has such scales."""
        if self._transposed or self._any.tables.outer is None:
            return lambda blocks: blocks

        def load(number: Array, col: Array) -> Array:
            def load_from(weights: StoredWeights, matrix: Array) -> Array:
                scales = [
                    part.segments[0].tables.outer.load(
                        matrix, part.offset + col, (number == i) & (col < self.width)
                    )
                    for i, part in enumerate(weights.parts)
                ]
                return functools.reduce(operator.add, scales)

            return self.for_group(run.work.group, load_from)

        scales = ByOutput(run.tile, run.work, len(self.parts), load)
        return functools.partial(scales.combine, operator.mul)

    def _codes(
        self, run: TileRun, slot: Array, origin: tuple[Array, Array], offsets: Offsets, size: int
    ) -> Array:
        """Loads `size` bytes of a stage's codes, from the weight at each offset from `origin`."""
        in_bytes = [(down, self._bytes(across)) for down, across in offsets]
        place = origin[0], self._bytes(origin[1])
        return ptx.load_codes(run.weights_smem[0], slot, *place, in_bytes, size)

    def _entries(
        self, run: TileRun, k: Array, slot: Array, origin: tuple[Any, Any], offsets: Offsets
    ) -> list[Array]:
        """Each table's entries for the elements of a stage at `offsets` from `origin`."""
        height, breadth = self._box(run.tile)
        part, place = divide(origin[0], height // len(self.parts))
        offset = offset_of(part, [each.offset for each in self.parts])
        row, col = self._corner(run.tile, run.work, k, offset)
        source = run.work.group, row + place, col
        return [
            table.read(source, breadth, smem, slot, origin, offsets)
            for table, smem in zip(self._staged(self._any), run.weights_smem[1], strict=True)
        ]

    @property
    def _any(self) -> Stored:
        """One of the segments. It stands for all of them, since they have the same shapes."""
        return self.parts[0].segments[0]

    def _box(self, tile: Tile) -> tuple[int, int]:
        """The number of stored rows in a stage, and the number of weights in each row."""
        return (tile.depth, tile.span) if self._transposed else (tile.span, tile.depth)

    def _corner(self, tile: Tile, work: Work, k: Array, offset: Any) -> tuple[Array, Array]:
        """The stored row and column at which a part's share of step `k` starts."""
        output = offset + work.col_tile * (tile.span // len(self.parts))
        first = self.locate(k, tile.depth)[1]
        return (first, output) if self._transposed else (output, first)

    def _bytes(self, weights: Any) -> Any:
        """The bytes that a number of weights take."""
        return weights >> 1 if weight_bits(self.scheme) == 4 else weights
