"""Quantised weights on their way to the tensor cores, from the layout of their checkpoints.

A stage holds their bytes as they are stored, and their tables. fp8 weights are multiplied there.
All others, and fp8 when transposed, are decoded into the registers of wgmma's left operand.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jmoe.checks import static
from jmoe.pallas import intrinsics
from jmoe.pallas.intrinsics import SPAN, THREADS, Ref
from jmoe.pallas.quant import fp4, fp8, integer
from jmoe.pallas.quant.codec import Codec
from jmoe.pallas.quant.table import Table
from jmoe.pallas.ring import tile_roles
from jmoe.pallas.schedule import Work
from jmoe.pallas.tile import MMA_M, Tile, weight_bits
from jmoe.pallas.warp import divide
from jmoe.pallas.weights import Part, Pass, Weights, copy_box
from jmoe.quant.format import Scheme
from jmoe.quant.weight import QuantizedWeight

_CODECS: dict[str, Codec] = {"fp8": fp8, "int": integer, "mxfp4": fp4, "nvfp4": fp4}


def _codec(scheme: Scheme) -> Codec:
    return next(codec for family, codec in _CODECS.items() if scheme.format.startswith(family))


class Stored(NamedTuple):
    """A weight's arrays, as a kernel takes them."""

    values: Array  # [E, out, bytes]
    tables: tuple[Table, ...]

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "Stored":
        return cls(weight.values, _codec(weight.scheme).tables(weight))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DecodedWeights(Weights):
    """With `transposed` the GEMM sums over the stored rows, as the backward pass does."""

    scheme: Scheme = static(kw_only=True)
    transposed: bool = static(kw_only=True, default=False)

    def stage_count(self, tile: Tile, groups: int) -> int:
        return tile.stages(groups, self.scheme, self.transposed)

    def stages_type(self, tile: Tile, stages: int) -> tuple[Ref, list[Ref]]:
        (height, breadth), stored = self._box(tile), self._any
        values = intrinsics.byte_stages(stages, height, self._bytes(breadth), stored.values.dtype)
        return values, [table.stages_type(stages, height, breadth) for table in stored.tables]

    def copy(self, tile: Tile, work: Work, k: Array, stages: Any, slot: Array, full: Ref) -> None:
        (values_smem, tables_smem), (height, breadth) = stages, self._box(tile)
        share = height // len(self.parts)

        def copy_part(i: int, stored: Stored, row: Array, col: Array) -> None:
            cols = pl.ds(self._bytes(col), self._bytes(breadth))
            source = stored.values.at[work.group, pl.ds(row, share), cols]
            target = values_smem.at[slot, pl.ds(i * share, share)]
            copy_box(source, target, full, tile, self.streamed)
            for place in (intrinsics.thread_index() + first for first in range(0, share, THREADS)):
                own = jnp.where(row + place < stored.values.shape[1], row + place, -1)
                for table, smem in zip(stored.tables, tables_smem, strict=True):
                    index = work.group, own, col
                    table.copy(index, breadth, smem, slot, i * share + place, place < share)

        for i, part in enumerate(self.parts):
            corner = self._corner(tile, work, k, part.offset)
            copies = [functools.partial(copy_part, i, stored, *corner) for stored in part.segments]
            lax.switch(divide(k, self._any.values.shape[1])[0], copies)

    def multiply(self, run: Pass) -> list[Array]:
        blocks = run.tile.cols // MMA_M

        def terms(k: Array, slot: Array) -> Iterator[tuple[int, Array, Ref]]:
            for first, block in itertools.product(range(0, run.tile.depth, SPAN), range(blocks)):
                tokens = run.rows_smem.at[slot, : run.height, pl.ds(first, SPAN)]
                yield block, self._operand(run, k, slot, block, first), tokens

        return intrinsics.sum_products(run.steps.fold, terms, blocks, run.height)

    def _operand(self, run: Pass, k: Array, slot: Array, block: int, first: int) -> Array:
        """The [64, 64] weights of a consumer's wgmma number `block`, from input `first`."""
        (row, col), offsets = intrinsics.fragment_origin(), intrinsics.fragment_offsets(SPAN)
        row = run.tile.output_place(block, tile_roles(run.tile)[1], row, len(self.parts))
        bits = weight_bits(self.scheme)

        def load(origin: tuple[Array, Array], offsets: list[tuple[int, int]], size: int) -> Array:
            in_bytes = [(down, self._bytes(across)) for down, across in offsets]
            place = origin[0], self._bytes(origin[1])
            return intrinsics.load_codes(run.weights_smem[0], slot, *place, in_bytes, size)

        if self.transposed:  # The two codes of a pair lie in different rows.
            origin, offsets = (col, row), [(first + across, down) for down, across in offsets]
            low, high = (load(origin, offsets[i::2], 1) for i in (0, 1))
            if bits == 4:
                low, high = ((codes >> 4 * (row & 1)) & 15 for codes in (low, high))
            pairs = low | high << bits
        else:
            origin, offsets = (row, col), [(down, first + across) for down, across in offsets]
            pairs = load(origin, offsets[::2], bits // 4)
        dtype, entries = run.rows_smem.dtype, self._entries(run, k, slot, origin, offsets)
        values = _codec(self.scheme).decode(self.scheme, pairs, entries, dtype)
        return intrinsics.fragment(values.astype(dtype))

    def _entries(
        self,
        run: Pass,
        k: Array,
        slot: Array,
        origin: tuple[Any, Any],
        offsets: Sequence[tuple[int, int]],
    ) -> list[Array]:
        """Each table's entries for the elements of a stage at `offsets` from `origin`."""
        height, breadth = self._box(run.tile)
        part, place = divide(origin[0], height // len(self.parts))
        offset = self.parts[0].offset + part * (self.parts[-1].offset - self.parts[0].offset)
        row, col = self._corner(run.tile, run.work, k * run.tile.depth, offset)
        source = run.work.group, row + place, col
        return [
            table.read(source, breadth, smem, slot, origin, offsets)
            for table, smem in zip(self._any.tables, run.weights_smem[1], strict=True)
        ]

    @property
    def _any(self) -> Stored:
        """Every segment of every part has the same shapes."""
        return self.parts[0].segments[0]

    def _box(self, tile: Tile) -> tuple[int, int]:
        """A stage's stored rows, and the weights in each."""
        return (tile.depth, tile.span) if self.transposed else (tile.span, tile.depth)

    def _corner(self, tile: Tile, work: Work, k: Array, offset: Any) -> tuple[Array, Array]:
        """The stored row and column at which a part's share of the stage from input `k` starts."""
        output = offset + work.col_tile * (tile.span // len(self.parts))
        return (divide(k, self._any.values.shape[1])[1], output) if self.transposed else (output, k)

    def _bytes(self, weights: Any) -> Any:
        return weights >> 1 if weight_bits(self.scheme) == 4 else weights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fp8Weights(DecodedWeights):
    """For rows in fp8 too. Each step's product is scaled and added in float32 outside the tensor
    cores, whose own fp8 sums keep only some 14 bits."""

    def multiply(self, run: Pass) -> list[Array]:
        (row, col), offsets = intrinsics.fragment_origin(), intrinsics.fragment_offsets(run.height)
        sharer = tile_roles(run.tile)[1]
        firsts = [run.tile.first_output(block, sharer) for block in range(run.tile.cols // MMA_M)]

        def step(k: Array, slot: Array, totals: list[Array]) -> list[Array]:
            scales = {
                across: intrinsics.load(run.row_scales_smem, slot, col + across, 0)
                for down, across in offsets
                if down == 0
            }
            by_token = intrinsics.pack([scales[across] for _, across in offsets])
            for block, first in enumerate(firsts):
                downs = [(down, 0) for down, _ in offsets]
                [by_output] = self._entries(run, k, slot, (first + row, 0), downs)
                product = intrinsics.multiply_fp8(
                    run.weights_smem[0], run.rows_smem, slot, first, run.height
                )
                totals[block] += product * (by_output * by_token)
            return totals

        zeros = intrinsics.pack([jnp.float32(0)] * len(offsets))
        return [intrinsics.fragment(total) for total in run.steps.fold(step, [zeros] * len(firsts))]


def quantized_weights(
    parts: Sequence[Part], width: int, transposed: bool, streamed: bool
) -> DecodedWeights:
    """For parts whose segments are `QuantizedWeight`s."""
    scheme = parts[0].segments[0].scheme
    stored = tuple(Part(tuple(map(Stored.of, part.segments)), part.offset) for part in parts)
    kind = Fp8Weights if scheme.fp8 and not transposed else DecodedWeights
    return kind(stored, width, streamed, scheme=scheme, transposed=transposed)
