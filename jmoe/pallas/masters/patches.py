"""A tile of 128 by 128 in a block's registers, of which each thread holds a *patch* of 8 by 16.

In a 16-bit array a patch is whole runs of 16 bytes along either axis, so a thread transposes its
own by naming its registers in another order. Eight neighbouring threads hold the same rows.
"""

from jax import Array

from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import THREADS
from jmoe.pallas.simt.slab import ROW_THREADS, row_and_piece
from jmoe.quant.fp8 import BLOCK

PATCH_ROWS, PATCH_COLS = BLOCK * ROW_THREADS // THREADS, BLOCK // ROW_THREADS


def patch_corner() -> tuple[Array, Array]:
    """The first row and column of this thread's patch."""
    rows, cols = row_and_piece()
    return rows * PATCH_ROWS, cols * PATCH_COLS


def transposed(columns: list[Array]) -> list[Array]:
    """A thread vector for each row of a patch, given one for each column."""
    return [*map(intrinsics.pack, zip(*map(intrinsics.unpack, columns), strict=True))]
