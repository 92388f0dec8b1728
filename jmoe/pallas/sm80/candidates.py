"""Which tiles the mma.sync loops can run, and the best few of them by the cost model."""

from jmoe.pallas.gemm.shape import Shape, keeps_float32
from jmoe.pallas.gemm.tile import MMA_M, Choices, Tile
from jmoe.pallas.mma.decoded import illegal_codes
from jmoe.pallas.sm80.cost import estimate
from jmoe.pallas.sm80.stages import FEWEST_STAGES, occupancy_of
from jmoe.problem import Problem

CHOICES: Choices = {
    "rows": (16, 32, 64, 96, 128),
    "cols": (64, 128),
    "depth": (32, 64, 128, 256),
    "consumers": (1, 2),
    "turns": (False,),
    "cluster": (1,),
    "swapped": (False,),
}
_CANDIDATES = 8
_TILES = Tile.every(CHOICES)


def best_tiles(problem: Problem, shape: Shape) -> list[Tile]:
    """The fastest legal tiles by the cost model, each at its best height alone."""
    most = _most_sums(problem, shape)
    roomy = (tile for tile in _TILES if tile.rows * tile.cols <= most)
    legal = [tile for tile in roomy if not illegal_tile(problem, shape, tile)]
    best: dict[tuple[int, int, int], Tile] = {}
    for tile in sorted(legal, key=lambda tile: estimate(problem, shape, tile)):
        best.setdefault((tile.cols, tile.depth, tile.consumers), tile)
    return [*best.values()][:_CANDIDATES]


def _most_sums(problem: Problem, shape: Shape) -> int:
    """The most accumulators of a warpgroup with which the GEMM does not spill. More are legal."""
    if keeps_float32(problem, shape):
        return (64 if shape.effort > 1 else 96) * 128
    if shape.scheme:  # Decoding takes registers, and most where a scale serves only 16 inputs.
        return (64 if shape.transposed and shape.scheme.group == 16 else 96) * 128
    if shape.effort > 1 and problem.device.sm >= 100:
        return 96 * 128  # This epilogue only just fits, and ptxas needs a little more on Blackwell.
    return 128 * 128


def illegal_tile(problem: Problem, shape: Shape, tile: Tile) -> str | None:
    """The reason why the tile cannot run the GEMM on the problem's card, or None."""
    if reason := tile.outside(CHOICES):
        return reason
    if shape.for_weights and tile.rows % MMA_M:
        return f"a weight gradient takes rows in multiples of {MMA_M}"
    if shape.scheme and (reason := illegal_codes(tile, shape)):
        return reason
    if occupancy_of(problem, shape, tile).stages < FEWEST_STAGES:
        return f"the card's shared memory holds fewer than {FEWEST_STAGES} stages"
    return None
