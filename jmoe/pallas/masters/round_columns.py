"""The kernel that rounds a factor of a weight gradient to fp8.

That GEMM sums over a group's rows, and wgmma cannot transpose 8-bit operands. The rows are
therefore stored transposed, in *chunks* of 128 that each start a multiple of 128 rows into a group.
A chunk has a scale for each column, and zeros in place of any rows past its group's end.
"""

import functools

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jmoe.pallas.gemm.rows import Rows
from jmoe.pallas.gemm.schedule import Groups, RowTiling
from jmoe.pallas.masters.patches import PATCH_COLS, PATCH_ROWS, patch_corner, transposed
from jmoe.pallas.quant.rounding import Piece, rounded_types
from jmoe.pallas.quant.scale_table import ScaleTable
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.simt.launch import Target, launch
from jmoe.pallas.simt.warp import divide
from jmoe.quant.fp8 import BLOCK

_RESIDENTS = 2  # The blocks that fit on an SM, with a patch in each thread's registers.


def chunk_of(group: Array, row: Array) -> Array:
    """The chunk that starts at a row of a group. A spare one for each group saves a prefix sum."""
    return divide(row, BLOCK)[0] + group


def round_columns(rows: Rows, groups: Groups, target: Target) -> Rows:
    """The rows as e4m3 [chunks, width, 128]. Their width must be a multiple of 128."""
    width, chunks = rows.array.shape[1], rows.count // BLOCK + groups.count
    blocks = min(chunks * width // BLOCK, _RESIDENTS * target.cores)

    def body(inputs: tuple[Rows, Groups], outputs: tuple[Ref, Ref], tables: list[Ref]) -> None:
        (rows, groups), (output, first) = inputs, patch_corner()
        schedule = groups.schedule(RowTiling(BLOCK, BLOCK), width // BLOCK, blocks, *tables)
        intrinsics.follow_previous_kernel()
        schedule.build(rows.count)

        @pl.loop(0, schedule.count())
        def _(turn: Array) -> None:
            work, places = schedule.work(turn), [first + i for i in range(PATCH_COLS)]
            pairs = rows.look_up(work.first_row, work.live_rows, places)
            col, chunk = work.col_tile * BLOCK + output, chunk_of(work.group, work.first_row)
            load = functools.partial(intrinsics.load, rows.array, width=PATCH_ROWS)
            patch = [
                load(r, col, where=r >= 0) for r in rows.sources(pairs, work.live_rows, places)
            ]
            for i, values in enumerate(transposed(patch)):
                piece = Piece(chunk * width + col + i, first, jnp.bool_(True), values)
                piece.store(outputs, piece.scale(BLOCK), BLOCK)

    values, scales = launch(
        body,
        (rows, groups),
        rounded_types(chunks * width, BLOCK, BLOCK),
        [groups.table_type()] * 2,
        name="round_columns",
        target=target,
        blocks=blocks,
    )
    table = ScaleTable(scales.reshape(chunks, 1, width), down=BLOCK, across=1)
    # An entry of the first axis stands for 128 rows, as a token does for its `top_k`.
    return Rows(values.reshape(chunks, width, BLOCK), top_k=BLOCK, scales=table)
