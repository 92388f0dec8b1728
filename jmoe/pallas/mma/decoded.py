"""Quantised weights that are decoded into the registers of the tensor cores' left operand."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jmoe.pallas.gemm.shape import Shape
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.mma import ptx
from jmoe.pallas.mma.coefficients import own_places
from jmoe.pallas.mma.staged import TileRun
from jmoe.pallas.mma.stored import Offsets, StoredWeights
from jmoe.pallas.quant.codec import narrowed, scaled
from jmoe.pallas.quant.codecs import CODECS, NIBBLE_CODECS
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import QUAD
from jmoe.pallas.simt.slab import SLAB_COLS
from jmoe.quant.format import Scheme
from jmoe.quant.prepared import RUN
from jmoe.quant.weight import weight_bits

_ROOMY = 64 * 128  # Up to this many accumulators leave registers for a second set of codes.

Picks = tuple[tuple[int, int | None], ...]  # As `ptx.from_quad` takes them.


class _Decoder:
    """Decodes operands with the entries that the threads of a quad have between them.

    With `quick`, a warp whose scales are all small takes the codec's shortcut, if it has one.
    """

    def __init__(self, scheme: Scheme, entries: list[Array], dtype: Any, quick: bool) -> None:
        self._scheme, self._dtype, self._codec = scheme, dtype, CODECS[scheme.format]
        self._coefficients = self._codec.coefficients(scheme, entries, dtype)
        self._shortcut: list[Array] = []
        if quick and dtype == jnp.bfloat16:
            self._shortcut = NIBBLE_CODECS[scheme.format].shortcut(scheme, self._coefficients)
        if self._shortcut:
            upper, lower = intrinsics.unpack(jnp.abs(self._shortcut[0].astype(jnp.float32)))
            self._small = intrinsics.everywhere((upper < jnp.inf) & (lower < jnp.inf))
        usual = self._shortcut or self._coefficients
        self._usual = functools.cache(functools.partial(_from_quad, usual))

    def start(self, pairs: Callable[[], Array], picks: Picks) -> Callable[[], Array]:
        """Starts to gather the coefficients at `picks`, and returns the rest of the work."""
        scheme, own = self._scheme, self._usual(picks)

        def decode(coefficients: list[Array]) -> Array:
            return self._codec.decode(scheme, pairs(), coefficients, self._dtype)

        if not self._shortcut:
            return functools.partial(decode, own)
        return lambda: lax.cond(
            self._small,
            lambda: NIBBLE_CODECS[scheme.format].decode_small(scheme, pairs(), own),
            lambda: decode(_from_quad(self._coefficients, picks)),
        )


def _from_quad(coefficients: list[Array], picks: Picks) -> list[Array]:
    return [ptx.from_quad(each, picks) for each in coefficients]


class _InRegisters(StoredWeights):
    """Weights that are multiplied as register fragments. A subclass says how they are decoded."""

    def multiply(self, run: TileRun) -> list[Array]:
        places, finish = own_places(run.tile, len(self.parts)), self._outer_scales(run)
        order = list(itertools.product(range(0, run.tile.depth, SLAB_COLS), range(len(places))))

        def operands(k: Array, slot: Array) -> Iterator[Array]:
            decoded = self._operands(run, k, slot, places, order)
            return (values.astype(run.rows_smem.dtype) for values in decoded)

        return finish(run.steps.sum_products(run, operands))

    @abc.abstractmethod
    def _operands(
        self, run: TileRun, k: Array, slot: Array, places: list[Array], order: list[tuple[int, int]]
    ) -> Iterator[Array]:
        """Yields the thread's weights of a [64, 64] operand, for each entry of `order`.

        An entry gives the operand's first input in the stage, and the number of its block.
        """


class DecodedWeights(_InRegisters):
    """Weights that are summed along their stored rows, as in a forward pass.

    Decoding is bound by the instruction count, so a quad's threads share the work on the scales.
    """

    @classmethod
    def stage_bytes(cls, tile: Tile, scheme: Scheme | None) -> int:
        return _box_bytes(tile.span, tile.depth, scheme)

    def _operands(
        self, run: TileRun, k: Array, slot: Array, places: list[Array], order: list[tuple[int, int]]
    ) -> Iterator[Array]:
        dtype, (_, col) = run.rows_smem.dtype, ptx.fragment_origin()
        group = min(self.scheme.group or run.tile.depth, run.tile.depth)
        sharers, roomy = min(run.tile.depth // group, QUAD), run.height * run.tile.cols <= _ROOMY
        lean = run.height * run.tile.cols * run.tile.consumers <= _ROOMY
        quick = lean and self.scheme.prepared and run.steps.asynchronous

        @functools.cache
        def decoder(block: int, turn: int) -> _Decoder:
            """The decoder for the thread's two rows, with the group that it takes this turn."""
            origin = places[block], ((col >> 1) & (sharers - 1)) * group
            offsets = [(down, turn * sharers * group) for down in (0, 8)]
            return _Decoder(self.scheme, self._entries(run, k, slot, origin, offsets), dtype, quick)

        def fetch(first: int, block: int) -> Callable[[], Array]:
            """Starts an operand's loads, and returns the function that decodes it."""
            pairs = self._pairs(run, slot, places[block], first)
            picks = tuple(
                (down // 8, (first + across) // group % sharers if sharers > 1 else None)
                for down, across in ptx.fragment_offsets(SLAB_COLS)
            )
            return decoder(block, first // (sharers * group)).start(pairs, picks)

        if not roomy:
            return (fetch(*each)() for each in order)
        # An operand's loads are in flight while the one before it is decoded.
        fetched = itertools.chain(itertools.starmap(fetch, order), [None])
        return (decode() for decode, _ in itertools.pairwise(fetched) if decode)

    def _pairs(self, run: TileRun, slot: Array, row: Array, first: int) -> Callable[[], Array]:
        """Loads the codes of the operand from input `first`. The result gives the thread's pairs.

        That comes late so that LLVM can merge its shifts with those of the decoding.
        """
        if self.scheme.prepared:
            words = ptx.load_words(run.weights_smem[0], slot, row, self._bytes(first))
            return functools.partial(_separated, self.scheme, words)
        offsets = [(down, first + across) for down, across in ptx.fragment_offsets(SLAB_COLS)]
        origin, size = (row, ptx.fragment_origin()[1]), weight_bits(self.scheme) // 4
        pairs = self._codes(run, slot, origin, offsets[::2], size)
        return lambda: pairs


def _separated(scheme: Scheme, words: Array) -> Array:
    pairs = [*map(intrinsics.unpack, NIBBLE_CODECS[scheme.format].separate(words))]
    return intrinsics.pack([p[i + j] for i in (0, 2) for p in pairs for j in (0, 1)])


class TransposedWeights(_InRegisters):
    """Weights that are summed across their stored rows, as in a backward pass."""

    @classmethod
    def stage_bytes(cls, tile: Tile, scheme: Scheme | None) -> int:
        return _box_bytes(tile.depth, tile.span, scheme)

    def _operands(
        self, run: TileRun, k: Array, slot: Array, places: list[Array], order: list[tuple[int, int]]
    ) -> Iterator[Array]:
        codec, dtype = CODECS[self.scheme.format], run.rows_smem.dtype
        inner = len(self._any.tables.inner)
        for first, block in order:
            origin = ptx.fragment_origin()[1], places[block]
            offsets = [(first + across, down) for down, across in ptx.fragment_offsets(SLAB_COLS)]
            pairs = self._pairs(run, slot, origin, offsets)
            entries = self._entries(run, k, slot, origin, offsets)
            coefficients = codec.coefficients(self.scheme, entries[:inner], dtype)
            values = codec.decode(self.scheme, pairs, coefficients, dtype)
            outer = [narrowed(scales, values.dtype, jnp.float32) for scales in entries[inner:]]
            yield functools.reduce(scaled, outer, values)

    def _pairs(
        self, run: TileRun, slot: Array, origin: tuple[Array, Array], offsets: Offsets
    ) -> Array:
        """The thread's pairs at `offsets` from `origin`. A pair's codes lie in different rows."""
        (row, col), bits = origin, weight_bits(self.scheme)
        if self.scheme.prepared:
            # Half a word has four columns of a run, eight apart, and the thread wants two of them.
            half = row, (col & -RUN) + 4 * (col & 7)
            low, high = (self._codes(run, slot, half, offsets[i::4], 2) for i in (0, 1))
            pairs = NIBBLE_CODECS[self.scheme.format].separate(low & 0xFFFF | high << 16)
            own = [intrinsics.select((col & 16) == 0, pairs[i], pairs[i + 2]) for i in (0, 1)]
            return intrinsics.interleave(own)
        low, high = (self._codes(run, slot, origin, offsets[i::2], 1) for i in (0, 1))
        if bits == 4:
            odd = 4 * (col & 1)
            low, high = low >> odd, high << 28 - odd >> 28
        return low & (1 << bits) - 1 | high << bits


def decoded_kind(layout: str) -> type[StoredWeights]:
    return TransposedWeights if layout == "in_out" else DecodedWeights


def illegal_codes(tile: Tile, shape: Shape) -> str | None:
    """The reason why a tile's stage of codes cannot be swizzled and decoded, or None."""
    name, breadth = ("span", tile.span) if shape.transposed else ("depth", tile.depth)
    if tile.depth % SLAB_COLS:
        return f"quantised weights take a depth that is a multiple of {SLAB_COLS}"
    if breadth * weight_bits(shape.scheme) // 8 not in (32, 64, 128):
        return f"a {name} of {breadth} weights does not make 32, 64 or 128 bytes"
    return None


def _box_bytes(height: int, breadth: int, scheme: Scheme | None) -> int:
    """The bytes of `height` stored rows of `breadth` weights, with their tables' entries."""
    assert scheme is not None
    entries = max(breadth // (scheme.group or breadth), 1)
    entry = jnp.dtype(scheme.scale_dtype).itemsize + scheme.zeros
    # Staging a run takes up to a word more than its entries, and a global scale takes another.
    return height * (breadth * weight_bits(scheme) // 8 + entries * entry + 8)
