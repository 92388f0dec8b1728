"""Bringing a tile's rows into the stages: by cp.async if they are gathered, or else by TMA."""

from collections.abc import Callable
from typing import Any

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas.gemm.rows import Rows
from jmoe.pallas.gemm.schedule import Work
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.mma.ptx import byte_stages
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import THREADS, Ref
from jmoe.pallas.simt.slab import slab_places
from jmoe.pallas.sm90 import ptx
from jmoe.pallas.sm90.ptx import BOX_ROWS, FP8_DEPTH, SWIZZLED
from jmoe.pallas.sm90.ring import Steps


def promotions(tile: Tile) -> int:
    """The number of fp8 products in a stage, each of which is scaled and added in float32."""
    return pl.cdiv(tile.depth, FP8_DEPTH)


def scale_steps(tile: Tile) -> int:
    """The number of steps whose row scales are copied together.

    A row's copy takes a cycle of shared memory whether it has 4 bytes or 16, and a swapped tile's
    wgmmas leave few cycles. A tile that takes turns would lose a stage to the larger buffer.
    """
    return 4 if tile.swapped and not tile.turns else 1


def row_stages_type(rows: Rows, tile: Tile, stages: int) -> tuple[Ref, Ref | None]:
    """The shared memory for the rows, and for their scales if those change along a row."""
    dtype, pitch = rows.array.dtype, _pitch(rows, tile)
    if rows.scales is None:
        return plgpu.SMEM((stages, tile.rows, pitch), dtype, transforms=SWIZZLED), None
    scales = rows.scales.stages_type(stages, tile.rows, pitch * scale_steps(tile))
    return byte_stages(stages, tile.rows, pitch, dtype), scales if rows.scales.across else None


def row_stage_bytes(tile: Tile, fp8: bool) -> int:
    """The most bytes that one stage of `row_stages_type` takes."""
    in_fp8 = promotions(tile) * (FP8_DEPTH + 4 * scale_steps(tile))
    return tile.rows * (in_fp8 if fp8 else 2 * tile.depth)


def needs_gather(rows: Rows, tile: Tile) -> bool:
    """Whether some rows come by cp.async. If not, a tile's last box runs past its live rows."""
    return not (rows.intermediate and _fits_boxes(rows, tile))


def gatherer(
    rows: Rows, tile: Tile, work: Work, steps: Steps, stages: Any, aligned: bool
) -> Callable[..., None]:
    """Returns `gather(k, col, slot, barriers, index)`, which starts to copy the rows of step k.

    `aligned` promises that `col` is k times the tile's depth.
    """
    (rows_smem, scales_smem), together = stages, scale_steps(tile)
    boxed, gathered = _fits_boxes(rows, tile), needs_gather(rows, tile)
    assert aligned or together == 1

    def located(places: list[Array]) -> list[tuple[Array, Array]]:
        pairs = rows.look_up(work.first_row, work.live_rows, places)
        return [*zip(places, rows.sources(pairs, work.live_rows, places), strict=True)]

    first = (work.live_rows + (0 if gathered else BOX_ROWS - 1)) & -BOX_ROWS if boxed else 0
    places = slab_places(BOX_ROWS if boxed else tile.rows) if gathered else []
    sources = [source for _, source in located([first + place for place in places])]
    starts = range(0, 0 if scales_smem is None else tile.rows, THREADS)
    scaled = located([intrinsics.thread_index() + start for start in starts])

    def copy_scales(col: Array, slot: Array) -> None:
        breadth = together * _pitch(rows, tile)
        for place, source in scaled:
            assert rows.scales is not None
            rows.scales.copy((0, source, col), breadth, scales_smem, slot, place, source >= 0)

    def gather(k: Array, col: Array, slot: Array, *barrier: Any) -> None:
        # The stale bits in a dead row reach only that row's results, which are never stored.
        stage = rows_smem, slot
        if boxed:
            ptx.copy_rows(rows.array, (work.first_row, col), first, *stage, *barrier)
        if gathered:
            ptx.gather_rows(
                rows.array, sources, col, *stage, zero_fill=False, first=first, aligned=aligned
            )
        if together == 1:
            copy_scales(col, slot)
        else:
            joint, within = steps.joint_slot(k, together)
            pl.when(within == 0)(lambda: copy_scales(col, joint))

    return gather


def _pitch(rows: Rows, tile: Tile) -> int:
    """The number of elements in a staged row."""
    return tile.depth if rows.scales is None else promotions(tile) * FP8_DEPTH


def _fits_boxes(rows: Rows, tile: Tile) -> bool:
    """TMA takes whole boxes of consecutive rows. A wider stage would need too many small boxes."""
    narrow = _pitch(rows, tile) * rows.array.dtype.itemsize == 128
    return rows.pair_of_row is None and narrow and BOX_ROWS < tile.rows <= rows.count
