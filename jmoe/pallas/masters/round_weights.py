"""The kernels that round a master weight to 16 bits or to a format.

For a format, each thread holds a patch of `patches.py`, whose rows are outputs.

A scale that covers more than a tile needs the largest magnitude beforehand. A first kernel then
surveys the masters, and only those formats read them twice.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.experts import in_out
from jmoe.masters import Rounding
from jmoe.pallas.masters.encoders import ENCODERS
from jmoe.pallas.masters.patches import PATCH_COLS, PATCH_ROWS, patch_corner, transposed
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import THREADS, WARP, WARPS, Ref
from jmoe.pallas.simt.launch import Target, block_index, launch
from jmoe.pallas.simt.slab import PIECE, ROW_THREADS
from jmoe.pallas.simt.warp import across_lanes, divide, warp_and_lane
from jmoe.quant.format import Parts, Scheme
from jmoe.quant.fp8 import BLOCK

_BATCH = 8  # The number of pieces that a thread of the cast keeps in flight.


def round_weight(master: Array, rounding: Rounding, target: Target) -> Array | Parts:
    """The master in 16 bits and in its own layout, or else the arrays of a quantised weight."""
    if rounding.scheme is None:
        return _cast(master, rounding.compute, target)
    inputs, outputs = in_out(master, rounding.layout)
    sections = 1 + rounding.scheme.halves
    grid = _Grid(rounding, len(master), sections, outputs // sections, inputs)
    survey = rounding.across_devices(_survey(master, grid, target)) if rounding.span else None
    return _encode(master, survey, grid, target)


def _cast(master: Array, dtype: str, target: Target) -> Array:
    matrices, strip = master.reshape(len(master), -1), THREADS * PIECE
    size = matrices.shape[1]
    shares = pl.cdiv(size, _BATCH * strip)

    def body(master_gmem: Ref, out_gmem: Ref, _: tuple) -> None:
        intrinsics.follow_previous_kernel()
        expert, share = divide(block_index(), shares)
        first = share * (_BATCH * strip) + intrinsics.thread_index() * PIECE
        places = [first + i * strip for i in range(_BATCH)]
        pieces = [
            intrinsics.load(master_gmem, expert, p, where=p < size, width=PIECE) for p in places
        ]
        run = math.gcd(THREADS, size // PIECE)
        for place, piece in zip(places, pieces, strict=True):
            intrinsics.store(out_gmem, expert, place, value=piece, where=place < size, run=run)

    out = jax.ShapeDtypeStruct(matrices.shape, dtype)
    cast = launch(
        body, matrices, out, name="cast_weights", target=target, blocks=len(master) * shares
    )
    return cast.reshape(master.shape)


@dataclasses.dataclass(frozen=True)
class _Grid:
    """The tiles of a weight. A *band* is all the tiles of the same outputs.

    Bands restart at each of the `sections` of `height` outputs, which share no scale.
    """

    rounding: Rounding
    experts: int
    sections: int
    height: int
    inputs: int

    @property
    def scheme(self) -> Scheme:
        assert self.rounding.scheme is not None
        return self.rounding.scheme

    @property
    def bands(self) -> int:
        """The number of bands in a section."""
        return pl.cdiv(self.height, BLOCK)

    @property
    def tiles(self) -> int:
        """The number of tiles in a band."""
        return pl.cdiv(self.inputs, BLOCK)

    @property
    def all_bands(self) -> int:
        return self.experts * self.sections * self.bands

    def patch(self, band: Array, tile: Array | int) -> "_Patch":
        """This thread's patch of a tile. `band` counts through all the sections and experts."""
        section, band = divide(band, self.bands)
        row, col = patch_corner()
        row, col = band * BLOCK + row, tile * BLOCK + col
        live = (row < self.height) & (col < self.inputs)
        return _Patch(self, *divide(section, self.sections), row, col, live)


