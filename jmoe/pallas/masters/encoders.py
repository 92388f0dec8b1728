"""Each format's rounding of a thread's run of weights, with the bits of `jmoe.quantize`.

The arithmetic follows `Format.encode` as XLA compiles it: a division by a constant is a product
with its reciprocal, and any other division is `intrinsics.quotient`. No product feeds a sum, so
nothing can be contracted into an FMA. The codes under a scale of NaN are arbitrary.
"""

from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array, lax

from jmoe.pallas.simt import intrinsics
from jmoe.quant import fp4, fp8
from jmoe.quant.format import Parts, Scheme

_MANTISSA = 23
_WHOLE = 1.5 * 2**_MANTISSA  # A sum with this is rounded to an integer, which is in its low bits.


class Encoder(Protocol):
    def __call__(self, scheme: Scheme, weights: Array, largest: Array, overall: Any) -> Parts:
        """Rounds a float32 thread vector, and returns its unpacked codes and its scales.

        `largest` is the largest magnitude among the weights that share the scale, and `overall`
        that among those which share a global scale. Storing an e4m3 code rounds and saturates it.
        """


def _fp8(scheme: Scheme, weights: Array, largest: Array, overall: Any) -> Parts:
    scale = largest * (1 / fp8.LARGEST)
    return Parts(_divided(weights, scale), scale)


def _integer(scheme: Scheme, weights: Array, largest: Array, overall: Any) -> Parts:
    middle = 8 if scheme.format == "int4" else 128
    scale = _narrowed(largest * (1 / (middle - 0.5)), scheme.scale_dtype)
    codes = _bits(jnp.clip(_divided(weights, scale), -middle, middle - 1) + _WHOLE)
    return Parts(codes - (_bits(jnp.float32(_WHOLE)) - (0 if scheme.signed else middle)), scale)


def _mxfp4(scheme: Scheme, weights: Array, largest: Array, overall: Any) -> Parts:
    exponent = (_bits(largest) >> _MANTISSA) & 255
    scale = intrinsics.select(exponent == 255, exponent, jnp.maximum(exponent - 2, 1))
    return Parts(_e2m1(weights * _float((254 - scale) << _MANTISSA)), scale)


def _nvfp4(scheme: Scheme, weights: Array, largest: Array, overall: Any) -> Parts:
    # The barriers keep a compiler from multiplying the factors in another order.
    widest = lax.optimization_barrier(overall * (1 / fp4.LARGEST))
    outer = lax.optimization_barrier(widest * (1 / fp8.LARGEST))
    wanted = jnp.minimum(_divided(largest * (1 / fp4.LARGEST), outer), fp8.LARGEST)
    anchor = _float(_binade(wanted, jnp.float8_e4m3fn) + ((_MANTISSA - 3) << _MANTISSA))
    scale = (wanted + anchor) - anchor
    return Parts(_e2m1(_divided(weights, scale * outer)), scale, global_scale=outer)


ENCODERS: dict[str, Encoder] = {
    "fp8_tensor": _fp8,
    "fp8_channel": _fp8,
    "fp8_block": _fp8,
    "int8": _integer,
    "int4": _integer,
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
}


def _divided(values: Array, scale: Array) -> Array:
    """`values / scale`, or zeros if the scale is zero."""
    return intrinsics.select(scale == 0, 0.0, intrinsics.quotient(values, scale))


def _narrowed(size: Array, dtype: str) -> Array:
    """A magnitude, saturated and rounded to `dtype`."""
    narrow = jnp.minimum(size, float(jnp.finfo(dtype).max)).astype(dtype)
    if dtype == "float32":
        return narrow
    # A compiler may skip a cast that is widened again, and a barrier takes only 32 bits.
    word = lax.optimization_barrier(lax.bitcast_convert_type(narrow, jnp.uint16).astype(jnp.uint32))
    return lax.bitcast_convert_type(word.astype(jnp.uint16), dtype).astype(jnp.float32)


def _e2m1(values: Array) -> Array:
    """The nearest codes, with ties to the even one."""
    sizes = jnp.minimum(jnp.abs(values), fp4.LARGEST)
    binades = _binade(sizes, jnp.float4_e2m1fn)
    anchors = binades + ((_MANTISSA - 1) << _MANTISSA)
    steps = _bits(sizes + _float(anchors)) - anchors
    # Each binade from that of 1.0 on has two codes, and the sign is the fourth bit.
    return ((binades >> (_MANTISSA - 1)) - 2 * 127 + steps) | ((_bits(values) >> 28) & 8)


def _binade(sizes: Array, dtype: Any) -> Array:
    """The bits of the power of two that starts each magnitude's binade in a narrow `dtype`.

    An *anchor* is that power times 2^(23 - m), for m bits of mantissa. Its last place is the narrow
    type's step, so adding it rounds a magnitude to that type, and leaves the steps in the low bits.
    """
    lowest = (127 + jnp.finfo(dtype).minexp) << _MANTISSA
    return jnp.maximum(_bits(sizes) & (255 << _MANTISSA), lowest)


def _bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, jnp.int32)


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
