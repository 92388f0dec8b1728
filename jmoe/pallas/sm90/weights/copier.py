"""Copying weights into the ring by TMA."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.pallas.gemm.schedule import Work
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.sm90 import ptx


class TmaCopier(NamedTuple):
    """The producer's `Copier` for one slot. Its copies complete on the barrier `full[barrier]`."""

    tile: Tile
    work: Work
    slot: Array
    full: Ref
    barrier: Array
    streamed: bool  # Whether L2 should evict first the weights that only one tile reads.

    def copy_box(
        self, source: Ref, corner: tuple[Any, Any, Any], stages: Ref, first: int, height: int
    ) -> None:
        matrix, row, col = corner
        box = source.at[matrix, pl.ds(row, height), pl.ds(col, stages.shape[-1])]
        self.copy(box, stages.at[self.slot, pl.ds(first, height)])

    def copy(self, source: Ref, target: Ref) -> None:
        """Starts a copy to every block of the cluster, and arrives once."""
        multicast = "cluster" if self.tile.cluster > 1 else None
        plgpu.copy_gmem_to_smem(
            source, target, self.full.at[self.barrier], collective_axes=multicast
        )
        self._hint()

    def copy_strip(
        self, source: Ref, corner: tuple[Any, Any, Any], stages: Ref, first: int, height: int
    ) -> None:
        """`copy_box` for 16-bit rows of any length. It does not arrive."""
        place, barrier = (self.slot, first, height), (self.full, self.barrier)
        ptx.copy_strip(source, corner, stages, place, *barrier, multicast=self.tile.cluster > 1)
        self._hint()

    def once(self, copy: Callable[[], None]) -> None:
        copy()

    def _hint(self) -> None:
        if self.streamed:
            ptx.mark_last_copy_streamed(self.work.sole)
