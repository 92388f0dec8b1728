"""A projection's bias and its rows' weights, applied while the product is still in float32.

The product reaches its epilogue in 16 bits. A bias that nearly cancels it would leave little but
that rounding's error, and could put the sum on the wrong side of an activation's kink.
"""

import dataclasses
from typing import NamedTuple

import jax
from jax import Array

from jmoe.checks import static
from jmoe.pallas import intrinsics
from jmoe.pallas.intrinsics import WARP
from jmoe.pallas.ring import tile_roles
from jmoe.pallas.rows import RowWeights
from jmoe.pallas.schedule import Work
from jmoe.pallas.tile import MMA_M, Tile
from jmoe.pallas.warp import divide, warp_and_lane


class Coefficients(NamedTuple):
    """A tile's, as thread scalars."""

    weights: list[Array] | None  # Lane l of each warp has those of tokens l, l + 32 and so on.
    biases: list[dict[int, Array]] | None  # For each wgmma, by the thread's rows in it.

    def apply(self, blocks: list[Array]) -> list[Array]:
        """For [64 outputs, tokens] blocks of the product."""
        offsets = intrinsics.fragment_offsets(blocks[0].shape[1])
        if self.weights is not None:
            _, origin = intrinsics.fragment_origin()
            by_token = {
                col: intrinsics.shuffle(self.weights[col // WARP], origin + col)
                for row, col in offsets
                if row == 0
            }
            weights = intrinsics.fragment(intrinsics.pack([by_token[col] for _, col in offsets]))
            blocks = [block * weights for block in blocks]
        if self.biases is not None:
            blocks = [
                block + intrinsics.fragment(intrinsics.pack([bias[row] for row, _ in offsets]))
                for block, bias in zip(blocks, self.biases, strict=True)
            ]
        return blocks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Affine:
    """`row_weight * product + bias`. `bias` is [G, out], and each part starts at its offset."""

    bias: Array | None = None
    row_weights: RowWeights | None = None
    offsets: tuple[int, ...] = static(default=(0,))

    def fetch(self, tile: Tile, work: Work) -> Coefficients:
        """Starts the loads, whose latency the main loop then hides."""
        weights = biases = None
        if self.row_weights is not None:
            places = [warp_and_lane()[1] + first for first in range(0, tile.rows, WARP)]
            weights = [self.row_weights.at(work.first_row + p, p < work.live_rows) for p in places]
        if self.bias is not None:
            (origin, _), (_, sharer) = intrinsics.fragment_origin(), tile_roles(tile)
            places = [
                tile.output_place(block, sharer, origin, len(self.offsets))
                for block in range(tile.cols // MMA_M)
            ]
            biases = [{row: self._bias(tile, work, p + row) for row in (0, 8)} for p in places]
        return Coefficients(weights, biases)

    def _bias(self, tile: Tile, work: Work, place: Array) -> Array:
        assert self.bias is not None
        share, width = tile.span // len(self.offsets), self.bias.shape[1] // len(self.offsets)
        part, col = divide(place, share)
        col += work.col_tile * share
        offset = self.offsets[0] + part * (self.offsets[-1] - self.offsets[0])
        return intrinsics.load(self.bias, work.group, offset + col, where=col < width)
