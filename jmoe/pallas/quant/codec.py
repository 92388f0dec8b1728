"""What the kernels need to know of a weight format."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from jmoe.pallas.quant.scale_table import ScaleTable
from jmoe.quant.format import Scheme
from jmoe.quant.fp8 import E4M3
from jmoe.quant.weight import QuantizedWeight


class Tables(NamedTuple):
    """A weight's arrays other than its values."""

    inner: tuple[ScaleTable, ...] = ()  # The tables that decoding needs.
    outer: ScaleTable | None = None  # Scales for whole outputs, which are applied to the product.


class Codec(Protocol):
    """A module that decodes a family of formats. It works on thread vectors."""

    def tables(self, weight: QuantizedWeight) -> Tables: ...

    def coefficients(self, scheme: Scheme, entries: list[Array], dtype: Any) -> list[Array]:
        """Converts the inner tables' entries to what `decode` takes, once for each group."""

    def decode(self, scheme: Scheme, pairs: Array, coefficients: list[Array], dtype: Any) -> Array:
        """The decoded weights, in `dtype` or wider, without their outer scales.

        Each int32 of `pairs` holds the codes of two weights. It was read as an int8 or an int16,
        or for a prepared weight it comes from `separate`.
        """


class NibbleCodec(Codec, Protocol):
    """The codec of a 4-bit format."""

    def separate(self, words: Array) -> list[Array]:
        """For each pair of a prepared word, the words with that pair where `decode` takes it."""

    def shortcut(self, scheme: Scheme, coefficients: list[Array]) -> list[Array]:
        """The bfloat16 coefficients for `decode_small`, or none if the scheme has no shortcut.

        The first is a scale times the factor that lifts a subnormal number. It is infinite if the
        scale is not small, and only `decode` may then be used.
        """

    def decode_small(self, scheme: Scheme, pairs: Array, shortcut: list[Array]) -> Array:
        """`decode` to bfloat16, with the same bits from one instruction less for each pair."""

    def to_e4m3(self, fours: Array, entries: list[Array]) -> tuple[Array, list[Array]]:
        """A word of e4m3 for the four low codes of each int32, and any factor on each of two rows.

        The int32s take turns between the rows, and `entries` has their inner tables' entries.
        """


def e4m3_words(values: Iterable[float]) -> list[int]:
    """The int32s that hold these numbers in e4m3, four to a word."""
    return [*map(int, np.array([*values], E4M3).view(np.int32))]


def narrowed(scales: Array, dtype: Any, stored: Any) -> Array:
    """Converts float32 scales to `dtype`, if that has the range of their `stored` dtype.

    One instruction then multiplies two weights.
    """
    return scales.astype(dtype) if jnp.dtype(dtype) in (jnp.bfloat16, stored) else scales


def scaled(values: Array, scales: Array) -> Array:
    return values.astype(scales.dtype) * scales
