"""Decoding int4 and int8."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jmoe.pallas import intrinsics
from jmoe.pallas.quant.codec import scaled
from jmoe.pallas.quant.table import Table
from jmoe.quant.format import Scheme
from jmoe.quant.weight import QuantizedWeight


def tables(weight: QuantizedWeight) -> tuple[Table, ...]:
    group, nibbles = weight.scheme.group, weight.format == "int4"
    scales = Table.of(weight.scales, across=group)
    if weight.zeros is None:
        return (scales,)
    return scales, Table.of(weight.zeros, down=1 + nibbles, across=group, nibbles=nibbles)


def decode(scheme: Scheme, pairs: Array, entries: list[Array], dtype: Any) -> Array:
    """A code that is written into the mantissa of 2^m, which has m bits, is added to it."""
    (scales, *zeros), info = entries, jnp.finfo(dtype)
    base = 1 << info.nmant
    bases = ((info.nmant + 1 - info.minexp) << info.nmant) * 0x10001
    if scheme.format == "int4":
        values = intrinsics.split((pairs * 0x1001) & 0x000F000F | bases, dtype)
        zero = (zeros[0] + base).astype(jnp.float32).astype(dtype) if zeros else base + 8
        return scaled(values - zero, scales, scheme)
    # bfloat16 has room for seven bits only, so the eighth goes into what is subtracted.
    codes = (pairs & 0xFF) | (pairs << 8)
    top = (codes if scheme.signed else ~codes) & 0x00800080
    values = intrinsics.split(codes & 0x007F007F | bases, dtype)
    values -= intrinsics.split(top | bases, dtype)
    if zeros:
        values -= (zeros[0] - 128).astype(jnp.float32).astype(dtype)
    return scaled(values, scales, scheme)
