"""A model of a grouped GEMM's time with mma.sync, to rank tiles. Times are in an SM's cycles.

The constants count instructions and take an A100's published rates. They are not fitted to any
measurement, so the autotuner may well find a better tile than the first.
"""

import math
import statistics

from jmoe.pallas.gemm.shape import Shape, group_sizes
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.sm80.stages import height_step, occupancy_of
from jmoe.problem import Problem
from jmoe.quant.weight import weight_bits

# What an SM does in a cycle.
_MACS = 1024
_SHARED_BYTES = 128
_L2_BYTES = 28  # While all the SMs load.
_DRAM_BYTES = 12  # Likewise.
_DECODED = 40  # Weights, at about six instructions a pair.
_UNLOADED = 8  # Elements of the product, with a plain store.

_BARRIER = 80  # The cycles for which a step's barrier idles its block.
_LATENCY = 1200  # The cycles from a copy's start until it lands.
_BURST = 16  # The DRAM time that is lost on each run along a weight's row, in bytes.


def estimate(problem: Problem, shape: Shape, tile: Tile) -> float:
    """The GEMM's expected time with this tile."""
    (groups, sizes), (residents, stages) = group_sizes(problem), occupancy_of(problem, shape, tile)

    def mean_count(size: int) -> float:
        return statistics.fmean(math.ceil(rows / size) for rows in sizes)

    size = weight_bits(shape.scheme) / 8
    if shape.for_weights:
        down, across = shape.stored
        tiles: float = problem.experts * math.ceil(down / tile.rows) * math.ceil(across / tile.span)
        steps, height = groups / problem.experts * mean_count(tile.depth), float(tile.rows)
        from_dram = 0.0
    else:
        row_tiles = mean_count(tile.rows)
        tiles = groups * row_tiles * math.ceil(shape.outputs * shape.parts / tile.span)
        steps = shape.segments * math.ceil(shape.inputs / tile.depth)
        height = height_step(tile) * mean_count(height_step(tile)) / row_tiles
        run = size * (tile.span / shape.parts if shape.transposed else tile.depth)
        from_dram = size * tile.span * tile.depth * (1 + _BURST / run) / row_tiles

    # Every warp reads all the rows from shared memory, and its own share of the weights.
    weights, rows = tile.span * tile.depth, 2 * tile.depth
    copied = size * weights + rows * tile.rows
    read = size * weights + 4 * tile.consumers * rows * height
    decoding = 0 if shape.scheme is None else weights * (1 + shape.transposed) / _DECODED
    limits = (
        weights * height / _MACS + decoding / tile.consumers / residents,
        decoding,
        (copied + read) / _SHARED_BYTES,
        (size * weights + rows * height) / _L2_BYTES,
        from_dram / _DRAM_BYTES,
    )
    busy = steps * sum(limit**4 for limit in limits) ** 0.25
    # While a block waits or stores, only another block on its SM can multiply. The pipeline drains
    # after each tile, and fills again during the epilogue.
    unload = max(shape.effort * height * tile.span / _UNLOADED, _LATENCY)
    idle = steps * max(_BARRIER, _LATENCY / (stages - 1) - busy / max(steps, 1)) + unload
    turns = math.ceil(tiles / problem.device.cores)
    return float(turns * (busy + idle / min(residents, turns)) + _LATENCY)
