"""Rounding the rows that meet fp8 weights to fp8 too."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jmoe.checks import static
from jmoe.experts import scheme_of
from jmoe.pallas import intrinsics
from jmoe.pallas.intrinsics import WARP, WARPS, Ref
from jmoe.pallas.launch import Target, block_index, launch
from jmoe.pallas.quant.table import Table
from jmoe.pallas.rows import Rows
from jmoe.pallas.schedule import Groups
from jmoe.pallas.warp import across_lanes, divide, divide_up, live_count, warp_and_lane
from jmoe.quant.format import group_count
from jmoe.quant.fp8 import E4M3, LARGEST

_PIECE = 8  # Elements in a thread's 16 bytes.
_STRIP = WARP * _PIECE
_BATCH = 8  # Pieces that a thread keeps in flight.
_WARPS = 4096  # Enough to fill the GPU.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Live:
    """Which rows are in use: those of the live tokens, or of `groups` with a stride."""

    tokens: int = static()
    live_tokens: Array | None = None
    row_of_pair: Array | None = None  # For rows in the order of a plan.
    groups: Groups | None = None

    @property
    def runs(self) -> int:
        """Each has its live indices at its start."""
        return 1 if self.groups is None else self.groups.count

    def length(self, run: Array, rows: int) -> Array:
        if self.groups is not None:
            return jnp.clip(
                intrinsics.uniform(intrinsics.load(self.groups.extents, run)), 0, self.groups.stride
            )
        return live_count(self.live_tokens, self.tokens) * (rows // self.tokens)

    def row(self, index: Array, live: Array) -> tuple[Array, Array]:
        """The row for an index, and whether there is one."""
        if self.row_of_pair is None:
            return index, live
        row = intrinsics.load(self.row_of_pair, index, where=live)
        return row, live & (row >= 0)


class _Inputs(NamedTuple):
    rows: Array
    input_scales: list[Array]  # Static ones, if any. The largest serves every row.
    live: Live
    upcoming: Any


def rows_for(
    weights: Sequence[Any], rows: Rows, live: Live, target: Target, upcoming: Any = None
) -> Rows:
    """The rows as a projection's weights take them: in fp8 if they are.

    `upcoming` is what an early GEMM reads first, unless the rows come from a GEMM that had it.
    """
    scheme = scheme_of(weights[0])
    if scheme is None or not scheme.fp8:
        return rows
    statics = [weight.input_scale.reshape(1) for weight in weights if scheme.static]
    values, scales = _quantize(_Inputs(rows.array, statics, live, upcoming), scheme.group, target)
    return dataclasses.replace(rows, array=values, scales=Table.by_row(scales, scheme.group))


def _quantize(inputs: _Inputs, group: int, target: Target) -> tuple[Array, Array]:
    """The live rows in e4m3, and their scales: one for every `group` columns, or with 0 for all."""
    (count, width), runs = inputs.rows.shape, inputs.live.runs
    strips = pl.cdiv(width, _STRIP)
    # A warp takes a batch of a row's strips, or with one scale for the row all of its batches.
    batch = min(strips, _BATCH, pl.cdiv(count * strips, _WARPS) if group else _BATCH)
    shares = pl.cdiv(strips, batch) if group else 1
    blocks = pl.cdiv(count // runs * shares, WARPS)  # For each run.
    if runs > 1:  # Most of them would find only padding.
        blocks = min(blocks, pl.cdiv(_WARPS, runs))

    def body(inputs: _Inputs, outputs: tuple[Ref, Ref], _: object) -> None:
        if inputs.upcoming is None:
            intrinsics.release_next_kernel()
        intrinsics.follow_previous_kernel(release=inputs.upcoming is not None)
        run, block = divide(block_index(), blocks)
        length = inputs.live.length(run, count)

        @pl.loop(0, divide_up(divide_up(length * shares, WARPS) - block, blocks))
        def round_rows(turn: Array) -> None:
            index, share = divide((turn * blocks + block) * WARPS + warp_and_lane()[0], shares)
            row = _Row(
                inputs,
                outputs,
                *inputs.live.row(run * (count // runs) + index, index < length),
                batch,
            )
            row.round_groups(share, group) if group else row.round_whole(pl.cdiv(strips, batch))

    types = (
        jax.ShapeDtypeStruct((count, width), E4M3),
        jax.ShapeDtypeStruct((count, group_count(width, group)), jnp.float32),
    )
    return launch(body, inputs, types, name="quantize", target=target, blocks=runs * blocks)


class _Piece(NamedTuple):
    col: Array
    live: Array
    values: Array


@dataclasses.dataclass(frozen=True)
class _Row:
    """One row, as a warp rounds it."""

    inputs: _Inputs
    outputs: tuple[Ref, Ref]
    index: Array
    live: Array
    batch: int

    def round_groups(self, share: Array, group: int) -> None:
        for piece in self._load(share):
            scale = self._scale(functools.partial(jnp.abs, piece.values), group // _PIECE)
            number, within = divide(piece.col, group)
            self._store_scale(number, scale, piece.live & (within == 0))
            self._store(piece, _inverse(scale))

    def round_whole(self, batches: int) -> None:
        def widen(number: Array, largest: Array) -> Array:
            sizes = [jnp.abs(piece.values) for piece in self._load(number)]
            return functools.reduce(jnp.maximum, sizes, largest)

        zeros = intrinsics.pack([jnp.float32(0)] * _PIECE)
        scale = self._scale(lambda: lax.fori_loop(0, batches, widen, zeros), WARP)
        self._store_scale(0, scale, self.live & (warp_and_lane()[1] == 0))
        inverse = _inverse(scale)

        @pl.loop(0, batches)
        def _(number: Array) -> None:
            for piece in self._load(number):
                self._store(piece, inverse)

    def _load(self, number: Array) -> list[_Piece]:
        rows, first = self.inputs.rows, number * (self.batch * _STRIP) + warp_and_lane()[1] * _PIECE

        def piece(col: Array) -> _Piece:
            live = self.live & (col < rows.shape[1])
            return _Piece(
                col, live, intrinsics.load(rows, self.index, col, where=live, width=_PIECE)
            )

        return [piece(first + strip * _STRIP) for strip in range(self.batch)]

    def _scale(self, sizes: Callable[[], Array], lanes: int) -> Array:
        """For the `sizes` that a run of `lanes` threads hold."""
        if statics := self.inputs.input_scales:
            return functools.reduce(jnp.maximum, [intrinsics.load(s, 0) for s in statics])
        return across_lanes(jnp.maximum, intrinsics.unpack(sizes()), lanes) * (1 / LARGEST)

    def _store_scale(self, number: Array | int, scale: Array, where: Array) -> None:
        intrinsics.store(self.outputs[1], self.index, number, value=scale, where=where)

    def _store(self, piece: _Piece, inverse: Array) -> None:
        values, place = piece.values * inverse, (self.index, piece.col)
        intrinsics.store(self.outputs[0], *place, value=values, where=piece.live, run=8)


def _inverse(scale: Array) -> Array:
    return jnp.where(jnp.abs(scale) < jnp.finfo(jnp.float32).tiny, 0, 1 / scale)
