"""Which layers the GEMV runs, and its tiles.

A tile of one row asks for the GEMV. `cols` is the outputs of a whole block, whose `consumers`
warpgroups split the contraction, and `depth` is the most inputs that a warp loads at once.
"""

import dataclasses

from jax.experimental import pallas as pl

from jmoe.pallas.gemm.shape import Shape
from jmoe.pallas.gemm.tile import Choices, Tile
from jmoe.pallas.gemv.lines import most_stretches, stretch_inputs
from jmoe.pallas.routing.one_token import needs_no_plan
from jmoe.pallas.simt.intrinsics import QUADS, WARPS
from jmoe.problem import Problem
from jmoe.quant.format import Scheme
from jmoe.quant.weight import weight_bits

RESIDENT_WARPGROUPS = 4  # What an SM holds, at 128 registers a thread.
_CANDIDATES = 3
# Past this many bytes in a token's experts, TMA's longer runs gain more than the GEMV's shorter
# start. That is not so for 4 bits, which the GEMV also decodes faster.
_MOST_BYTES = 128e6


def is_gemv(tile: Tile) -> bool:
    return tile.rows == 1


def illegal_tile(problem: Problem, shape: Shape, tile: Tile) -> str | None:
    """The reason why a tile of one row cannot run the projection, or None."""
    if reason := _obstacle(problem, shape):
        return f"a tile of one row {reason}"
    # Prepared and unprepared weights share a table's entry, so both take the same tiles.
    prepared = shape.scheme and dataclasses.replace(shape.scheme, prepared=True)
    return tile.outside(_choices(prepared, "bfloat16"))


def ranked(problem: Problem, name: str, shape: Shape, gemm_tiles: list[Tile]) -> list[Tile]:
    """The GEMM's tiles for the projection of that name, with any of the GEMV's among them."""
    if _obstacle(problem, shape):
        return gemm_tiles
    weights = problem.top_k * problem.model * problem.hidden * (3 if problem.gate else 2)
    bits, tiles = weight_bits(shape.scheme), Tile.every(_choices(shape.scheme, problem.dtype))
    place = int(bits > 4 and weights * bits / 8 > _MOST_BYTES)
    own = sorted(tiles, key=lambda tile: _rank(problem, name, shape, tile))
    return [*gemm_tiles[:place], *own[:_CANDIDATES], *gemm_tiles[place:]]


def _choices(scheme: Scheme | None, dtype: str) -> Choices:
    stretches = [count for count in (2, 4, QUADS) if count <= most_stretches(scheme, dtype)]
    return {
        "rows": (1,),
        "cols": (2 * QUADS,),
        "depth": tuple(count * stretch_inputs(scheme) for count in stretches),
        "consumers": (1, 2),
        "turns": (False,),
        "cluster": (1,),
        "swapped": (False,),
    }


def _obstacle(problem: Problem, shape: Shape) -> str | None:
    if not (problem.op == "experts" and problem.direction == "forward" and needs_no_plan(problem)):
        return "is for the forward pass of a layer on one token that needs no plan"
    if problem.batch_invariant:
        return "splits the contraction, which batch_invariant=True forbids"
    if shape.transposed:
        return 'takes plain weights only with layout="out_in"'
    if problem.adapters or problem.x_format:
        return "takes no adapters, and no token in fp8"
    scheme = shape.scheme
    if scheme and scheme.fp8 and (scheme.static or 0 < scheme.group < stretch_inputs(scheme)):
        return "takes no input_scale, and no fp8 blocks of 32"
    return None


def _rank(problem: Problem, name: str, shape: Shape, tile: Tile) -> tuple[bool, float]:
    """First a second warpgroup only where blocks are few, and then the least work."""
    length, outputs = stretch_inputs(shape.scheme), shape.outputs * shape.parts
    copies, terms = (1, problem.top_k) if name == "down" else (problem.top_k, 1)
    few = copies * outputs / tile.cols < (RESIDENT_WARPGROUPS - 1) * problem.device.cores
    batch, warps = tile.depth // length, WARPS * tile.consumers
    steps = pl.cdiv(terms * pl.cdiv(shape.inputs, length), warps * batch)
    return tile.consumers != 1 + few, steps * (batch + 0.5)  # A step's wait costs half a stretch.
