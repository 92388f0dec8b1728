"""The kernel that rounds a factor of a weight gradient to fp8.

That GEMM sums over a group's rows, and wgmma cannot transpose 8-bit operands. The rows are
therefore stored transposed, in *chunks* of 128 that each start a multiple of 128 rows into a group.
A chunk has zeros in place of any rows past its group's end.

A cotangent's chunk has a scale for each column. The activations' chunk shares one among 32
columns, which halves the arithmetic with which the GEMM adds each product to its sums.
"""

import functools
import math

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas.gemm.rows import Rows
from jmoe.pallas.gemm.schedule import Groups, RowTiling, Work
from jmoe.pallas.masters.patches import PATCH_COLS, PATCH_ROWS, patch_corner, transposed
from jmoe.pallas.quant.rounding import Piece, joint_scale, rounded_types
from jmoe.pallas.quant.scale_table import ScaleTable
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import WARP, Ref
from jmoe.pallas.simt.launch import Target, launch, warpgroup_index
from jmoe.pallas.simt.slab import ROW_THREADS
from jmoe.pallas.simt.warp import divide
from jmoe.quant.fp8 import BLOCK

SHARED_COLUMNS = WARP // ROW_THREADS * PATCH_ROWS  # The columns that one warp holds.
_WARPGROUPS = 3  # As many as fit on an SM, with a patch in each thread's registers.
# The tiles across a band. Gathered rows are rounded a band at a time, so that a token is still in
# L2 when the next group wants it.
_BAND = 4


def chunk_of(group: Array, row: Array) -> Array:
    """The chunk that starts at a row of a group. A spare one for each group saves a prefix sum."""
    return divide(row, BLOCK)[0] + group


def round_columns(rows: Rows, groups: Groups, target: Target, shared: bool) -> Rows:
    """The rows as e4m3 [chunks, width, 128]. Their width must be a multiple of 128.

    With `shared`, each run of `SHARED_COLUMNS` columns gets equal scales.
    """
    width, chunks = rows.array.shape[1], rows.count // BLOCK + groups.count
    across = math.gcd(0 if rows.pair_of_row is None else _BAND, width // BLOCK)
    blocks = min(chunks * across, target.cores)

    def body(inputs: tuple[Rows, Groups], outputs: tuple[Ref, Ref], scratch: list[Ref]) -> None:
        (rows, groups), (*tables, barrier), own = inputs, scratch, warpgroup_index()
        schedule = groups.schedule(RowTiling(BLOCK, BLOCK), across, blocks, *tables)
        intrinsics.follow_previous_kernel()
        pl.when(own == 0)(lambda: schedule.build(rows.count))
        intrinsics.meet(barrier, _WARPGROUPS)
        turns = schedule.count()

        @pl.loop(own, turns * (width // BLOCK // across), step=_WARPGROUPS)
        def _(number: Array) -> None:
            band, turn = divide(number, turns)
            work = schedule.work(turn)
            _round_tile(
                rows, work._replace(col_tile=band * across + work.col_tile), shared, outputs
            )

    values, scales = launch(
        body,
        (rows, groups),
        rounded_types(chunks * width, BLOCK, BLOCK),
        [groups.table_type(), groups.table_type(), plgpu.Barrier(num_arrivals=_WARPGROUPS)],
        name="round_columns",
        target=target,
        blocks=blocks,
        warpgroups=_WARPGROUPS,
    )
    table = ScaleTable(scales.reshape(chunks, 1, width), down=BLOCK, across=1)
    # An entry of the first axis stands for 128 rows, as a token does for its `top_k`.
    return Rows(values.reshape(chunks, width, BLOCK), top_k=BLOCK, scales=table)


def _round_tile(rows: Rows, work: Work, shared: bool, outputs: tuple[Ref, Ref]) -> None:
    output, first = patch_corner()
    places, col = [first + i for i in range(PATCH_COLS)], work.col_tile * BLOCK + output
    pairs = rows.look_up(work.first_row, work.live_rows, places)
    load = functools.partial(intrinsics.load, rows.array, width=PATCH_ROWS)
    patch = [load(r, col, where=r >= 0) for r in rows.sources(pairs, work.live_rows, places)]
    common = joint_scale(patch, WARP) if shared else None
    start = chunk_of(work.group, work.first_row) * rows.array.shape[1] + col
    for i, values in enumerate(transposed(patch)):
        piece = Piece(start + i, first, jnp.bool_(True), values)
        piece.store(outputs, piece.scale(BLOCK) if common is None else common, BLOCK)
