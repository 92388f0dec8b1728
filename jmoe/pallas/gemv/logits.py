"""The kernel for a router's float32 logits, whose matrix has too few outputs to fill the SMs.

A block takes a few tokens by a few outputs, and its 16 warps split the contraction. All sizes of
tile deal out the inputs alike and add the sums in one order, so the kernel is batch-invariant.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.checks import static
from jmoe.pallas.gemv import ptx
from jmoe.pallas.gemv.block import quad_and_thread
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import QUAD, QUADS, THREADS, WARPS, Ref
from jmoe.pallas.simt.launch import Target, block_index, launch, warpgroup_index
from jmoe.pallas.simt.slab import PIECE
from jmoe.pallas.simt.warp import divide, live_count, warp_and_lane

_WARPGROUPS = 4
_SPLITS = _WARPGROUPS * WARPS
_STRIP = QUAD * PIECE  # The inputs that a warp takes at a time.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """A weight [outputs, D], or [D, outputs] in the other layout. With none the logits are 0."""

    weight: Array | None
    bias: Array | None
    outputs: int = static()
    layout: str = static(default="out_in")

    def load(self, output: Array, col: Array, where: Array) -> Array:
        """A piece of an output's weights."""
        where &= output < self.outputs
        if self.layout == "out_in":
            return intrinsics.load(self.weight, output, col, where=where, width=PIECE)
        cols = (col + i for i in range(PIECE))
        return intrinsics.pack([intrinsics.load(self.weight, c, output, where=where) for c in cols])


class _Tile(NamedTuple):
    tokens: int  # The tensor cores take 16 at a time, and 8 outputs. A smaller tile wastes some.
    outputs: int
    batch: int  # The strips that a warp keeps in flight, if they have 16-bit weights.

    def grid(self, tokens: int, matrices: Sequence[Matrix]) -> tuple[int, list[int]]:
        """The tiles down the tokens, and those across each matrix."""
        return pl.cdiv(tokens, self.tokens), [pl.cdiv(m.outputs, self.outputs) for m in matrices]


_SMALL = [_Tile(tokens, outputs, 7) for tokens in (1, 2, 4, 8, 16) for outputs in (2, 4, 8)]
_LARGE = _Tile(32, 32, 2)


def _best_tile(tokens: int, matrices: Sequence[Matrix], cores: int) -> _Tile:
    """A block is bound by the rows that it loads, so take the fewest that one wave allows."""

    def blocks(tile: _Tile) -> int:
        down, across = tile.grid(tokens, matrices)
        return down * sum(across)

    if fitting := [tile for tile in _SMALL if blocks(tile) <= cores]:
        return min(fitting, key=lambda tile: tile.tokens + tile.outputs)
    return _SMALL[-1] if blocks(_SMALL[-1]) <= 2 * cores else _LARGE


def logits(
    x: Array,
    matrices: Sequence[Matrix],
    live_tokens: Array | None,
    target: Target,
    upcoming: Sequence[Array] = (),
) -> list[Array]:
    """The product [T, outputs] of x with each of the matrices.

    DRAM would idle while the tokens are routed, so the kernel ends by asking for the `upcoming`
    arrays to be brought into L2.
    """
    tile = _best_tile(len(x), matrices, target.cores)
    down, across = tile.grid(len(x), matrices)

    def body(inputs: tuple[Any, ...], outputs: list[Ref], scratch: Any) -> None:
        x_gmem, matrices, live_gmem, upcoming = inputs
        row, col = divide(block_index(), sum(across))
        intrinsics.follow_previous_kernel()
        live, firsts = live_count(live_gmem, len(x)), itertools.accumulate(across, initial=0)
        for matrix, out_gmem, first, count in zip(matrices, outputs, firsts, across, strict=False):
            corner = row * tile.tokens, (col - first) * tile.outputs
            block = _Block(tile, x_gmem, live, matrix, *corner, *scratch)
            pl.when((col >= first) & (col < first + count))(functools.partial(block.run, out_gmem))
        for array in upcoming:
            _prefetch(array, down * sum(across))

    types = [jax.ShapeDtypeStruct((len(x), matrix.outputs), jnp.float32) for matrix in matrices]
    sums_type = plgpu.SMEM((_SPLITS, tile.tokens, tile.outputs), jnp.float32)
    return launch(
        body,
        (x, list(matrices), live_tokens, [array.reshape(-1) for array in upcoming]),
        types,
        (sums_type, plgpu.Barrier(num_arrivals=_WARPGROUPS)),
        name="logits",
        target=target,
        blocks=down * sum(across),
        warpgroups=_WARPGROUPS,
    )


def _prefetch(array: Ref, blocks: int) -> None:
    """Prefetches this block's share of a flat array, in whole cache lines but for the last."""
    line = 128 // array.dtype.itemsize
    share = pl.cdiv(array.shape[0], blocks * line) * line
    first = block_index() * share
    count = jnp.minimum(array.shape[0] - first, share)
    where = (count > 0) & (warpgroup_index() == 0) & (intrinsics.thread_index() == 0)
    intrinsics.prefetch_run(array, first, count=count, where=where)


