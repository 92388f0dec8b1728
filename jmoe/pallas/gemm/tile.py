"""The tile, which is what a tactic chooses for one GEMM. docs/architecture.md has a drawing."""

import dataclasses
import itertools
from typing import Any

from jax import Array

from jmoe.pallas.gemm.schedule import RowTiling
from jmoe.pallas.simt.launch import warpgroup_index

MMA_M = 64  # The rows of one tensor-core product, which are normally outputs of the weights.

Choices = dict[str, tuple[Any, ...]]  # The values that a generation takes for each field.


@dataclasses.dataclass(frozen=True)
class Tile:
    """A consumer warpgroup multiplies `cols` outputs of the weights by up to `rows` tokens.

    Tuning tables store these fields by name. A new field therefore needs a default, and a
    generation refuses the values that it cannot run.

    Attributes:
        rows: The most tokens in a tile. A group's tiles are only as tall as its rows need.
        cols: The outputs for each consumer, gate and up together: 64 or 128.
        depth: Block K, the number of inputs in one pipeline stage.
        consumers: The consumer warpgroups: 1 or 2, or 4 to hide the latency of decoding weights.
        turns: Whether two consumers play ping-pong: they take turns at whole tiles, and each hides
            the other's epilogue. Otherwise they cooperate on the same tokens of one wider tile.
        cluster: The blocks that split a tile's tokens and share its weights by multicast: 1 or 2.
        swapped: Whether tokens take the M side of the product. That suits block fp8, where a thread
            then needs the scales of two tokens, and not those of a quarter of the tile. Cooperating
            consumers then split the tile's tokens, and each takes its whole span.
    """

    rows: int
    cols: int
    depth: int = 64
    consumers: int = 1
    turns: bool = False
    cluster: int = 1
    swapped: bool = False

    @classmethod
    def every(cls, choices: Choices) -> list["Tile"]:
        values = itertools.product(*choices.values())
        return [cls(**dict(zip(choices, each, strict=True))) for each in values]

    def outside(self, choices: Choices) -> str | None:
        """A message about the first field that is not among its choices, or None."""
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                return f"{name} must be one of {allowed}, got {getattr(self, name)!r}"
        return None

    @property
    def unit(self) -> int:
        """The number of rows that the epilogue takes at a time."""
        return min(self.rows, 32)

    @property
    def tiling(self) -> RowTiling:
        return RowTiling(self.rows, MMA_M if self.swapped else self.unit, self.cluster)

    @property
    def teams(self) -> int:
        """The number of tiles that a block works on at once."""
        return self.consumers if self.turns else 1

    @property
    def sharers(self) -> int:
        """The number of consumers that cooperate on one tile."""
        return self.consumers // self.teams

    @property
    def span(self) -> int:
        """The number of outputs in a tile, over all the consumers that share it."""
        return self.cols * self.sharers

    def unswapped(self) -> "Tile":
        """The tile that makes the same products as this swapped one, for the transposed result."""
        cols = self.rows // self.sharers
        return dataclasses.replace(self, rows=self.span, cols=cols, swapped=False)

    def roles(self) -> tuple[Array | int, Array | int]:
        """This consumer's team, and its place among the consumers that share a tile."""
        return (warpgroup_index(), 0) if self.turns else (0, warpgroup_index())

    def first_output(self, block: int, sharer: Any) -> Any:
        """The place in the span at which a consumer's product number `block` starts."""
        return (block * self.sharers + sharer) * MMA_M

    def output_place(self, block: int, sharer: Any, row: Any, parts: int) -> Any:
        """The place in the span of one row of that product.

        A consumer with too few outputs for a whole product of each part makes only one product,
        and fills half of its rows from each part.
        """
        if self.cols >= parts * MMA_M:
            return self.first_output(block, sharer) + row
        half = MMA_M // 2
        return (row & half) * self.sharers + sharer * half + (row & (half - 1))
