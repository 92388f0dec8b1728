"""Rows of weights that go from global memory straight to registers, and are decoded there.

A warp works on two *lines* of eight rows, with a row of each for every quad. It takes them a
*stretch* at a time: 64 bytes of each row, of which each thread loads a piece. The order of a sum's
terms is free, so a thread multiplies whatever its piece holds by the same inputs of the token.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

from jax import Array

from jmoe.pallas.gemm.weights import Weights
from jmoe.pallas.gemv import ptx
from jmoe.pallas.quant.codec import Tables
from jmoe.pallas.quant.codecs import CODECS, NIBBLE_CODECS
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import QUAD, QUADS, Ref
from jmoe.pallas.simt.warp import divide
from jmoe.quant.format import Scheme
from jmoe.quant.weight import weight_bits


def piece_inputs(scheme: Scheme | None) -> int:
    return 8 * ptx.PIECE_BYTES // weight_bits(scheme)


def stretch_inputs(scheme: Scheme | None) -> int:
    return QUAD * piece_inputs(scheme)


def most_stretches(scheme: Scheme | None, dtype: Any) -> int:
    """What a warp loads at once: a stretch for each quad, or what decoding leaves registers for."""
    if scheme is None:
        return QUADS
    lean = scheme.prepared and dtype == "bfloat16"
    return 2 if scheme.format.endswith("fp4") and not lean else 4


class Fetched(NamedTuple):
    """A thread's piece of a row, with each inner table's entries for the groups in the piece."""

    words: Array
    entries: list[list[Array]]


@dataclasses.dataclass(frozen=True)
class Line:
    """Eight rows of each expert's matrix. A quad's threads have its `row`, if that is `live`."""

    values_gmem: Ref
    scheme: Scheme | None
    tables: Tables
    row: Array
    live: Array

    @classmethod
    def of(cls, weights: Weights, part: int, output: Array, live: Array) -> "Line":
        """Scales that hold for a whole stretch become outer ones, which cost no decoding."""
        [source], scheme = weights.parts[part].segments, weights.scheme
        row = weights.parts[part].offset + output
        if scheme is None:
            return cls(source, None, Tables(), row, live)
        values_gmem, tables = source
        if scheme.group >= stretch_inputs(scheme):
            scheme, tables = (
                dataclasses.replace(scheme, group=0),
                Tables(tables[0][:-1], tables[0][-1]),
            )
        return cls(values_gmem, scheme, tables, row, live)

    def fetch(self, expert: Array, col: Array, where: Array) -> Fetched:
        """Starts to load the piece from input `col` on. It is zeros if `where` is false."""
        scheme, where, count = self.scheme, where & self.live, piece_inputs(self.scheme)
        place = expert, self.row, divide(col, max(8 // weight_bits(scheme), 1))[0]
        groups = range(0, count, (scheme and scheme.group) or count)
        return Fetched(
            ptx.load_piece(self.values_gmem, *place, where=where, streamed=True),
            [[t.load(expert, self.row, where, col + g) for g in groups] for t in self.tables.inner],
        )

    def outer_scale(self, expert: Array, col: Array, where: Array) -> Array | float:
        """The factor on the product of the stretch that has input `col`."""
        table = self.tables.outer
        return table.load(expert, self.row, where & self.live, col) if table else 1.0

    def decode(self, fetched: Fetched, dtype: Any) -> Array:
        """The piece's weights, in the order of their inputs and without their outer scale."""
        if (scheme := self.scheme) is None:
            return intrinsics.split(fetched.words, dtype)
        codec, count = CODECS[scheme.format], piece_inputs(scheme)
        entries = [
            intrinsics.pack([groups[i * len(groups) // count] for i in range(count)])
            for groups in fetched.entries
        ]
        pairs, coefficients = (
            _pairs(fetched.words, scheme),
            codec.coefficients(scheme, entries, dtype),
        )
        return codec.decode(scheme, pairs, coefficients, dtype).astype(dtype)


def _pairs(words: Array, scheme: Scheme) -> Array:
    """A piece's pairs of codes as a codec takes them, in the order of their inputs."""
    if scheme.prepared:
        by_pair = map(intrinsics.unpack, NIBBLE_CODECS[scheme.format].separate(words))
        return intrinsics.pack([*itertools.chain(*by_pair)])
    bits = 2 * weight_bits(scheme)
    return intrinsics.interleave([words << up >> 32 - bits for up in reversed(range(0, 32, bits))])
