"""One tile of a grouped GEMM, from its steps to its epilogue, as each consumer computes it."""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array, lax

from jmoe.pallas.gemm.inputs import GemmInputs
from jmoe.pallas.gemm.schedule import Schedule, Work
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.mma.coefficients import Affine
from jmoe.pallas.mma.staging import Product, Staging
from jmoe.pallas.simt.launch import block_index, cluster_rank, warpgroup_index
from jmoe.pallas.simt.warp import divide_up


def tile_product(
    inputs: GemmInputs,
    work: Work,
    staging: Staging,
    multiply: Callable[[int], list[Array]],
    step: int,
) -> Product:
    """The tile's product with its bias, ready for `staging.unload`.

    `multiply(height)` runs the main loop on the tile's first `height` rows, a multiple of `step`.
    """
    staging.prefetch(work, inputs.epilogue, inputs.term)
    affine = Affine(inputs, staging.tile, work)  # The main loop hides the latency of its loads.

    def product(height: int) -> Product:
        return staging.cut(affine.apply(multiply(height)))

    # The height fixes the instructions and their registers, so each has a loop of its own.
    heights = range(step, staging.tile.rows + 1, step)
    loops = [functools.partial(product, height) for height in heights]
    return lax.switch(divide_up(work.live_rows, step) - 1, loops)


def finish_tail(inputs: GemmInputs, tile: Tile, schedule: Schedule, outputs: Any) -> None:
    """Hands the epilogue this consumer's share of the rows that no group covers."""
    end = schedule.row_starts[inputs.groups.count]
    block = block_index() * tile.cluster + cluster_rank()
    worker = block * tile.consumers + warpgroup_index()
    workers = schedule.clusters * tile.cluster * tile.consumers
    inputs.epilogue.finish_tail(outputs, end, worker, workers)
