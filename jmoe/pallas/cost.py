"""A model of a grouped GEMM's time on an H100, to rank tiles. Times are in microseconds."""

import math
import statistics
from typing import NamedTuple

from jmoe.pallas.tile import MMA_M, Tile
from jmoe.problem import Problem


class Shape(NamedTuple):
    """One GEMM of a problem: with weights of `inputs` by `outputs`, or `for_weights` like those."""

    inputs: int  # In each segment of the contraction.
    outputs: int  # In each part.
    layout: str
    parts: int = 1
    segments: int = 1
    for_weights: bool = False


class Rates(NamedTuple):
    memory: float = 3.1e6  # Bytes from DRAM.
    block: float = 1e5  # Bytes that one block can draw.
    latency: float = 0.9  # Of a stage, under load.
    burst: float = 3.2  # Inputs' worth of DRAM time lost at each run along a weight's row.
    macs: float = 3.5e6  # Multiply-adds in one SM, at the power limit.
    cache: float = 2.8e5  # Bytes from L2 whose power costs an SM's tensor cores a microsecond.
    step: float = 0.055  # A stage's barriers.
    epilogue: float = 1.05e4  # Elements that one consumer unloads.
    blend: float = 4.0  # The norm that joins memory time and tensor time. Neither hides entirely.


RATES = Rates()
_SAMPLES = [statistics.NormalDist().inv_cdf((i + 0.5) / 8) for i in range(8)]


def estimate(problem: Problem, shape: Shape, tile: Tile, rates: Rates = RATES) -> float:
    groups, sizes = _groups(problem)
    inputs, outputs = shape.inputs * shape.segments, shape.outputs * shape.parts
    weight_bytes = 2 * groups * inputs * outputs
    if shape.for_weights:
        down, across = (inputs, outputs) if shape.layout == "in_out" else (outputs, inputs)
        tiles = problem.experts * math.ceil(down / tile.rows) * math.ceil(across / tile.span)
        steps = (
            groups / problem.experts * statistics.fmean(math.ceil(n / tile.depth) for n in sizes)
        )
        height, burst = float(tile.rows), 1.0
    else:
        row_tiles = tile.cluster * statistics.fmean(
            math.ceil(n / (tile.rows * tile.cluster)) for n in sizes
        )
        tiles = groups * row_tiles * math.ceil(outputs / tile.span)
        height = statistics.fmean(math.ceil(n / tile.unit) for n in sizes) * tile.unit / row_tiles
        height, steps = max(height, tile.unit), inputs // tile.depth
        burst = 1 + rates.burst / (
            tile.depth if shape.layout == "out_in" else tile.span / shape.parts
        )

    # One tile's time on its SM. A short wgmma waits for its 64 rows of weights to leave shared memory.
    stage_bytes = 2 * tile.depth * (tile.span / tile.cluster + height)
    macs = tile.span * tile.depth * max(height, (MMA_M + height) / 2)
    busy = steps * (macs / rates.macs + stage_bytes / rates.cache + rates.step)
    unload = height * tile.cols / rates.epilogue
    busy = max(busy, (busy + unload) / 2) if tile.turns else busy + unload
    slots = problem.device.cores if problem.device.is_hopper else 132
    tensor = busy * math.ceil(tiles / slots) if tiles < slots else busy * (tiles / slots + 0.5)

    # The last wave may have too few blocks to draw DRAM's bandwidth.
    moved = weight_bytes * burst + 2 * groups * statistics.fmean(sizes) * (inputs + outputs)
    ahead = (tile.stages(problem.experts) - 1) * 2 * tile.depth * tile.span
    draw, blocks = min(rates.block, ahead / rates.latency), slots
    waves, last = divmod(tiles, blocks)
    memory = (moved / tiles) * (
        waves * max(blocks / rates.memory, 1 / draw) + (last and max(last / rates.memory, 1 / draw))
    )
    return float((memory**rates.blend + tensor**rates.blend) ** (1 / rates.blend))


def streams(problem: Problem, tile: Tile, outputs: int) -> bool:
    """Whether L2 should evict a GEMM's weights first: they are barely reused, and its result fits.

    A larger result is written back less efficiently when it is allowed to fill the cache.
    """
    result_bytes = 2 * problem.rows_per_expert * problem.experts * outputs
    return problem.rows_per_expert <= 2 * tile.rows and result_bytes <= 40e6


def _groups(problem: Problem) -> tuple[float, list[float]]:
    """How many groups have rows, and a sample of their sizes."""
    mean = problem.rows_per_expert
    used = 1 - (1 - min(problem.top_k / problem.global_experts, 1)) ** problem.tokens
    mean /= used
    # Real routers are less even than a random one.
    spread = math.sqrt(mean * (1 - 1 / problem.global_experts) + (0.08 * mean) ** 2)
    return used * problem.experts, [min(max(mean + spread * z, 1), problem.rows) for z in _SAMPLES]
