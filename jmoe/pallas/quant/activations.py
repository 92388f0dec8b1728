"""Rounding the rows that meet fp8 weights to fp8 too."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jmoe.checks import static
from jmoe.experts import scheme_of
from jmoe.pallas import intrinsics
from jmoe.pallas.intrinsics import THREADS, WARP, Ref
from jmoe.pallas.launch import Target, block_index, launch
from jmoe.pallas.quant.table import Table
from jmoe.pallas.rows import Rows
from jmoe.pallas.schedule import Groups
from jmoe.pallas.warp import across_lanes, divide, live_count
from jmoe.quant.fp8 import E4M3, LARGEST

_PIECE = 8  # Elements in a thread's 16 bytes.
_BATCH = 8  # Pieces that a thread keeps in flight.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Live:
    """Which rows are in use: those of the live tokens, or of `groups` with a stride."""

    tokens: int = static()
    live_tokens: Array | None = None
    row_of_pair: Array | None = None  # For rows in the order of a plan.
    groups: Groups | None = None

    def row(self, index: Array, rows: int) -> tuple[Array, Array]:
        """The row for each index below `rows`, and whether there is one."""
        live = index < live_count(self.live_tokens, self.tokens) * (rows // self.tokens)
        if self.row_of_pair is not None:
            row = intrinsics.load(self.row_of_pair, index, where=live)
            return row, live & (row >= 0)
        return index, live if self.groups is None else self.groups.covers(index)


class _Inputs(NamedTuple):
    rows: Array
    input_scales: list[Array]  # Static ones, if any. The largest serves every row.
    live: Live


def rows_for(weights: Sequence[Any], rows: Rows, live: Live, target: Target) -> Rows:
    """The rows as a projection's weights take them: in fp8 if they are."""
    scheme = scheme_of(weights[0])
    if scheme is None or not scheme.fp8:
        return rows
    statics = [weight.input_scale.reshape(1) for weight in weights if scheme.static]
    values, scales = _quantize(_Inputs(rows.array, statics, live), scheme.group, target)
    return dataclasses.replace(rows, array=values, scales=Table.by_row(scales, scheme.group))


def _quantize(inputs: _Inputs, group: int, target: Target) -> tuple[Array, Array]:
    """The live rows in e4m3, and their scales: one for every `group` columns, or with 0 for all."""
    count, width = inputs.rows.shape
    groups, length = pl.cdiv(width, group or width), group or width
    lanes = group // _PIECE or WARP  # The threads that share a scale.
    pieces = pl.cdiv(length, lanes * _PIECE)
    batch = min(pieces, _BATCH)

    def body(inputs: _Inputs, outputs: tuple[Ref, Ref], _: object) -> None:
        team, lane = divide(intrinsics.thread_index(), lanes)
        index, run = divide(block_index() * (THREADS // lanes) + team, groups)
        intrinsics.follow_previous_kernel()
        row, live = inputs.live.row(index, count)

        def load_batch(step: Array) -> list[tuple[Array, Array, Array]]:
            places = [((step * batch + i) * lanes + lane) * _PIECE for i in range(batch)]
            cols = [run * length + place for place in places]
            wanted = [live & (col < width) for col in cols]
            return [
                (col, where, intrinsics.load(inputs.rows, row, col, where=where, width=_PIECE))
                for col, where in zip(cols, wanted, strict=True)
            ]

        def widen(step: Array, largest: Array) -> Array:
            sizes = [jnp.abs(values) for *_, values in load_batch(step)]
            return functools.reduce(jnp.maximum, sizes, largest)

        if not inputs.input_scales:
            zeros = intrinsics.pack([jnp.float32(0)] * _PIECE)
            largest = lax.fori_loop(0, pl.cdiv(pieces, batch), widen, zeros)
            scale = across_lanes(jnp.maximum, intrinsics.unpack(largest), lanes) * (1 / LARGEST)
        else:
            scale = functools.reduce(
                jnp.maximum, [intrinsics.load(s, 0) for s in inputs.input_scales]
            )
        intrinsics.store(outputs[1], row, run, value=scale, where=live & (lane == 0))
        inverse = jnp.where(jnp.abs(scale) < jnp.finfo(jnp.float32).tiny, 0, 1 / scale)

        def store_batch(step: Array) -> None:
            for col, where, values in load_batch(step):
                intrinsics.store(outputs[0], row, col, value=values * inverse, where=where, run=8)

        pl.loop(0, pl.cdiv(pieces, batch))(store_batch)

    types = (
        jax.ShapeDtypeStruct((count, width), E4M3),
        jax.ShapeDtypeStruct((count, groups), jnp.float32),
    )
    blocks = pl.cdiv(count * groups * lanes, THREADS)
    return launch(body, inputs, types, name="quantize", target=target, blocks=blocks)
