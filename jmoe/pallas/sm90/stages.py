"""Which kind of weights a GEMM stages, and how many stages then fit in shared memory."""

from jmoe.device import H100
from jmoe.pallas.gemm.shape import Shape, suits_fp8
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.mma.decoded import decoded_kind
from jmoe.pallas.mma.staged import StagedWeights
from jmoe.pallas.mma.staging import unstaged_bytes
from jmoe.pallas.simt.slab import SLAB_COLS
from jmoe.pallas.sm90.deferred import PORTION
from jmoe.pallas.sm90.gather import promotions, row_stage_bytes
from jmoe.pallas.sm90.weights.dense import DenseWeights
from jmoe.pallas.sm90.weights.fp8 import Fp8Weights, NibbleWeights
from jmoe.problem import Problem
from jmoe.quant.format import Scheme

_MOST_STAGES = 16  # Pallas tracks the phases of at most 32 barriers in an array.


def kind_of(scheme: Scheme | None, layout: str) -> type[StagedWeights]:
    """The class that stages and multiplies weights of this format and layout."""
    if scheme is None:
        return DenseWeights
    # wgmma cannot transpose 8-bit operands, so a backward pass decodes even fp8.
    if suits_fp8(scheme) and layout == "out_in":
        return Fp8Weights if scheme.fp8 else NibbleWeights
    return decoded_kind(layout)


def stage_count(tile: Tile, groups: int, scheme: Scheme | None, layout: str, outputs: int) -> int:
    """The number of stages that fit beside the epilogue's staging, two tables and the barriers."""
    kind = kind_of(scheme, layout)
    stage = kind.stage_bytes(tile, scheme) + row_stage_bytes(tile, fp8=issubclass(kind, Fp8Weights))
    if kind is Fp8Weights and outputs % SLAB_COLS:  # Each output may then stage its own scales.
        stage += 4 * promotions(tile) * tile.span
    return _fitting(stage, unstaged_bytes(tile, groups, scheme))


def gradient_stage_count(tile: Tile, groups: int, fp8: bool) -> int:
    """`stage_count` for a weight gradient. In fp8 each column of a factor has a scale."""
    column = tile.depth + 4 if fp8 else 2 * tile.depth
    unstaged = unstaged_bytes(tile, groups, Scheme("fp8_block") if fp8 else None)
    if not (fp8 or tile.turns):  # A deferred portion may be larger than the usual staging.
        unstaged += 2 * tile.consumers * (PORTION - tile.unit * tile.cols)
    return _fitting((tile.rows + tile.span) * column, unstaged)


def stage_count_of(problem: Problem, shape: Shape, tile: Tile) -> int:
    if shape.for_weights:
        return gradient_stage_count(tile, problem.experts, shape.fp8)
    return stage_count(tile, problem.experts, shape.scheme, shape.layout, shape.outputs)


def _fitting(stage: int, unstaged: int) -> int:
    return min((H100.shared_bytes - unstaged) // stage, _MOST_STAGES)
