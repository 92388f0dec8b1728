"""A model of a grouped GEMM's time on Hopper, to rank tiles. Times are in microseconds."""

import math
import statistics
from typing import Any, NamedTuple

from jmoe.pallas.gemm.inputs import GemmInputs
from jmoe.pallas.gemm.shape import Shape, group_sizes
from jmoe.pallas.gemm.tile import MMA_M, Tile
from jmoe.pallas.sm90.deferred import defers
from jmoe.pallas.sm90.stages import stage_count_of
from jmoe.problem import Problem
from jmoe.quant.fp8 import BLOCK
from jmoe.quant.weight import weight_bits


class Rates(NamedTuple):
    """The model's constants. Times are in microseconds, and rates are per microsecond.

    They are fitted to the kernels' times on the benchmark's models. Those were taken on an H100,
    and for bf16 and block fp8 on an H200 too.
    """

    block: float = 1.5e5  # The rate at which one SM can load bytes.
    latency: float = 1.0  # The time from a stage's release until it is full again.
    burst: float = 2.9  # The DRAM time lost on each run along a weight's row, in 16-bit elements.
    reread: float = 0.1  # The share of a group's later tiles that miss its weights in L2.
    macs: float = 3.2e6  # The rate of multiply-adds in one SM, at the power limit.
    cache: float = 3.8e5  # The bytes from L2 that use as much power as a microsecond of `macs`.
    step: float = 0.04  # The time that a stage's barriers take.
    epilogue: float = 9e3  # The rate at which one consumer unloads elements.
    gather: float = 8e4  # The rate at which cp.async loads the bytes of a weight gradient's factor.
    share: float = 6e4  # The rate at which each SM gets bytes from L2, when all of them load.
    # The rate at which one SM can decode weights, as bound by instruction issue.
    decode: float = 8e4
    # The share that a lone consumer's stalls add to the time of decoding. More consumers hide them.
    stall: float = 1.1
    scales: float = 0.095  # The time that a stage waits for its scales, before any decoding.
    sliver: float = 1.2  # DRAM's slowdown for runs that are shorter than a cache line.
    # What a short, wide tile of codes wastes on long rows that are not whole cache lines.
    straddle: float = 1.35
    produce: float = 0.27  # The producer's time for a stage of fp8.
    # In w4a8 a consumer converts a product's weights and only then multiplies. These are its rates
    # of weights and of multiply-adds.
    convert: float = 2.4e4
    consume: float = 4.1e6
    alone: float = 1.25  # An fp8 step's slowdown where no other consumer's wgmmas fill its gaps.
    # An fp8 step's slowdown where a thread loads the block scales of a quarter of the tokens.
    columns: float = 1.14
    coupled: float = 1.1  # A step's slowdown where a cluster's blocks wait for each other.
    # The number of hidden elements whose rounding in the epilogue saves a microsecond.
    rounding: float = 2e6
    blend: float = 4.0  # The p-norm that joins two limits, since neither wholly hides the other.


RATES = Rates()
_BURST_BYTES = 64


class _Load(NamedTuple):
    """The expected work of one GEMM with one tile."""

    tiles: float
    steps: float  # The mean number of steps in a tile.
    height: float
    dram_bytes: float
    waste: float  # DRAM's time, relative to reading the same bytes in order.


def estimate(problem: Problem, shape: Shape, tile: Tile, rates: Rates = RATES) -> float:
    """The GEMM's expected time with this tile."""
    load = _load(problem, shape, tile, rates)
    cores = problem.device.cores
    bandwidth = problem.device.bandwidth

    def blend(*limits: float) -> float:
        return float(sum(limit**rates.blend for limit in limits) ** (1 / rates.blend))

    weights, rows = (size * tile.depth for size in _element_bytes(shape))
    multiply = _step_time(shape, tile, load.height, rates)
    # One stage is being multiplied and another is released late. Only the rest hide latency.
    refill = rates.latency / (stage_count_of(problem, shape, tile) - 1.5)
    draw = (weights * tile.span + rows * load.height) / rates.block
    busy = load.steps * blend(multiply, max(refill, draw))
    unload = shape.effort * load.height * tile.cols / rates.epilogue
    overlaps = tile.turns or (shape.for_weights and defers(tile, shape.fp8, problem.dtype))
    busy = max(busy, (busy + unload) / 2) if overlaps else busy + unload

    # The last wave takes a whole tile's time, unless its few blocks are held up by DRAM anyway.
    waves, last = divmod(load.tiles, cores)
    memory = load.dram_bytes * load.waste / load.tiles / bandwidth
    tail = blend(busy, last * memory) if last else 0
    # Blocks never finish together, and the longer a tile takes the further apart they are.
    time = (waves + 0.1) * blend(busy, cores * memory) + tail + overlaps * unload
    if shape.rounds and not rounds_result(shape, tile):
        time += problem.rows_per_expert * problem.experts * shape.outputs / rates.rounding
    return time