class _Patch(NamedTuple):
    grid: _Grid
    expert: Array
    section: Array
    row: Array  # The first output, within the section.
    col: Array
    live: Array

    @property
    def output(self) -> Array:
        return self.section * self.grid.height + self.row

    def load(self, master_gmem: Ref) -> list[Array]:
        """A thread vector for each output, which holds zeros if the patch is not live."""
        load = functools.partial(intrinsics.load, master_gmem, self.expert, where=self.live)
        if self.grid.rounding.layout == "out_in":
            return [load(self.output + i, self.col, width=PATCH_COLS) for i in range(PATCH_ROWS)]
        return transposed(
            [load(self.col + i, self.output, width=PATCH_ROWS) for i in range(PATCH_COLS)]
        )

    def store_codes(self, values_gmem: Ref, i: int, codes: Array) -> None:
        """Stores the codes of the patch's output `i`."""
        packing = self.grid.inputs // values_gmem.shape[2]
        if packing == 2:
            nibbles = intrinsics.unpack(codes)
            codes = intrinsics.pack(
                [nibbles[j] | nibbles[j + 1] << 4 for j in range(0, PATCH_COLS, 2)]
            )
        place = self.expert, self.output + i, divide(self.col, packing)[0]
        run = math.gcd(ROW_THREADS, self.grid.inputs // PATCH_COLS)
        intrinsics.store(values_gmem, *place, value=codes, where=self.live, run=run)

    def store_scale(self, table_gmem: Ref, i: int, scale: Array, down: int, across: int) -> None:
        """Stores the scale of `down` outputs by `across` inputs, if they start at output `i`."""
        if i % down:
            return
        (row, below), (col, beside) = divide(self.row + i, down), divide(self.col, across)
        row += self.section * pl.cdiv(self.grid.height, down)
        first = self.live & (below == 0) & (beside == 0)
        run = math.gcd(ROW_THREADS, self.grid.inputs // PATCH_COLS) if across == PATCH_COLS else 1
        intrinsics.store(table_gmem, self.expert, row, col, value=scale, where=first, run=run)


def _survey(master: Array, grid: _Grid, target: Target) -> Array:
    """The largest magnitude of each output, or of each band if a scale spans the outputs."""
    by_row = grid.rounding.span == "row"

    def body(master_gmem: Ref, out_gmem: Ref, warps_smem: Ref) -> None:
        intrinsics.follow_previous_kernel()

        def widen(tile: Array, sizes: list[Array]) -> list[Array]:
            rows = grid.patch(block_index(), tile).load(master_gmem)
            return [*map(jnp.maximum, sizes, map(_largest, rows))]

        sizes = lax.fori_loop(
            0, grid.tiles, widen, [intrinsics.per_thread(jnp.float32(0))] * PATCH_ROWS
        )
        patch = grid.patch(block_index(), 0)
        first = patch.live & (patch.col == 0)
        if by_row:
            value = intrinsics.pack([across_lanes(jnp.maximum, [s], ROW_THREADS) for s in sizes])
            intrinsics.store(out_gmem, patch.expert, patch.output, value=value, where=first)
        else:
            value, place = _across_block(sizes, warps_smem), divide(block_index(), entries)
            intrinsics.store(out_gmem, *place, value=value, where=intrinsics.thread_index() == 0)

    entries = grid.sections * (grid.height if by_row else grid.bands)
    out, scratch = jax.ShapeDtypeStruct((grid.experts, entries), jnp.float32), _warps_type()
    return launch(
        body, master, out, scratch, name="survey_weights", target=target, blocks=grid.all_bands
    )


def _encode(master: Array, survey: Array | None, grid: _Grid, target: Target) -> Parts:
    scheme, span, types = grid.scheme, grid.rounding.span, grid.rounding.types(master)
    down = {"fp8_block": BLOCK, "fp8_tensor": grid.height}.get(scheme.format, 1)

    def body(inputs: tuple[Ref, Ref], out: Parts, warps_smem: Ref) -> None:
        intrinsics.follow_previous_kernel()
        (master_gmem, survey_gmem), patch = inputs, grid.patch(*divide(block_index(), grid.tiles))
        rows = patch.load(master_gmem)
        overall = _largest_of_section(survey_gmem, patch) if span == "matrix" else None
        if span == "row":
            place, where = (patch.expert, patch.output), patch.live
            sizes = intrinsics.unpack(
                intrinsics.load(survey_gmem, *place, where=where, width=PATCH_ROWS)
            )
        elif overall is not None and not scheme.group:
            sizes = [overall] * PATCH_ROWS
        elif down > 1:
            sizes = [_across_block([*map(_largest, rows)], warps_smem)] * PATCH_ROWS
        else:
            sizes = [_largest(row, lanes=scheme.group // PATCH_COLS) for row in rows]

        for i, (row, size) in enumerate(zip(rows, sizes, strict=True)):
            rounded = ENCODERS[scheme.format](scheme, row, size, overall)
            patch.store_codes(out.values, i, rounded.values)
            patch.store_scale(out.scales, i, rounded.scales, down, scheme.group or grid.inputs)
            if rounded.global_scale is not None:
                patch.store_scale(
                    out.global_scale, i, rounded.global_scale, grid.height, grid.inputs
                )

    tables = jax.tree.map(lambda t: jax.ShapeDtypeStruct((*t.shape, 1, 1)[:3], t.dtype), types)
    blocks, scratch = grid.all_bands * grid.tiles, _warps_type()
    parts = launch(
        body, (master, survey), tables, scratch, name="round_weights", target=target, blocks=blocks
    )
    return jax.tree.map(lambda array, like: array.reshape(like.shape), parts, types)


def _largest(values: Array, lanes: int = 1) -> Array:
    """The largest magnitude in the thread vectors of `lanes` neighbours, or NaN if there is one."""
    return across_lanes(jnp.maximum, intrinsics.unpack(jnp.abs(values)), lanes)


def _largest_of_section(survey_gmem: Ref, patch: _Patch) -> Array:
    bands, (_, lane) = patch.grid.bands, warp_and_lane()
    sizes = [
        intrinsics.load(survey_gmem, patch.expert, patch.section * bands + band, where=band < bands)
        for band in (first + lane for first in range(0, bands, WARP))
    ]
    return across_lanes(jnp.maximum, sizes, WARP)


def _warps_type() -> Ref:
    return plgpu.SMEM((WARPS,), jnp.float32)


def _across_block(sizes: list[Array], warps_smem: Ref) -> Array:
    """The largest of all the threads' `sizes`. A block may call this once."""
    warp, lane = warp_and_lane()
    intrinsics.assign(
        warps_smem, warp, value=across_lanes(jnp.maximum, sizes, WARP), where=lane == 0
    )
    intrinsics.sync_threads()
    return _largest(intrinsics.load(warps_smem, 0, width=WARPS))
