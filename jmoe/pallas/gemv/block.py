"""The GEMV's main loop: a block sums two lines' products with the token, over all its warps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.gemv import ptx
from jmoe.pallas.gemv.lines import Line, most_stretches, piece_inputs, stretch_inputs
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import QUAD, QUADS, WARPS, Ref
from jmoe.pallas.simt.launch import warpgroup_index
from jmoe.pallas.simt.slab import PIECE
from jmoe.pallas.simt.warp import across_lanes, divide, warp_and_lane, warp_sum
from jmoe.quant.format import Scheme


def quad_and_thread() -> tuple[Array, Array]:
    """The thread's quad in its warp, and its place in that quad."""
    return divide(warp_and_lane()[1], QUAD)


class Term(NamedTuple):
    """One matrix's share of a sum, `weight * (matrix @ rows[row])`. A negative expert has none."""

    expert: Array
    row: Array | int
    weight: Array | float
    start: Array | int = 0  # The place of the first input in the matrix's stored rows.


class Terms(NamedTuple):
    """A `number` of terms whose matrices lie in one array. `term(i)` gives one of them."""

    lines: list[Line]
    number: int
    term: Callable[[Array], Term]


class _Stretch(NamedTuple):
    term: Term
    col: Array  # Its first input.
    live: Array


def scratch_types(tile: Tile) -> tuple[Ref, Ref | None]:
    """`Block.sums_smem` and `Block.barrier`."""
    barrier = plgpu.Barrier(num_arrivals=tile.consumers) if tile.consumers > 1 else None
    return plgpu.SMEM((2 * tile.consumers, tile.cols, WARPS), jnp.float32), barrier


