"""Row mappings: where the rows of a plan find their inputs and their routing weights."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jmoe.checks import static
from jmoe.pallas.gemm.schedule import Work
from jmoe.pallas.quant.scale_table import ScaleTable
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.warp import divide


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """The left operand of a grouped GEMM.

    Without `pair_of_row`, `array` is in the plan's order already. With it, `array` has one row for
    each token, and the GEMM gathers them. Rows in fp8 come with `scales`.

    Only an `intermediate` may be read past its live rows. A caller's tensor may end there, since
    torch runs a bucket's kernels on any smaller batch.
    """

    array: Array
    pair_of_row: Array | None = None
    top_k: int = static(default=1)
    scales: ScaleTable | None = None
    intermediate: bool = static(default=False)

    @property
    def count(self) -> int:
        """The most rows that the plan can have."""
        if self.pair_of_row is not None:
            return self.pair_of_row.shape[0]
        return self.array.shape[0] * self.top_k

    def look_up(self, first: Array, live: Array, places: list[Array]) -> list[Array]:
        """Starts the loads that `sources` needs, for a tile of `live` rows from row `first`."""
        if self.pair_of_row is None:
            return [first + place for place in places]
        return [intrinsics.load(self.pair_of_row, first + p, where=p < live) for p in places]

    def sources(self, looked_up: list[Array], live: Array, places: list[Array]) -> list[Array]:
        """The row of `array` for each of the thread's places in the tile, or -1 if it is dead."""
        return [
            jnp.where(place < live, divide(pair, self.top_k)[0], -1)
            for place, pair in zip(places, looked_up, strict=True)
        ]

    def whole_scale(self, work: Work, place: Array, live: Array) -> Array:
        """The scale of the row at a place in a tile, for rows that have only one scale each."""
        assert self.scales is not None
        [pair] = self.look_up(work.first_row, work.live_rows, [place])
        return self.scales.load(0, divide(pair, self.top_k)[0], live)


class RowWeights(NamedTuple):
    """The routing weight of each row of a plan."""

    weights: Array  # [T, K]
    pair_of_row: Array

    def at(self, row: Array, where: Array) -> Array:
        pair = intrinsics.load(self.pair_of_row, row, where=where)
        return intrinsics.load(self.weights, *divide(pair, self.weights.shape[1]), where=where)
