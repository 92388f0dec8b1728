"""Which kind of weights a GEMM stages, and how many stages then fit in shared memory."""

from jmoe.device import H100
from jmoe.pallas.gemm.shape import Shape, suits_fp8
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.mma.decoded import decoded_kind
from jmoe.pallas.mma.staged import StagedWeights
from jmoe.pallas.mma.staging import unstaged_bytes
from jmoe.pallas.simt.slab import SLAB_COLS
from jmoe.pallas.sm90.dense import DenseWeights
from jmoe.pallas.sm90.fp8 import Fp8Weights, NibbleWeights
from jmoe.pallas.sm90.gather import promotions, row_stage_bytes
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


def stage_count(
    tile: Tile, groups: int, scheme: Scheme | None = None, layout: str = "out_in", outputs: int = 0
) -> int:
    """The number of stages that fit beside the epilogue's staging, two tables and the barriers."""
    free = H100.shared_bytes - unstaged_bytes(tile, groups, scheme)
    kind = kind_of(scheme, layout)
    stage = kind.stage_bytes(tile, scheme) + row_stage_bytes(tile, fp8=issubclass(kind, Fp8Weights))
    if kind is Fp8Weights and outputs % SLAB_COLS:  # Each output may then stage its own scales.
        stage += 4 * promotions(tile) * tile.span
    return min(free // stage, _MOST_STAGES)


def stage_count_of(problem: Problem, shape: Shape, tile: Tile) -> int:
    return stage_count(tile, problem.experts, shape.scheme, shape.layout, shape.outputs)
