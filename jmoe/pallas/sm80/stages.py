"""Which kind of weights a GEMM stages, and how its blocks share an SM's memory."""

from typing import NamedTuple

from jmoe.device import Device
from jmoe.pallas.gemm.shape import Shape
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.mma.decoded import decoded_kind
from jmoe.pallas.mma.staged import StagedWeights
from jmoe.pallas.mma.staging import unstaged_bytes
from jmoe.pallas.sm80.dense import DenseWeights
from jmoe.problem import Problem
from jmoe.quant.format import Scheme

FEWEST_STAGES = 3  # One is being multiplied, and the others hide the latency of the copies.
_MOST_STAGES = 8
_RESERVED_BYTES = 1024  # What the driver takes of an SM's shared memory for each further block.
_HALF_AN_SM = 32 * 128  # Up to this many accumulators, a warpgroup needs at most 128 registers.


class Occupancy(NamedTuple):
    """How many blocks an SM holds at once, and how many stages each then has."""

    blocks: int
    stages: int


def kind_of(scheme: Scheme | None, layout: str) -> type[StagedWeights]:
    """The class that stages and multiplies weights of this format and layout."""
    return DenseWeights if scheme is None else decoded_kind(layout)


def height_step(tile: Tile) -> int:
    """The step in which the rows that are multiplied follow the live ones.

    mma.sync is slow enough that dead rows hold up even a short tile. It takes eight at a time.
    """
    return tile.unit if tile.rows > 64 else max(tile.rows // 4, 8)


def occupancy(
    tile: Tile, groups: int, card: Device, scheme: Scheme | None = None, layout: str = "out_in"
) -> Occupancy:
    """Two blocks where they fit, since one then runs while the other waits or stores."""
    stage = kind_of(scheme, layout).stage_bytes(tile, scheme) + 2 * tile.rows * tile.depth

    def with_blocks(blocks: int) -> Occupancy:
        own = (card.shared_bytes + _RESERVED_BYTES) // blocks - _RESERVED_BYTES
        stages = (own - unstaged_bytes(tile, groups, scheme)) // stage
        return Occupancy(blocks, min(stages, _MOST_STAGES))

    registers_allow = tile.consumers == 1 or tile.rows * tile.cols <= _HALF_AN_SM
    return with_blocks(1 + (registers_allow and with_blocks(2).stages >= FEWEST_STAGES))


def occupancy_of(problem: Problem, shape: Shape, tile: Tile) -> Occupancy:
    return occupancy(tile, problem.experts, problem.device, shape.scheme, shape.layout)
