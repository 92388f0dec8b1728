"""16-bit weights, which TMA copies and wgmma reads from shared memory in either layout."""

import functools
from collections.abc import Sequence
from typing import Any

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas.gemm.schedule import Work
from jmoe.pallas.gemm.tile import MMA_M, Tile
from jmoe.pallas.mma.staged import StagedWeights, TileRun
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.simt.slab import SLAB_COLS
from jmoe.pallas.sm90.ptx import SWIZZLED
from jmoe.pallas.sm90.weights.copier import TmaCopier
from jmoe.quant.format import Scheme


class DenseWeights(StagedWeights):
    """Plain weights, which need no decoding and no scales."""

    def stages_type(self, tile: Tile, stages: int) -> Ref:
        shape: tuple[int, ...] = (tile.span, tile.depth)
        if self.layout == "in_out":
            shape = (len(self.parts), tile.depth, tile.span // len(self.parts))
        return plgpu.SMEM((stages, *shape), self.parts[0].segments[0].dtype, transforms=SWIZZLED)

    @classmethod
    def stage_bytes(cls, tile: Tile, scheme: Scheme | None) -> int:
        return 2 * tile.span * tile.depth

    def copy(
        self, tile: Tile, work: Work, k: Array, stages: Ref, slot: Array, copier: TmaCopier
    ) -> None:
        segment, first = self.locate(k, tile.depth)

        def copy_part(i: int, matrix: Ref) -> None:
            output = self.parts[i].offset + work.col_tile * (tile.span // len(self.parts))
            self._copy_part(tile, i, matrix, (first, output), stages, copier)

        for i, part in enumerate(self.parts):
            lax.switch(segment, [functools.partial(copy_part, i, m) for m in part.segments])

    def multiply(self, run: TileRun) -> list[Array]:
        def multiply_stage(accumulators: Sequence[Ref], slot: Array) -> None:
            stage, tokens = run.weights_smem.at[slot], run.rows_smem.at[slot, : run.height]
            for block, acc in enumerate(accumulators):
                plgpu.wgmma(acc, self._operand(run.tile, stage, block), tokens.T)

        return run.steps.accumulate(multiply_stage, (run.tile.cols, run.height))

    def _copy_part(
        self,
        tile: Tile,
        i: int,
        matrix: Ref,
        place: tuple[Any, Any],
        stages: Ref,
        copier: TmaCopier,
    ) -> None:
        """Copies part i's share of a stage, given its first input and its first output."""
        (first, output), group, share = place, copier.work.group, tile.span // len(self.parts)
        if self.layout == "out_in":
            copier.copy_box(matrix, (group, output, first), stages, i * share, share)
        else:
            box = matrix.at[group, pl.ds(first, tile.depth), pl.ds(output, share)]
            copier.copy(box, stages.at[copier.slot, i])

    def _operand(self, tile: Tile, stage: Ref, block: int) -> Ref:
        """The [64, depth] left operand of a consumer's wgmma number `block`."""
        first = tile.first_output(block, tile.roles()[1])
        if self.layout == "out_in":
            return stage.at[pl.ds(first, MMA_M)]
        part = block if len(self.parts) > 1 else 0
        return stage.at[part, :, pl.ds(first - part * (tile.span // 2), MMA_M)].T


def needs_strips(inputs: int, outputs: int, layout: str) -> bool:
    """Whether plain weights of these sizes must be `StripWeights`."""
    return bool(inputs % SLAB_COLS or (layout == "in_out" and outputs % SLAB_COLS))


class StripWeights(DenseWeights):
    """Plain weights at widths that are no multiple of 64.

    One TMA box can fill a wide stage only from rows that are whole lines of 128 bytes. Here a stage
    is one line wide, and holds strips of 64 columns one below the other, each a box of its own.
    """

    def stages_type(self, tile: Tile, stages: int) -> Ref:
        shape = stages, tile.span * tile.depth // SLAB_COLS, SLAB_COLS
        return plgpu.SMEM(shape, self.parts[0].segments[0].dtype, transforms=SWIZZLED)

    def _copy_part(
        self,
        tile: Tile,
        i: int,
        matrix: Ref,
        place: tuple[Any, Any],
        stages: Ref,
        copier: TmaCopier,
    ) -> None:
        (first, output), group, share = place, copier.work.group, tile.span // len(self.parts)
        if self.layout == "out_in":
            copier.copy_strip(matrix, (group, output, first), stages, i * share, share)
            return
        for col in range(0, share, SLAB_COLS):
            top = (i * share + col) // SLAB_COLS * tile.depth
            copier.copy_strip(matrix, (group, first, output + col), stages, top, tile.depth)

    def _operand(self, tile: Tile, stage: Ref, block: int) -> Ref:
        if self.layout == "out_in":
            return super()._operand(tile, stage, block)
        strip = block * tile.sharers + tile.roles()[1]
        return stage.at[pl.ds(strip * tile.depth, tile.depth)].T
