"""Decoding mxfp4 and nvfp4."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jmoe.pallas import intrinsics
from jmoe.pallas.quant.codec import scaled
from jmoe.pallas.quant.table import Table
from jmoe.quant.format import Scheme
from jmoe.quant.weight import QuantizedWeight


def tables(weight: QuantizedWeight) -> tuple[Table, ...]:
    scales = Table.of(weight.scales, across=weight.scheme.group)
    if weight.global_scale is None:
        return (scales,)
    return scales, Table.spread(weight.global_scale, weight.shape[1])


def decode(scheme: Scheme, pairs: Array, entries: list[Array], dtype: Any) -> Array:
    """e2m1 is the foot of a wider float's range: two bits of its exponent, one of its mantissa."""
    info = jnp.finfo(dtype)
    place = info.nmant - 1
    codes = (pairs * (0x1001 << place)) & _both(0xF << place)
    words = codes & _both(7 << place) | (codes << (12 - place)) & _both(0x8000)
    values = intrinsics.split(words, dtype, shift=-info.minexp)
    if scheme.format == "nvfp4":
        return scaled(values, entries[0] * entries[1], scheme)
    # An exponent of 0 stands for 2^-127, and one of 255 for NaN, which is what infinity * 0 gives.
    powers = lax.bitcast_convert_type(jnp.maximum(entries[0] << 23, 1 << 22), jnp.float32)
    return scaled(values, powers + powers * 0, scheme)


def _both(mask: int) -> int:
    """`mask` in each half of an int32."""
    return mask * 0x10001 - (mask >> 15 << 32)
