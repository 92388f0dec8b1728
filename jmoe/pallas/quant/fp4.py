"""Decoding mxfp4 and nvfp4."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jmoe.pallas.quant.codec import Tables, e4m3_words, narrowed, scaled
from jmoe.pallas.quant.scale_table import ScaleTable
from jmoe.pallas.simt import intrinsics
from jmoe.quant import prepared
from jmoe.quant.format import Scheme
from jmoe.quant.weight import QuantizedWeight

_HEADROOM = 2.0**8  # nvfp4's scales are below twice this.
_GAIN = 2.0**6  # It takes e2m1 to the top of e4m3's range.
_MOST_HALVINGS = 11  # From there, e2m1's least magnitude stays a normal e4m3.


def tables(weight: QuantizedWeight) -> Tables:
    scales = (ScaleTable.of(weight.scales, across=weight.scheme.group),)
    if weight.global_scale is None:
        return Tables(scales)
    return Tables(scales, ScaleTable.spread(weight.global_scale, weight.shape[1], gain=_HEADROOM))


def coefficients(scheme: Scheme, entries: list[Array], dtype: Any) -> list[Array]:
    if scheme.format == "nvfp4":
        carrier = _carrier(scheme, dtype)
        return [(entries[0] * (_lift(carrier) / _HEADROOM)).astype(carrier)]
    return [narrowed(_powers(entries[0]), dtype, jnp.float32)]


def _powers(exponents: Array) -> Array:
    """An exponent of 0 stands for 2^-127, and one of 255 for NaN, which infinity * 0 gives."""
    powers = lax.bitcast_convert_type(jnp.maximum(exponents << 23, 1 << 22), jnp.float32)
    return powers + powers * 0


def to_e4m3(fours: Array, entries: list[Array]) -> tuple[Array, list[Array]]:
    """Takes mxfp4's scales into the exponents, relative to the largest of each row's.

    That is exact, except that a group whose scale is under 2^-11 of the largest becomes zeros.
    """
    exponents = intrinsics.unpack(entries[0])
    tops = [functools.reduce(jnp.maximum, exponents[row::2]) for row in (0, 1)]
    halvings = intrinsics.pack([tops[i % 2] - own for i, own in enumerate(exponents)])
    kept = jnp.int32(halvings <= _MOST_HALVINGS)
    # A halving takes 8 from each byte of the table of magnitudes, but for that of zero.
    low, high = e4m3_words(_GAIN * size for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
    low, high = kept * (low - halvings * 0x08080800), kept * (high - halvings * 0x08080808)
    signs = intrinsics.pick_bytes(fours << 4, fours, 0x5140) & 0x80808080 - (1 << 32)
    words = intrinsics.pick_bytes(low, high, fours & 0x7777) | signs
    return words, [_powers(top) * (1 / _GAIN) for top in tops]


def separate(words: Array) -> list[Array]:
    spare = (words >> prepared.SPARE_SHIFT) & prepared.SPARE_BITS * 0x10001
    return [*(words << shift for shift in prepared.E2M1_SHIFTS), spare * prepared.SPARE_FACTOR]


def decode(scheme: Scheme, pairs: Array, coefficients: list[Array], dtype: Any) -> Array:
    """Decodes e2m1 by placing its bits at the bottom of a wider float's range, and scaling up.

    A code fills the two lowest bits of that float's exponent, and the highest bit of its mantissa.
    """
    carrier = _carrier(scheme, dtype)
    words = _lowered(scheme, pairs, carrier)
    if scheme.format == "mxfp4":
        return scaled(intrinsics.split(words, carrier, _lift(carrier)), coefficients[0])
    values = intrinsics.split(words, carrier, coefficients[0])  # The product is exact.
    return values if carrier == dtype else values.astype(jnp.float32)


def shortcut(scheme: Scheme, coefficients: list[Array]) -> list[Array]:
    """mxfp4's scale is small if it is at most 2. nvfp4's always is, so `decode` is the shortcut."""
    return [coefficients[0] * _lift(jnp.bfloat16)] if scheme.format == "mxfp4" else []


def decode_small(scheme: Scheme, pairs: Array, shortcut: list[Array]) -> Array:
    return intrinsics.split(_lowered(scheme, pairs, jnp.bfloat16), jnp.bfloat16, *shortcut)


def _lowered(scheme: Scheme, pairs: Array, carrier: Any) -> Array:
    """Words whose halves are the codes' values over `_lift(carrier)`."""
    place = jnp.finfo(carrier).nmant - 1
    words = pairs if scheme.prepared else _placed(pairs, place)
    return words & (0x8000 | 7 << place) * 0x10001 - (1 << 32)


def _placed(pairs: Array, place: int) -> Array:
    """Words whose halves have a sign at the top and a magnitude at `place`, among other bits."""
    # One multiplication places both magnitudes and, as the byte is signed, the high code's sign.
    # Adding 128 keeps the low copy of the byte from being negative, so that it borrows nothing from
    # the high bits.
    most = pairs * (0x1001 << place) + (128 << place)
    if place + 8 > 15:
        most &= ~0x8000
    return most | (pairs << 12) + (128 << 12)


def _carrier(scheme: Scheme, dtype: Any) -> Any:
    """The float in which a code's bits are placed."""
    return jnp.dtype(jnp.bfloat16 if scheme.prepared else dtype)


def _lift(dtype: Any) -> float:
    """The factor that takes a code from the bottom of the range of `dtype` to its value."""
    return 2.0 ** -jnp.finfo(dtype).minexp
