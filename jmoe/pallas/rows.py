"""Row mappings: where the rows of a plan find their inputs and their routing weights."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jmoe.checks import static
from jmoe.pallas import intrinsics
from jmoe.pallas.intrinsics import ROW_THREADS, SLAB_ROWS
from jmoe.pallas.warp import divide


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """An `array` that is in the plan's order already, or with `pair_of_row` has a row a token."""

    array: Array
    pair_of_row: Array | None = None
    top_k: int = static(default=1)

    @property
    def count(self) -> int:
        return self.array.shape[0] * self.top_k

    def look_up(self, first: Array, live: Array, height: int) -> list[Array]:
        """Starts the loads that `sources` needs, for a tile of `live` rows from `first`."""
        if self.pair_of_row is None:
            return [first + place for place in _places(height)]
        return [
            intrinsics.load(self.pair_of_row, first + p, where=p < live) for p in _places(height)
        ]

    def sources(self, looked_up: list[Array], live: Array) -> list[Array]:
        """For each slab of the tile, the row of `array` that this thread copies, or -1."""
        return [
            jnp.where(place < live, divide(pair, self.top_k)[0], -1)
            for place, pair in zip(_places(SLAB_ROWS * len(looked_up)), looked_up, strict=True)
        ]


def _places(height: int) -> list[Array]:
    row = divide(intrinsics.thread_index(), ROW_THREADS)[0]
    return [row + slab for slab in range(0, height, SLAB_ROWS)]


class RowWeights(NamedTuple):
    weights: Array  # [T, K]
    pair_of_row: Array

    def at(self, row: Array, where: Array) -> Array:
        pair = intrinsics.load(self.pair_of_row, row, where=where)
        return intrinsics.load(self.weights, *divide(pair, self.weights.shape[1]), where=where)
