"""What the kernels need to know of a weight format."""

from typing import Any, Protocol

from jax import Array

from jmoe.pallas.quant.table import Table
from jmoe.quant.format import Scheme
from jmoe.quant.weight import QuantizedWeight


class Codec(Protocol):
    """A module, for a family of formats."""

    def tables(self, weight: QuantizedWeight) -> tuple[Table, ...]:
        """The weight's arrays other than its values."""

    def decode(self, scheme: Scheme, pairs: Array, entries: list[Array], dtype: Any) -> Array:
        """A thread vector of weights, in `dtype` or wider.

        Each int32 of `pairs` has the codes of two of them in its low bits, and zeros above.
        `entries` has a thread vector for each table, with each weight's entry.
        """


def scaled(values: Array, scales: Array, scheme: Scheme) -> Array:
    """16-bit `values` times float32 `scales`, two to an instruction where the range allows."""
    fits = values.dtype.name in ("bfloat16", scheme.scale_dtype)
    return values * scales.astype(values.dtype) if fits else values.astype(scales.dtype) * scales
