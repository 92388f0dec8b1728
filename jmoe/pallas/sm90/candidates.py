"""Which tiles Hopper's main loops can run, and the best few of them by the cost model."""

import dataclasses
from typing import Any

from jmoe.pallas.gemm.shape import Shape, keeps_float32
from jmoe.pallas.gemm.tile import MMA_M, Choices, Tile
from jmoe.pallas.mma.decoded import illegal_codes
from jmoe.pallas.simt.slab import SLAB_COLS
from jmoe.pallas.sm90.cost import estimate
from jmoe.pallas.sm90.gather import promotions
from jmoe.pallas.sm90.ptx import FP8_DEPTH
from jmoe.pallas.sm90.stages import stage_count_of
from jmoe.pallas.sm90.weights.dense import needs_strips
from jmoe.problem import Problem
from jmoe.quant.weight import weight_bits

CHOICES: Choices = {
    "rows": (16, 32, 64, 96, 128, 160, 192, 256),
    "cols": (64, 128),
    "depth": (64, 128, 192, 256, 512),
    "consumers": (1, 2, 4),
    "turns": (False, True),
    "cluster": (1, 2),
    "swapped": (False, True),
}
_CANDIDATES = 8
_TILES = Tile.every(CHOICES)


def takes(shape: Shape) -> bool:
    """Whether the weights are as large as the smallest box that TMA copies."""
    return min(shape.inputs, shape.outputs) >= SLAB_COLS


def best_tiles(problem: Problem, shape: Shape) -> list[Tile]:
    """The fastest legal tiles by the cost model, without those that run like a faster one."""
    times = {
        tile: estimate(problem, shape, tile)
        for tile in _TILES
        if _is_apt(problem, shape, tile) and not illegal_tile(problem, shape, tile)
    }
    best: list[Tile] = []
    for tile in sorted(times, key=times.__getitem__):
        if len(best) < _CANDIDATES and not any(_runs_like(tile, other, times) for other in best):
            best.append(tile)
    return best


def _is_apt(problem: Problem, shape: Shape, tile: Tile) -> bool:
    """Whether a tile is worth ranking. A tile that is not may still be legal."""
    if problem.rank2 and shape.effort > 1 and tile.rows * tile.cols > 96 * 128:
        return False  # An epilogue that holds both a pre-activation and a term would spill.
    most = (64 if shape.effort > 1 else 128) * 128
    if keeps_float32(problem, shape) and tile.rows * tile.cols > most:
        return False  # The epilogue would spill beside a product that stays in float32.
    most = (32 if weight_bits(shape.scheme) == 4 or shape.effort > 1 else 64) * 128
    if shape.fp8 and promotions(tile) > 1 and tile.rows * tile.cols > most:
        return False  # The main loop would spill beside the several products of a stage.
    if shape.fp8 and weight_bits(shape.scheme) == 4 and tile.rows > 160:
        return False  # So would one that converts its weights beside so tall a product.
    if (shape.inputs | shape.outputs) % SLAB_COLS and tile.rows > 160 and not shape.for_weights:
        return False  # It loads the most rows for its outputs, and odd widths make that slower.
    if tile.cluster > 1 and (tile.rows < 96 or problem.rows_per_expert <= tile.rows):
        return False  # The second block would have few rows, and would halve the bytes in flight.
    return tile.consumers > 1 or tile.rows <= 64  # Nothing would hide a lone consumer's epilogue.


def _runs_like(tile: Tile, better: Tile, times: dict[Tile, float]) -> bool:
    """Whether timing `tile` would tell little that timing `better` does not.

    Spare height changes little, and so does a second consumer for a short tile.
    """
    ignored: dict[str, Any] = {"rows": better.rows}
    if max(tile.rows, better.rows) <= 32 and tile.sharers == better.sharers:
        ignored |= {"consumers": better.consumers, "turns": better.turns}
    alike = dataclasses.replace(tile, **ignored) == better
    return alike and (better.rows < 128 or times[tile] < 1.01 * times[better])


