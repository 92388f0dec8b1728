"""Filling stages by cp.async, and waiting for those copies."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxlib.mlir.dialects import arith

from jmoe.pallas.mma.ptx.codes import swizzled
from jmoe.pallas.simt.intrinsics.memory import locate
from jmoe.pallas.simt.intrinsics.primitive import (
    THREADS,
    Ref,
    base_address,
    emit,
    ptx,
    unswizzled,
    with_twin,
)
from jmoe.pallas.simt.intrinsics.threads import column, thread_index
from jmoe.pallas.simt.launch import warpgroup_index
from jmoe.pallas.simt.warp import divide

_PIECE_BYTES = 16  # What one thread copies at a time.
_LINE_BYTES = 128


@dataclasses.dataclass(frozen=True)
class Box:
    """The `height` rows of a stage from row `first` on, of which each warpgroup fills a share.

    Neighbouring threads take the pieces of one cache line. A row of several lines takes a copy for
    each.
    """

    stages: Ref  # [stages, rows, columns], whose rows have a power of two of bytes.
    first: int
    height: int
    warpgroups: int

    @property
    def pitch(self) -> int:
        return self.stages.shape[2] * self.stages.dtype.itemsize

    @property
    def row_threads(self) -> int:
        return min(self.pitch, _LINE_BYTES) // _PIECE_BYTES

    @property
    def share(self) -> int:
        return self.height // self.warpgroups

    @property
    def tops(self) -> range:
        """Where each round of copies starts in the warpgroup's share."""
        return range(0, self.share, THREADS // self.row_threads)

    def places(self) -> list[Array]:
        """The thread's row of the box in each round. The last may lie past its share."""
        row = warpgroup_index() * self.share + divide(thread_index(), self.row_threads)[0]
        return [row + top for top in self.tops]

    def is_busy(self, top: int) -> Array | bool:
        """Whether the thread has a row in that round."""
        left = self.share - top
        return left >= self.tops.step or thread_index() < left * self.row_threads

    def columns(self, first: Any, end: Any) -> tuple[Array, dict[int, Array]]:
        """The thread's first column, and by offset in bytes whether each line's is before `end`."""
        size = self.stages.dtype.itemsize
        col = first + self._piece() // size
        return col, {line: col < end - line // size for line in range(0, self.pitch, _LINE_BYTES)}

    def target(self, slot: Array) -> Array:
        """The offset in bytes of the thread's first piece."""
        corner = (slot * self.stages.shape[1] + self.first) * self.pitch
        return corner + swizzled(self.places()[0], self._piece(), self.pitch)

    def _piece(self) -> Array:
        return divide(thread_index(), self.row_threads)[1] * _PIECE_BYTES


def _fill_twin(
    matrix: Array, rows: Sequence[Array], cols: Any, box: Box, slot: Array, where: Any, dead: Any
) -> None:
    picked = jnp.concatenate([column(row)[:: box.row_threads] for row in rows])[: box.share]
    wanted = cols[0] + jnp.arange(box.stages.shape[2])
    # A read outside the source gives NaN, or the highest code.
    tile = matrix.at[picked, wanted].get(mode="fill")
    tile = jnp.where(wanted < cols[1], tile, jnp.zeros_like(tile))
    tile = jnp.where(picked >= 0, tile, jnp.full_like(tile, dead))

    @pl.when(where)
    def _() -> None:
        box.stages[slot, pl.ds(box.first + warpgroup_index() * box.share, box.share)] = tile


def _copy_box_twin(source: Ref, corner: Any, box: Box, slot: Array, where: Any) -> None:
    (matrix, row, col), (_, height, width) = corner, source.shape
    rows = [jnp.where(row + place < height, row + place, -1) for place in box.places()]
    _fill_twin(source[matrix], rows, (col, width), box, slot, where, dead=0)


@with_twin(_copy_box_twin)
def copy_box(source: Ref, corner: tuple[Any, Any, Any], box: Box, slot: Array, where: Any) -> None:
    """If `where` is true, starts to fill the warpgroup's share of a box from `source[corner]`.

    What lies outside that matrix becomes zeros. The column must be at a multiple of 16 bytes.
    """
    (matrix, row, col), (_, height, width) = corner, source.shape
    row, (col, lines) = row + box.places()[0], box.columns(col, width)
    copies = [
        _Copy(top, top, line, where & box.is_busy(top), inside & (row < height - top))
        for top in box.tops
        for line, inside in lines.items()
    ]
    _start(source, (matrix, row, col), box, slot, copies)


def _gather_rows_twin(
    source: Ref, rows: Any, cols: Any, box: Box, slot: Array, where: Any, *, zero_fill: bool
) -> None:
    # NaN stands for the stale bits that the GPU leaves.
    _fill_twin(source[...], rows, cols, box, slot, where, dead=0 if zero_fill else jnp.nan)


@with_twin(_gather_rows_twin)
def gather_rows(
    source: Ref,
    rows: Sequence[Array],
    cols: tuple[Any, Any],
    box: Box,
    slot: Array,
    where: Any,
    *,
    zero_fill: bool,
) -> None:
    """`copy_box` for any rows of a matrix, of which `rows` has one for each of `box.places()`.

    A negative row is not read: its place keeps stale bits, or with `zero_fill` gets zeros. `cols`
    is the first column and the column from which on there are zeros.
    """
    col, lines = box.columns(*cols)
    for top, row in zip(box.tops, rows, strict=True):
        starts, reads = (True, row >= 0) if zero_fill else (row >= 0, True)
        copies = [
            _Copy(0, top, line, where & box.is_busy(top) & starts, inside & reads)
            for line, inside in lines.items()
        ]
        _start(source, (row, col), box, slot, copies)


class _Copy(NamedTuple):
    """One cp.async, by its offsets from the thread's first piece."""

    source_row: int
    row: int
    line: int  # In bytes, along the row.
    starts: Array
    reads: Array  # If this is false, the copy writes zeros.


def _start(source: Ref, index: Sequence[Any], box: Box, slot: Array, copies: list[_Copy]) -> None:
    """Starts copies that share one address in `source`, and so cost no arithmetic of their own."""
    dtype = jnp.dtype(source.dtype)
    source_pitch = source.shape[-1] * dtype.itemsize

    def build(memory: Any, shared: Any, target: Any, *rest: Any) -> None:
        addresses = arith.addi(base_address(shared), target), locate(memory, dtype, rest[:rank])[1]
        for copy, flags in zip(copies, itertools.batched(rest[rank:], 2), strict=True):
            text = (
                f"@$2 cp.async.cg.shared.global [$0 + {copy.row * box.pitch + copy.line}],"
                f" [$1 + {copy.source_row * source_pitch + copy.line}], {_PIECE_BYTES}, $3;"
            )
            ptx(text, *addresses, *flags)

    rank, flags = len(index), [flag for copy in copies for flag in (copy.starts, ~copy.reads)]
    emit(build, source, unswizzled(box.stages), box.target(slot), *index, *flags)


@with_twin(lambda: None)
def commit_copies() -> None:
    """Closes a group of this thread's copies, which may be empty."""
    emit(lambda: ptx("cp.async.commit_group;"))


@with_twin(lambda: None)
def forbid_unrolling() -> None:
    """Keeps ptxas from unrolling the loop of copies whose body starts here."""
    emit(lambda: ptx('.pragma "nounroll";'))


@with_twin(lambda pending: None)
def wait_for_copies(pending: int) -> None:
    """Waits until all but the last `pending` of this thread's groups have landed."""
    emit(lambda: ptx(f"cp.async.wait_group {pending};"))
