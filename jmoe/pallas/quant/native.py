"""fp8 weights times fp8 rows, which the tensor cores read straight from the stages."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from jmoe.pallas import intrinsics
from jmoe.pallas.quant.weights import StoredWeights
from jmoe.pallas.ring import tile_roles
from jmoe.pallas.vectors import ByToken, own_places
from jmoe.pallas.weights import Pass


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fp8Weights(StoredWeights):
    """Each step's product is added in float32 outside the tensor cores, whose own fp8 sums keep
    only some 14 bits. Scales that change from step to step are applied then, and others last."""

    def multiply(self, run: Pass) -> list[Array]:
        tile, (_, sharer) = run.tile, tile_roles(run.tile)
        places, by_output = own_places(tile, len(self.parts)), self._outer_scales(run)
        by_token = None
        if run.row_scales_smem is None:
            load = functools.partial(run.rows.whole_scale, run.work)
            by_token = ByToken(run.height, run.work, load)
        downs = [(down, 0) for down, _ in intrinsics.fragment_offsets(run.height)]

        def step(k: Array, slot: Array, totals: list[Array]) -> list[Array]:
            own = [self._entries(run, k, slot, (place, 0), downs) for place in places]
            shared: list[Array] = []
            for block in range(len(places)):
                stages, first = (
                    (run.weights_smem[0], run.rows_smem),
                    tile.first_output(block, sharer),
                )
                product = intrinsics.multiply_fp8(*stages, slot, first, run.height)
                if block == 0 and run.row_scales_smem is not None:  # While the tensor cores work.
                    intrinsics.sync_threads("warp")  # Or the compiler would hold up the wgmmas.
                    shared = [intrinsics.load_columns(run.row_scales_smem, slot, run.height)]
                    if len(places) == 1:
                        intrinsics.sync_threads()  # No later wgmma speaks for these loads.
                scales = own[block] + shared
                scale = functools.reduce(jnp.multiply, scales) if scales else 1
                totals[block] += intrinsics.finished(product) * scale
            return totals

        zeros = intrinsics.pack([jnp.float32(0)] * len(downs))
        totals = run.steps.fold(step, [zeros] * len(places))
        blocks = by_output([*map(intrinsics.fragment, totals)])
        return by_token.times(blocks) if by_token else blocks
