"""Decoding e4m3, which only the backward pass needs: wgmma cannot transpose 8-bit operands."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jmoe.pallas import intrinsics
from jmoe.pallas.quant.codec import scaled
from jmoe.pallas.quant.table import Table
from jmoe.quant.format import Scheme
from jmoe.quant.weight import QuantizedWeight


def tables(weight: QuantizedWeight) -> tuple[Table, ...]:
    scheme, outputs = weight.scheme, weight.shape[1]
    if not scheme.group:
        return (Table.spread(weight.scales, outputs),)
    section = outputs // 2 if scheme.halves else 0
    return (Table(weight.scales, scheme.group, scheme.group, section),)


def decode(scheme: Scheme, pairs: Array, entries: list[Array], dtype: Any) -> Array:
    return scaled(intrinsics.split(pairs, jnp.float8_e4m3fn), entries[0], scheme)
