"""What a GPU generation provides, and the tactics that follow from its tiles."""

import functools
from typing import Any, NamedTuple, Protocol

from jax import Array

from jmoe.pallas.gemm.inputs import Columns, GemmInputs
from jmoe.pallas.gemm.schedule import Groups
from jmoe.pallas.gemm.shape import Shape, shapes
from jmoe.pallas.gemm.tactic import tactic_type
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.gemv import tiles as gemv
from jmoe.pallas.simt.launch import Target
from jmoe.problem import Problem
from jmoe.quant.format import Scheme


class Generation(Protocol):
    """A module with the two main loops for one family of cards, and the choice of their tiles.

    All the tiles that a generation accepts for a GEMM must sum its inputs in the same order, or be
    refused where `problem.batch_invariant` is set.
    """

    def __hash__(self) -> int: ...

    def gemm(
        self, inputs: GemmInputs, tile: Tile, target: Target, name: str, holds: Any = None
    ) -> Any:
        """Multiplies each group's rows by its weights, and returns the epilogue's outputs."""

    def weight_gradient(
        self, left: Columns, right: Columns, groups: Groups, tile: Tile, target: Target, dtype: str
    ) -> Array:
        """Each group's `left.T @ right`, summed over its rows. An empty group gets zeros."""

    def takes(self, shape: Shape) -> bool:
        """Whether some tile can run the GEMM."""

    def multiplies_fp8(self, scheme: Scheme) -> bool:
        """Whether a forward GEMM takes its rows in fp8 for such weights, and not in 16 bits."""

    def best_tiles(self, problem: Problem, shape: Shape) -> list[Tile]:
        """A few legal tiles for one of the problem's GEMMs, the fastest first."""

    def illegal_tile(self, problem: Problem, shape: Shape, tile: Tile) -> str | None:
        """The reason why the tile cannot run that GEMM, or None."""

    def rounds_result(self, shape: Shape, tile: Tile) -> bool:
        """Whether the tile's epilogue can round the hidden rows to block fp8 itself."""


class Setup(NamedTuple):
    """Everything static about one pass of the kernels."""

    problem: Problem
    tactic: Any
    generation: Generation
    target: Target

    def internal(self) -> "Setup":
        """The setup for a stage whose results only jmoe's own kernels read."""
        return self._replace(target=self.target.internal())


@functools.lru_cache(maxsize=1024)
def candidates(problem: Problem, generation: Generation) -> tuple[Any, ...]:
    """The tactics worth trying. Tactic i has the i-th best tile of each GEMM, or else its last."""
    ranked = {
        name: gemv.ranked(problem, name, shape, generation.best_tiles(problem, shape))
        for name, shape in shapes(problem).items()
    }

    def tactic(rank: int) -> Any:
        tiles = {name: best[min(rank, len(best) - 1)] for name, best in ranked.items()}
        return tactic_type(problem)(**tiles)

    return tuple(map(tactic, range(max(map(len, ranked.values())))))


def illegal(problem: Problem, tactic: Any, generation: Generation) -> str | None:
    """The reason why one of the tactic's tiles cannot run, or None."""
    expected = tactic_type(problem)
    if not isinstance(tactic, expected):
        return f"the tactic must be a {expected.__name__}, got {tactic!r}"
    for name, shape in shapes(problem).items():
        if not isinstance(tile := getattr(tactic, name), Tile):
            return f"in the tactic's `{name}`, expected a Tile, got {tile!r}"
        if reason := (gemv if gemv.is_gemv(tile) else generation).illegal_tile(
            problem, shape, tile
        ):
            return f"in the tactic's `{name}`, {reason}"
    return None