@dataclasses.dataclass(frozen=True)
class Block:
    """A block on its `turn`. The warps deal out the stretches in batches.

    Attributes:
        early: Whether the block loads its first weights before it waits for the previous kernel.
        sums_smem: Each warp's sums, in one half on even turns and in the other on odd ones.
    """

    tile: Tile
    scheme: Scheme | None
    rows_gmem: Ref
    early: bool
    turn: Array
    sums_smem: Ref
    barrier: Ref | None

    def sums(self, *runs: Terms) -> list[Array]:
        """The sum of all the terms, for the quad's row of each line. Every warp gets all of it."""
        totals = functools.reduce(self._add_terms, runs, [intrinsics.per_thread(0.0)] * 2)
        return self._across_warps([warp_sum([total], QUAD) for total in totals])

    def _add_terms(self, totals: list[Array], terms: Terms) -> list[Array]:
        """Adds the thread's share of the terms to its `totals`."""
        lines, count, term = terms
        length, warps = stretch_inputs(self.scheme), WARPS * self.tile.consumers
        stretches = pl.cdiv(self.rows_gmem.shape[1], length)
        batch = min(self.tile.depth // length, most_stretches(self.scheme, self.rows_gmem.dtype))

        def add_batch(step: Array, totals: list[Array]) -> list[Array]:
            first = (step * warps + warpgroup_index() * WARPS + warp_and_lane()[0]) * batch

            def stretch(number: Array | int) -> _Stretch:
                which, place = divide(first + number, stretches)
                found = term(which)
                live = (which < count) & (found.expert >= 0) & (number < batch)
                return _Stretch(found, place * length, live)

            return [*map(jnp.add, totals, self._batch_sums(lines, batch, stretch))]

        # The barrier prevents unrolling, which would take more registers.
        steps = lax.optimization_barrier(jnp.int32(pl.cdiv(count * stretches, warps * batch)))
        return lax.fori_loop(0, steps, add_batch, totals)

    def _batch_sums(
        self, lines: list[Line], batch: int, stretch: Callable[[Any], _Stretch]
    ) -> list[Array]:
        """The thread's share of each line's sum over a batch.

        Quad q loads the token's inputs for stretch q, so they take few registers. Each stretch is
        multiplied by all eight, and its own product lands in thread q // 2 of every quad.
        """
        quad, thread = quad_and_thread()
        places = [(each.term, *self._piece(each)) for each in map(stretch, range(batch))]
        fetched = [
            [line.fetch(term.expert, term.start + col, where) for line in lines]
            for term, col, where in places
        ]
        owned = [stretch(2 * thread + i) for i in (0, 1)]
        scales = [
            [line.outer_scale(term.expert, term.start + col, live) for line in lines]
            for term, col, live in owned
        ]
        if self.early:
            intrinsics.follow_previous_kernel()
        vectors = self._load_inputs(stretch(quad))
        intrinsics.sync_threads("warp")  # Else ptxas would put off some loads to save registers.

        dtype, gain = self.rows_gmem.dtype, None
        if self.scheme and self.scheme.fp8 and dtype != jnp.float16:
            dtype, (vectors, gain) = jnp.float16, _in_float16(vectors)  # e4m3 widens only to that.
        products = [
            ptx.dot([*map(Line.decode, lines, own, [dtype] * 2)], vectors) for own in fetched
        ]
        sums: list[Any] = [0.0] * len(lines)
        for i, (term, _, live) in enumerate(owned):
            own = products[i]
            for number in range(2 + i, batch, 2):
                own = intrinsics.select(thread == number // 2, products[number], own)
            if gain is not None:
                own *= intrinsics.shuffle(gain, QUAD * (2 * thread + i))
            for j, product in enumerate(intrinsics.unpack(own)[i::2]):
                sums[j] += jnp.where(live, product * scales[i][j] * term.weight, 0)
        return sums

    def _piece(self, stretch: _Stretch) -> tuple[Array, Array]:
        """The first input of the thread's piece of a stretch, and whether the piece exists."""
        col = stretch.col + quad_and_thread()[1] * piece_inputs(self.scheme)
        return col, stretch.live & (col < self.rows_gmem.shape[1])

    def _load_inputs(self, stretch: _Stretch) -> Array:
        (col, where), row = self._piece(stretch), stretch.term.row
        firsts = range(0, piece_inputs(self.scheme), PIECE)
        pieces = [ptx.load_piece(self.rows_gmem, row, col + first, where=where) for first in firsts]
        words = intrinsics.pack([word for piece in pieces for word in intrinsics.unpack(piece)])
        return intrinsics.split(words, self.rows_gmem.dtype)

    def _across_warps(self, sums: list[Array]) -> list[Array]:
        (quad, thread), groups = quad_and_thread(), self.tile.consumers
        first, outputs = (self.turn & 1) * groups, (quad, quad + QUADS)
        for output, value in zip(outputs, sums, strict=True):
            place = first + warpgroup_index(), output, warp_and_lane()[0]
            intrinsics.store(self.sums_smem, *place, value=value, where=thread == 0)
        intrinsics.meet(self.barrier, groups)

        def total(output: Array) -> Array:
            places = [(first + group, output, 0) for group in range(groups)]
            by_warp = [intrinsics.load(self.sums_smem, *place, width=WARPS) for place in places]
            return sum(intrinsics.unpack(sum(by_warp[1:], by_warp[0])), jnp.float32(0))

        return [*map(total, outputs)]


def _in_float16(values: Array) -> tuple[Array, Array]:
    """A quad's bfloat16 values in float16, and the power of two by which they have been divided.

    The largest comes near the top of float16's range, so only a value 2^29 times less loses bits.
    """
    wide = values.astype(jnp.float32)
    exponents = (lax.bitcast_convert_type(wide, jnp.int32) >> 23) & 255
    largest = jnp.clip(across_lanes(jnp.maximum, intrinsics.unpack(exponents), QUAD), 15, 254)
    inverse, gain = (
        lax.bitcast_convert_type(e << 23, jnp.float32) for e in (268 - largest, largest - 14)
    )
    return (wide * inverse).astype(jnp.float16), gain
