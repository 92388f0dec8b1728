"""The codec of each weight format."""

from typing import NamedTuple

from jax import Array

from jmoe.pallas.quant import fp4, fp8, integer
from jmoe.pallas.quant.codec import Codec, NibbleCodec, Tables
from jmoe.quant.weight import QuantizedWeight

NIBBLE_CODECS: dict[str, NibbleCodec] = {"int4": integer, "mxfp4": fp4, "nvfp4": fp4}
CODECS: dict[str, Codec] = {
    "fp8_tensor": fp8,
    "fp8_channel": fp8,
    "fp8_block": fp8,
    "int8": integer,
    **NIBBLE_CODECS,
}


class Stored(NamedTuple):
    """A quantised weight's arrays, as a kernel takes them."""

    values: Array  # [E, out, bytes]
    tables: Tables


def stored(weight: QuantizedWeight) -> Stored:
    return Stored(weight.values, CODECS[weight.format].tables(weight))