@dataclasses.dataclass(frozen=True)
class _Block:
    """The program of one block."""

    tile: _Tile
    x_gmem: Ref
    live_tokens: Array
    matrix: Matrix
    first_token: Array
    first_output: Array
    sums_smem: Ref
    barrier: Ref

    def run(self, out_gmem: Ref) -> None:
        splits = 0 if self.matrix.weight is None else _SPLITS
        if splits:
            self._share(self._multiply())
        size = self.tile.tokens * self.tile.outputs
        for first in range(0, size, _WARPGROUPS * THREADS):
            place = first + warpgroup_index() * THREADS + intrinsics.thread_index()
            row, col = divide(place, self.tile.outputs)
            token, output = self.first_token + row, self.first_output + col
            where = (place < size) & (token < self.live_tokens) & (output < self.matrix.outputs)
            terms = [
                intrinsics.load(self.sums_smem, i, row, col, where=where) for i in range(splits)
            ]
            if self.matrix.bias is not None:
                terms.append(intrinsics.load(self.matrix.bias, output, where=where))
            intrinsics.store(out_gmem, token, output, value=sum(terms, jnp.float32(0)), where=where)

    @property
    def _split(self) -> Array:
        return warpgroup_index() * WARPS + warp_and_lane()[0]

    @property
    def _corners(self) -> list[tuple[int, int]]:
        """The first token and output of each product, which is 16 tokens by 8 outputs."""
        tops, lefts = range(0, self.tile.tokens, 2 * QUADS), range(0, self.tile.outputs, QUADS)
        return [(top, left) for left in lefts for top in tops]

    def _multiply(self) -> list[Array]:
        """The warp's sums over its strips, as `ptx.dot` gives them for each of the corners."""
        assert self.matrix.weight is not None
        width, dtypes = self.x_gmem.shape[1], (self.x_gmem.dtype, self.matrix.weight.dtype)
        strips, (quad, thread) = pl.cdiv(width, _SPLITS * _STRIP), quad_and_thread()
        packed = dtypes[0] == dtypes[1] and self.matrix.layout == "out_in"
        batch = min(strips, self.tile.batch if packed else self.tile.batch // 2)
        x_terms, weight_terms = (functools.partial(_terms, own, dtypes) for own in dtypes)

        def load(strip: Array) -> tuple[dict[int, Array], dict[int, Array]]:
            col, tokens = (strip * _SPLITS + self._split) * _STRIP + thread * PIECE, {}
            for top in range(0, max(self.tile.tokens, 2 * QUADS), QUADS):
                token = self.first_token + top + quad
                where = (top + quad < self.tile.tokens) & (token < self.live_tokens) & (col < width)
                tokens[top] = intrinsics.load(self.x_gmem, token, col, where=where, width=PIECE)
            lefts, output = range(0, self.tile.outputs, QUADS), self.first_output + quad
            where = (quad < self.tile.outputs) & (col < width)
            return tokens, {left: self.matrix.load(output + left, col, where) for left in lefts}

        def add_batch(step: Array, sums: list[Array]) -> list[Array]:
            loaded = [load(step * batch + i) for i in range(batch)]
            # Without this barrier, ptxas would put off some loads to save registers.
            intrinsics.sync_threads("warp")
            for (tokens, weights), (i, (top, left)) in itertools.product(
                loaded, enumerate(self._corners)
            ):
                lines = zip(x_terms(tokens[top]), x_terms(tokens[top + QUADS]), strict=True)
                for pair, vectors in itertools.product(lines, weight_terms(weights[left])):
                    sums[i] += ptx.dot(pair, vectors)
            return sums

        steps = lax.optimization_barrier(jnp.int32(pl.cdiv(strips, batch)))  # Not to be unrolled.
        return lax.fori_loop(0, steps, add_batch, [intrinsics.zeros(4)] * len(self._corners))

    def _share(self, sums: list[Array]) -> None:
        """Leaves every warp's sums in shared memory."""
        quad, thread = quad_and_thread()
        for (top, left), four in zip(self._corners, map(intrinsics.unpack, sums), strict=True):
            for row, pair in (top, four[:2]), (top + QUADS, four[2:]):
                place = self._split, row + quad, left + 2 * thread
                where = (row + quad < self.tile.tokens) & (2 * thread < self.tile.outputs)
                value, run = intrinsics.pack(pair), min(QUAD, self.tile.outputs // 2)
                intrinsics.store(self.sums_smem, *place, value=value, where=where, run=run)
        intrinsics.meet(self.barrier, _WARPGROUPS)


def _terms(stored: Any, both: tuple[Any, Any], values: Array) -> list[Array]:
    """16-bit floats whose sum is exactly `values`, which were widened from the dtype `stored`.

    Unless `both` operands have one dtype, the terms are bfloat16s of eight significant bits each.
    """
    if both[0] == both[1]:
        return [values.astype(stored)]
    terms = []
    for _ in range({"bfloat16": 0, "float16": 1}.get(jnp.dtype(stored).name, 2)):
        top = lax.bitcast_convert_type(values, jnp.int32) & -(1 << 16)
        terms.append(lax.bitcast_convert_type(top, jnp.float32))
        values -= terms[-1]
    return [term.astype(jnp.bfloat16) for term in (*terms, values)]