def illegal_tile(problem: Problem, shape: Shape, tile: Tile) -> str | None:
    """The reason why the tile cannot run the GEMM on Hopper, or None."""
    if reason := tile.outside(CHOICES):
        return reason
    if tile.swapped and (reason := _illegal_if_swapped(tile, shape)):
        return reason
    share = tile.span // shape.parts
    if shape.for_weights:
        if reason := _illegal_for_weights(tile, shape):
            return reason
    elif reason := _illegal_depth(tile, shape):
        return reason
    elif share > shape.outputs:
        return f"a tile of {share} outputs is wider than the {shape.outputs} of the weights"
    if tile.rows * tile.cols > 160 * 128:
        return "its accumulators would spill from the registers"
    if tile.depth > 256 and not shape.fp8:
        return f"depth={tile.depth} is for fp8"
    if tile.turns and tile.consumers != 2:
        return "taking turns needs two consumers"
    if tile.consumers == 4 and not (shape.decoded and tile.rows <= 64 and tile.cols == MMA_M):
        return f"four consumers are for decoded weights, at most 64 rows and cols={MMA_M}"
    in_registers = shape.decoded or weight_bits(shape.scheme) == 4
    halves_adjoin = in_registers or (shape.layout == "out_in" and tile.sharers == 1)
    if tile.cols < shape.parts * MMA_M and not halves_adjoin:
        return "one wgmma holds a gate and an up half only for one consumer of out_in weights"
    if stage_count_of(problem, shape, tile) < 3:
        return "shared memory holds fewer than three stages"
    return None if shape.scheme is None else _illegal_if_quantised(tile, shape)


def _illegal_for_weights(tile: Tile, shape: Shape) -> str | None:
    if tile.cluster > 1:
        return "a weight gradient takes cluster=1"
    if not shape.fp8:
        if tile.rows % MMA_M or tile.depth != MMA_M:
            return f"this weight gradient takes rows in multiples of {MMA_M}, and depth={MMA_M}"
    elif not tile.swapped:
        return "a weight gradient in fp8 takes a swapped tile"
    elif tile.span > (narrow := min(shape.inputs, shape.outputs)):
        return f"a tile is wider than the {narrow} columns of a factor"
    return None


def _illegal_depth(tile: Tile, shape: Shape) -> str | None:
    # Inputs that are whole slabs can be whole steps too, unless a format needs a certain depth.
    whole = shape.inputs % SLAB_COLS == 0 and (shape.scheme is None or shape.transposed)
    if whole and shape.inputs % tile.depth:
        return f"depth={tile.depth} does not divide the {shape.inputs} inputs"
    if tile.depth > shape.inputs:
        return f"depth={tile.depth} is more than the {shape.inputs} inputs"
    strips = shape.scheme is None and needs_strips(shape.inputs, shape.outputs, shape.layout)
    if strips and tile.depth > SLAB_COLS and not shape.transposed:
        return f"rows of {shape.inputs} weights take depth={SLAB_COLS}"
    return None


def _illegal_if_swapped(tile: Tile, shape: Shape) -> str | None:
    has_blocks = shape.scheme and shape.scheme.format == "fp8_block"
    if not (shape.fp8 and shape.scaled_by_step and has_blocks):
        return "a swapped tile is for products in block fp8"
    if shape.outputs % MMA_M:
        return f"a swapped tile needs a multiple of {MMA_M} outputs"
    if shape.affine:
        return "a swapped tile takes no bias and no weight on its input"
    if (tile.rows, tile.cols, tile.depth, tile.consumers) != (128, 128, FP8_DEPTH, 2):
        return f"a swapped tile has rows=128, cols=128, depth={FP8_DEPTH} and two consumers"
    return None


def _illegal_if_quantised(tile: Tile, shape: Shape) -> str | None:
    if shape.fp8:
        least = FP8_DEPTH if shape.inputs >= FP8_DEPTH else SLAB_COLS
        if tile.depth % least or (tile.depth > least and shape.inputs % least):
            return f"fp8 takes depth={least}, or a multiple if the inputs are one too"
    if (shape.decoded or weight_bits(shape.scheme) == 4) and (reason := illegal_codes(tile, shape)):
        return reason
    if _registers(tile, shape) > 192:
        return "its accumulators would spill from the registers"
    return None


def _registers(tile: Tile, shape: Shape) -> int:
    """The registers that a consumer thread needs for its accumulators and their operands."""
    sums = tile.rows * tile.cols // 128
    if not shape.fp8:
        return sums + (64 if shape.transposed else 32)
    scales = tile.rows // 4 if shape.scaled_by_step and not tile.swapped else 0
    return sums + promotions(tile) * (tile.rows // 2 + scales)
