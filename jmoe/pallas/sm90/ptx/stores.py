"""Storing boxes of shared memory by TMA."""

from typing import Any

from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir

from jmoe.pallas.simt.intrinsics.memory import load, store
from jmoe.pallas.simt.intrinsics.primitive import Ref, emit, launch_context, ptx, with_twin
from jmoe.pallas.simt.slab import PIECE, SLAB_COLS, row_and_piece, slab_places
from jmoe.pallas.sm90.ptx.tiles import as_index


def _store_box_twin(boxes: Ref, box: Array, target: Ref, corner: tuple[Any, Any, Any]) -> None:
    (matrix, first_row, first_col), within = corner, row_and_piece()[1] * PIECE
    for place in slab_places(boxes.shape[1]):
        row, col = first_row + place, first_col + within
        inside = (row < target.shape[1]) & (col < target.shape[2])
        piece = load(boxes, box, place, within, width=PIECE)
        run = 1 if target.shape[2] % SLAB_COLS else SLAB_COLS // PIECE
        store(target, matrix, row, col, value=piece, where=inside, run=run)


@with_twin(_store_box_twin)
def store_box(boxes: Ref, box: Array, target: Ref, corner: tuple[Any, Any, Any]) -> None:
    """Starts to copy `boxes[box]` to `target[corner]`, without what lies outside that matrix.

    A box has 64 columns of 16 bits, in the swizzle that `store_transposed` leaves. Its writers must
    have called `fence_async`, and then synchronised.
    """

    def build(shared: Any, memory: Any, *scalars: ir.Value) -> None:
        (context, leader), (box, matrix, row, col) = launch_context(), map(as_index, scalars)
        with mgpu.when(leader):
            context.async_copy(
                src_ref=mgpu.memref_slice(shared, box),
                dst_ref=memory,
                gmem_slice=(matrix, mgpu.ds(row, boxes.shape[1]), mgpu.ds(col, SLAB_COLS)),
                swizzle=128,
                arrive=True,
                predicate=None,
            )

    emit(build, boxes, target, box, *corner)


@with_twin(lambda: None)
def wait_for_stores() -> None:
    """Holds the thread that issues `store_box` until TMA has read all of its boxes."""

    def build() -> None:
        ptx("cp.async.bulk.wait_group.read 0;")

    emit(build)
