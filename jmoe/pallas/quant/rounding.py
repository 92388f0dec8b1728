"""Rounding a row to e4m3 in a thread's registers."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.simt.slab import SLAB_COLS
from jmoe.pallas.simt.warp import across_lanes, divide
from jmoe.quant.format import group_count
from jmoe.quant.fp8 import E4M3, LARGEST


def rounded_types(rows: int, width: int, group: int) -> tuple[Any, Any]:
    """The types of the rounded values and of their scales. A `group` of 0 means whole rows."""
    scales = jax.ShapeDtypeStruct((rows, group_count(width, group)), jnp.float32)
    return jax.ShapeDtypeStruct((rows, width), E4M3), scales


def joint_scale(vectors: list[Array], lanes: int) -> Array:
    """The one scale for all of these thread vectors in each run of `lanes` threads."""
    sizes = [size for values in vectors for size in intrinsics.unpack(jnp.abs(values))]
    return across_lanes(jnp.maximum, sizes, lanes) * (1 / LARGEST)


class Piece(NamedTuple):
    """A thread's `values` of a row, which are zero unless `live`.

    The next thread holds the columns that follow.
    """

    row: Array
    col: Array
    live: Array
    values: Array

    def scale(self, group: int) -> Array:
        """The scale of the `group` columns that include this piece. One warp must hold them all."""
        return joint_scale([self.values], group // self.values.shape[1])

    def store(self, outputs: tuple[Ref, Ref], scale: Array, group: int) -> None:
        """Stores the values divided by `scale`. The first thread of a group stores the scale."""
        (values_gmem, scales_gmem), (row, col, live, values) = outputs, self
        number, within = divide(col, group)
        intrinsics.store(scales_gmem, row, number, value=scale, where=live & (within == 0))
        inverse = jnp.where(jnp.abs(scale) < jnp.finfo(jnp.float32).tiny, 0, 1 / scale)
        run = math.gcd(SLAB_COLS, values_gmem.shape[1]) // values.shape[1]
        intrinsics.store(values_gmem, row, col, value=values * inverse, where=live, run=run)