def _step_time(shape: Shape, tile: Tile, height: float, rates: Rates) -> float:
    """The time for one step of the main loop, once its operands are in shared memory."""
    weights, rows = (size * tile.depth for size in _element_bytes(shape))
    # A short wgmma waits for its 64 rows of weights to leave shared memory.
    macs = tile.span * tile.depth * (height if shape.decoded else max(height, (MMA_M + height) / 2))
    cached = weights * tile.span / (1 if shape.fp8 else tile.cluster) + rows * height
    time = macs / rates.macs / (1 + shape.fp8) + cached / rates.cache + rates.step
    time *= rates.coupled if tile.cluster > 1 else 1
    if shape.gathered:
        is_down = (shape.gathered == "inputs") == (shape.layout == "in_out")
        time += rows * (tile.rows if is_down else tile.span) / rates.gather
    if shape.for_weights:
        return max(time, cached / rates.share)
    if shape.fp8:
        time *= rates.alone if tile.sharers == 1 else 1
        time *= rates.columns if shape.scaled_by_step and not tile.swapped else 1
        if weight_bits(shape.scheme) == 4:
            time = max(time, tile.cols * tile.depth * (1 / rates.convert + height / rates.consume))
        return max(time, rates.produce)
    if shape.decoded:
        decoded = tile.span * tile.depth * (2 if shape.transposed else 1)
        decoding = decoded / rates.decode * (1 + rates.stall / tile.sharers) + rates.scales
        return math.hypot(time, decoding)
    return time


def _load(problem: Problem, shape: Shape, tile: Tile, rates: Rates) -> _Load:
    groups, sizes = group_sizes(problem)
    inputs, outputs = shape.inputs * shape.segments, shape.outputs * shape.parts
    size = _element_bytes(shape)[0]
    moved = groups * (size * inputs * outputs + 2 * statistics.fmean(sizes) * (inputs + outputs))

    def mean_count(size: int) -> float:
        return statistics.fmean(math.ceil(rows / size) for rows in sizes)

    if shape.for_weights:
        down, across = (inputs, outputs) if shape.layout == "in_out" else (outputs, inputs)
        tiles: float = problem.experts * math.ceil(down / tile.rows) * math.ceil(across / tile.span)
        return _Load(tiles, groups / problem.experts * mean_count(tile.depth), tile.rows, moved, 1)
    row_tiles = tile.cluster * mean_count(tile.rows * tile.cluster)
    height = tile.tiling.grain * max(mean_count(tile.tiling.grain) / row_tiles, 1)
    run: float = tile.depth if shape.layout == "out_in" else tile.span / shape.parts
    tiles = groups * row_tiles * math.ceil(outputs / tile.span)
    reread = rates.reread * (1 - tile.cluster / row_tiles)
    waste = (1 + rates.burst * 2 / size / run + reread) * (rates.sliver if size * run < 128 else 1)
    straddles = shape.decoded and not shape.transposed and size * inputs % 128 and inputs > 2048
    if straddles and height < 40 and tile.span > 128:
        waste *= rates.straddle
    return _Load(tiles, math.ceil(inputs / tile.depth), height, moved, waste)


def _element_bytes(shape: Shape) -> tuple[float, float]:
    """The bytes in one weight, and in one element of the rows."""
    return weight_bits(shape.scheme) / 8, 1 if shape.fp8 else 2


def rounds_result(shape: Shape, tile: Tile) -> bool:
    """Whether the GEMM saves a pass by rounding its own result to fp8.

    A consumer must then hold all the columns that share a scale.
    """
    return shape.rounds and tile.swapped and tile.span >= shape.parts * BLOCK


def streams(inputs: GemmInputs, result: Any, tile: Tile) -> bool:
    """Whether L2 should evict first the weights that only one tile reads, and keep the result.

    A large result is written back less efficiently when it is allowed to fill the cache. Rows that
    start inside one of DRAM's bursts share it between two steps, so it has to stay for the second.
    """
    rows, weights = inputs.mean_rows, inputs.weights
    if rows is None or weights.length * weight_bits(weights.scheme) // 8 % _BURST_BYTES:
        return False
    return rows <= 2 * tile.rows and 2 * rows * inputs.groups.count * result.shape[1] <= 40e6
