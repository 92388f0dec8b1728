"""How a GEMM's weights reach the tensor cores. The main loop takes one of these as a parameter."""

import dataclasses
import functools

import jax
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.checks import static
from jmoe.experts import in_out
from jmoe.pallas import intrinsics
from jmoe.pallas.intrinsics import SWIZZLED, Ref
from jmoe.pallas.tile import MMA_M, Tile
from jmoe.pallas.warp import divide


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Part:
    """Outputs from `offset` of the matrix that `segments` make when joined along their inputs."""

    segments: tuple[Array, ...]
    offset: int = static(default=0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseWeights:
    """16-bit weights, which TMA copies and wgmma reads in either layout.

    A tile takes the same outputs from each of the `parts`, so that a gate meets its up half.
    """

    parts: tuple[Part, ...]
    width: int = static()  # Outputs in each part.
    layout: str = static()
    streamed: bool = static(default=False)  # Whether L2 should keep other data in preference.

    @classmethod
    def of(cls, *segments: Array, layout: str, streamed: bool = False) -> "DenseWeights":
        return cls((Part(segments),), in_out(segments[0], layout)[1], layout, streamed)

    def stages_type(self, tile: Tile, stages: int) -> Ref:
        shape: tuple[int, ...] = (tile.span, tile.depth)
        if self.layout == "in_out":
            shape = (len(self.parts), tile.depth, tile.span // len(self.parts))
        return plgpu.SMEM((stages, *shape), self.parts[0].segments[0].dtype, transforms=SWIZZLED)

    def copy(
        self, tile: Tile, group: Array, col_tile: Array, k: Array, stage: Ref, full: Ref
    ) -> None:
        """Starts to fill `stage` with the inputs from `k`. Each part arrives once on `full`."""
        share, multicast = tile.span // len(self.parts), "cluster" if tile.cluster > 1 else None

        def copy_part(i: int, matrix: Ref, first_input: int) -> None:
            inputs = pl.ds(k - first_input, tile.depth)
            outputs = pl.ds(self.parts[i].offset + col_tile * share, share)
            if self.layout == "in_out":
                source, target = matrix.at[group, inputs, outputs], stage.at[i]
            else:
                source, target = (
                    matrix.at[group, outputs, inputs],
                    stage.at[pl.ds(i * share, share)],
                )
            plgpu.copy_gmem_to_smem(source, target, full, collective_axes=multicast)
            if self.streamed:
                intrinsics.mark_last_copy_streamed()

        for i, part in enumerate(self.parts):
            length = in_out(part.segments[0], self.layout)[0]
            copies = [
                functools.partial(copy_part, i, m, s * length) for s, m in enumerate(part.segments)
            ]
            lax.switch(divide(k, length)[0], copies)

    def operand(self, tile: Tile, stage: Ref, block: int, sharer: Array | int) -> Ref:
        """The [64, depth] left operand of a consumer's wgmma number `block`."""
        first = tile.first_output(block, sharer)
        if self.layout == "out_in":
            return stage.at[pl.ds(first, MMA_M)]
        part = block if len(self.parts) > 1 else 0
        return stage.at[part, :, pl.ds(first - part * (tile.span // 2), MMA_M)].T
