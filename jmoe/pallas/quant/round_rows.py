"""The kernel that rounds a GEMM's rows to fp8, where its weights are fp8."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.checks import static
from jmoe.pallas.quant.live_rows import LiveRows, Share, Walk
from jmoe.pallas.quant.rounding import Piece, rounded_types
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import WARP, WARPS, Ref
from jmoe.pallas.simt.launch import Target, launch
from jmoe.pallas.simt.slab import PIECE
from jmoe.pallas.simt.warp import warp_and_lane


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Copies:
    """The places of each token's copies, among the `count` rows of a plan."""

    row_of_pair: Array
    top_k: int = static()
    count: int = static()

    def for_rows(self, token: Array, live: Array, visit: Callable[[Array], None]) -> None:
        """Calls `visit(row)` for each choice that the warpgroup's one token has on this card."""

        @pl.loop(0, self.top_k)
        def _(choice: Array) -> None:
            row = intrinsics.load(self.row_of_pair, token * self.top_k + choice, where=live)
            pl.when(intrinsics.uniform(jnp.where(live, row, -1)) >= 0)(lambda: visit(row))


class _Inputs(NamedTuple):
    rows: Array
    input_scales: list[Array]
    live: LiveRows
    copies: Copies | None


def round_rows(
    rows: Array,
    live: LiveRows,
    group: int,
    input_scales: Sequence[Array],
    target: Target,
    holds: Any = None,
    copies: Copies | None = None,
) -> tuple[Array, Array]:
    """Rounds the live rows to e4m3, and returns them with their scales.

    There is a scale for every `group` columns, or for each whole row if `group` is 0. If there are
    static `input_scales`, the largest of them serves every row. If the kernel holds nothing for the
    next one, it releases that one at once. With `copies`, which need a `group`, the rows are
    tokens and the results are in the order of the plan.
    """
    inputs = _Inputs(rows, [scale.reshape(1) for scale in input_scales], live, copies)
    whole = not group and not inputs.input_scales  # A team must then find the row's one scale.
    walk, width = Walk(rows, live, whole, uniform=bool(copies)), rows.shape[1]

    def body(inputs: _Inputs, outputs: tuple[Ref, Ref], largest_smem: Ref) -> None:
        def visit(share: Share) -> None:
            if whole:
                _round_whole(share, walk.batches, outputs, largest_smem)
            else:
                _round_batch(share, group or width, inputs, outputs)

        intrinsics.follow_previous_kernel()
        walk.for_shares(inputs.rows, inputs.live, visit)

    return launch(
        body,
        inputs,
        rounded_types(copies.count if copies else len(rows), width, group),
        plgpu.SMEM((WARPS,), jnp.float32) if whole and walk.team > WARP else None,
        name="quantize",
        target=target,
        blocks=walk.blocks,
        holds=holds,
        release_at_start=holds is None,
    )


def _round_batch(share: Share, group: int, inputs: _Inputs, outputs: tuple[Ref, Ref]) -> None:
    """Rounds one batch of strips, with the static scale or else a scale for each group."""
    statics = [intrinsics.load(scale, 0) for scale in inputs.input_scales]
    pieces = share.load(share.number)
    scales = [functools.reduce(jnp.maximum, statics or [piece.scale(group)]) for piece in pieces]

    def store(row: Array) -> None:
        for piece, scale in zip(pieces, scales, strict=True):
            piece._replace(row=row).store(outputs, scale, group)

    if inputs.copies:
        inputs.copies.for_rows(share.row, share.live, store)
    else:
        store(share.row)


def _round_whole(share: Share, batches: int, outputs: tuple[Ref, Ref], largest_smem: Ref) -> None:
    """Rounds the whole row with one scale, which follows from its largest magnitude."""

    def widen(pieces: list[Piece], largest: Array) -> Array:
        return functools.reduce(jnp.maximum, [jnp.abs(p.values) for p in pieces], largest)

    def store(pieces: list[Piece]) -> None:
        for piece in pieces:
            piece.store(outputs, scale, share.rows.shape[1])

    # The first batch stays in registers, and the others are read twice.
    kept = share.load(0)
    largest = widen(kept[1:], jnp.abs(kept[0].values))
    largest = lax.fori_loop(1, batches, lambda i, most: widen(share.load(i), most), largest)
    scale = kept[0]._replace(values=largest).scale(WARP * PIECE)
    if share.team > WARP:
        warp, lane = warp_and_lane()
        intrinsics.sync_threads()  # Every thread must have read the previous row's scales.
        intrinsics.assign(largest_smem, warp, value=scale, where=lane == 0)
        intrinsics.sync_threads()
        scales = intrinsics.unpack(intrinsics.load(largest_smem, 0, width=WARPS))
        scale = functools.reduce(jnp.maximum, scales)
    store(kept)
    pl.loop(1, batches)(lambda i: store(share.load(i)))
