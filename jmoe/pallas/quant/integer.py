"""Decoding int4 and int8."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jmoe.pallas.quant.codec import Tables, e4m3_words, narrowed, scaled
from jmoe.pallas.quant.scale_table import ScaleTable
from jmoe.pallas.simt import intrinsics
from jmoe.quant.format import Scheme
from jmoe.quant.prepared import PAIRS
from jmoe.quant.weight import QuantizedWeight


def tables(weight: QuantizedWeight) -> Tables:
    group, nibbles = weight.scheme.group, weight.format == "int4"
    scales, zeros = ScaleTable.of(weight.scales, across=group), []
    if weight.zeros is not None:
        zeros = [ScaleTable.of(weight.zeros, down=1 + nibbles, across=group, nibbles=nibbles)]
    return Tables((*zeros, scales)) if group else Tables(tuple(zeros), scales)


def coefficients(scheme: Scheme, entries: list[Array], dtype: Any) -> list[Array]:
    shift = 1 << jnp.finfo(dtype).nmant if scheme.format == "int4" else -128
    zeros = [(zero + shift).astype(jnp.float32).astype(dtype) for zero in entries[: scheme.zeros]]
    return zeros + [narrowed(s, dtype, scheme.scale_dtype) for s in entries[scheme.zeros :]]


def separate(words: Array) -> list[Array]:
    return [words >> 4 * pair for pair in range(PAIRS)]


def shortcut(scheme: Scheme, coefficients: list[Array]) -> list[Array]:
    """A scale is small if it is under 1/2. Any zero point but 8 would make the term inexact."""
    if scheme.zeros or not scheme.group:
        return []
    return [coefficients[0] * 2.0**64 * 2.0**65, coefficients[0] * -8]


def decode_small(scheme: Scheme, pairs: Array, shortcut: list[Array]) -> Array:
    """In bits 4 to 7 of a bfloat16, a code c stands for c * 2^-129."""
    return intrinsics.split_and_add(_spread(scheme, pairs) << 4 & 0x00F000F0, *shortcut)


def _spread(scheme: Scheme, pairs: Array) -> Array:
    """Words whose halves start with an int4 code."""
    # With 128 added, the low copy of a negative byte borrows nothing from the high one.
    return pairs if scheme.prepared else pairs * 0x1001 + 128


def to_e4m3(fours: Array, entries: list[Array]) -> tuple[Array, list[Array]]:
    """Three bits look up a value in each of two tables, and the fourth chooses between them."""
    halves = (e4m3_words(range(first, first + 8)) for first in (-8, 0))
    below, above = (intrinsics.pick_bytes(low, high, fours & 0x7777) for low, high in halves)
    words = intrinsics.pick_bytes(
        below, above, intrinsics.mask_and_flip(fours >> 1, 0x4444, 0x3210)
    )
    return words, [scale for scales in entries for scale in intrinsics.unpack(scales)[:2]]


def decode(scheme: Scheme, pairs: Array, coefficients: list[Array], dtype: Any) -> Array:
    """Decodes with no conversion instruction, by writing each code into a float's mantissa.

    Where the mantissa has m bits, a code that is written into 2^m gives 2^m + code.
    """
    info = jnp.finfo(dtype)
    bases = ((info.nmant + 1 - info.minexp) << info.nmant) * 0x10001

    def raised(codes: Array, mask: int, flips: int = 0) -> Array:
        return intrinsics.split(intrinsics.mask_and_flip(codes, mask, bases | flips), dtype)

    if scheme.format == "int4":
        values = raised(_spread(scheme, pairs), 0x000F000F)
        values -= coefficients[0] if scheme.zeros else (1 << info.nmant) + 8
    else:  # bfloat16 has room for seven bits only, so the eighth goes into what is subtracted.
        codes = (pairs & 0xFF) | (pairs << 8)
        top = raised(codes, 0x00800080, 0 if scheme.signed else 0x00800080)
        values = raised(codes, 0x007F007F) - top
        if scheme.zeros:
            values -= coefficients[0]
    return scaled(values, coefficients[-1]) if scheme.group else values
