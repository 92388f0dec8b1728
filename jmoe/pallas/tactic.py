"""The Pallas tactics: which tiles are legal for a problem, and which are likely to be fast."""

import dataclasses
from typing import Any, NamedTuple

from jmoe.experts import other_layout
from jmoe.pallas.tile import MMA_M, Tile
from jmoe.problem import Problem


@dataclasses.dataclass(frozen=True)
class LayerTactic:
    """The tiles of the GEMMs with w1 and with w2, in the forward or in the backward pass."""

    up: Tile
    down: Tile


@dataclasses.dataclass(frozen=True)
class MatmulTactic:
    tile: Tile


class Shape(NamedTuple):
    """One GEMM of a problem."""

    inputs: int  # In each segment of the contraction.
    outputs: int  # In each part.
    parts: int
    layout: str


def tactic_type(problem: Problem) -> type:
    return LayerTactic if problem.op == "experts" else MatmulTactic


def shapes(problem: Problem) -> dict[str, Shape]:
    """The problem's GEMMs, by the tactic's field for each."""
    model, hidden, layout = problem.model, problem.hidden, problem.layout
    outputs = hidden * (2 if problem.gate else 1)
    if problem.direction == "forward":
        parts = 2 if problem.gate in ("first", "last", "pair") else 1
        up, down = Shape(model, outputs // parts, parts, layout), Shape(hidden, model, 1, layout)
    else:
        layout, inputs = other_layout(layout), hidden if problem.gate == "pair" else outputs
        up, down = Shape(inputs, model, 1, layout), Shape(model, hidden, 1, layout)
    return {"up": up, "down": down} if problem.op == "experts" else {"tile": up}


def illegal(problem: Problem, tactic: Any) -> str | None:
    expected = tactic_type(problem)
    if not isinstance(tactic, expected):
        return f"the tactic must be a {expected.__name__}, got {tactic!r}"
    for name, shape in shapes(problem).items():
        if reason := _illegal_tile(getattr(tactic, name), shape, problem.experts):
            return f"in the tactic's `{name}`, {reason}"
    return None


_CHOICES = {
    "rows": (16, 32, 64, 96, 128, 160, 192),  # The accumulators of 192 x 128 fill the registers.
    "cols": (64, 128),
    "depth": (64, 128, 192, 256),
    "consumers": (1, 2),
    "turns": (False, True),
    "cluster": (1, 2),
    "resident": (1, 2),
}


def _illegal_tile(tile: Any, shape: Shape, groups: int) -> str | None:
    if not isinstance(tile, Tile):
        return f"expected a Tile, got {tile!r}"
    for name, choices in _CHOICES.items():
        if getattr(tile, name) not in choices:
            return f"{name} must be one of {choices}, got {getattr(tile, name)!r}"
    share = tile.span // shape.parts
    if shape.inputs % tile.depth:
        return f"depth={tile.depth} does not divide the {shape.inputs} inputs"
    if share > shape.outputs:
        return f"a tile of {share} outputs is wider than the {shape.outputs} of the weights"
    if tile.turns and tile.consumers == 1:
        return "taking turns needs two consumers"
    if tile.cols < shape.parts * MMA_M and (shape.layout == "in_out" or tile.sharers > 1):
        return "one wgmma holds a gate and an up half only for one consumer of out_in weights"
    if tile.resident > 1 and (tile.consumers > 1 or tile.rows > 64):
        return "two such blocks need more registers than an SM has"
    if tile.stages(groups) < 2:
        return "shared memory holds fewer than two stages"
    return None


def candidates(problem: Problem) -> list[Any]:
    mean = problem.rows_per_expert
    rows = 16 if mean <= 10 else 32 if mean <= 24 else 64 if mean <= 48 else 128
    tiles = {}
    for name, shape in shapes(problem).items():
        options = [Tile(rows, 128, consumers=2, turns=True)] if rows > 32 else []
        options += [Tile(rows, 128), Tile(rows, 64)]
        tiles[name] = next(t for t in options if not _illegal_tile(t, shape, problem.experts))
    return [tactic_type(problem)(**tiles)]
