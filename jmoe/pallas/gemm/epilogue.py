"""The forward epilogues: what becomes of a GEMM's product, a slab of rows at a time."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jmoe.activations import Activation
from jmoe.checks import static
from jmoe.pallas.gemm.rows import Rows
from jmoe.pallas.gemm.schedule import Groups
from jmoe.pallas.quant.rounding import Piece, rounded_types
from jmoe.pallas.quant.scale_table import ScaleTable
from jmoe.pallas.simt import elementwise, intrinsics
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.pallas.simt.slab import PIECE, ROW_THREADS, SLAB_COLS, SLAB_ROWS, row_and_piece
from jmoe.pallas.simt.warp import divide_up, live_count
from jmoe.problem import Problem, wide_dtype
from jmoe.quant.fp8 import BLOCK


class Slab(NamedTuple):
    """A thread's share of a slab: `width` columns of one row. Eight threads share a row.

    A thread is not `live` if its row lies past the group's end, or its columns past the part's.
    Its product may then be anything, NaN too.
    """

    row: Array
    col: Array
    width: int
    live: Array

    def load(self, ref: Ref, row: Array, offset: int = 0) -> Array:
        return intrinsics.load(ref, row, self.col + offset, where=self.live, width=self.width)

    def store(self, ref: Ref, value: Array, offset: Array | int = 0, parts: int = 1) -> None:
        """Stores `value` from column `offset` on. A row of `ref` has `parts` of equal width."""
        run = math.gcd(ROW_THREADS, ref.shape[1] // parts // value.shape[1])
        intrinsics.store(ref, self.row, self.col + offset, value=value, where=self.live, run=run)


class Epilogue(Protocol):
    """What a GEMM does with its product. An epilogue is a pytree of the arrays that it reads."""

    @property
    def breadth(self) -> int:
        """The columns of a row that eight threads should hold."""
        return SLAB_COLS

    @property
    def product_dtype(self) -> str:
        """The dtype to which the main loop may round the product before the epilogue gets it."""

    @property
    def may_overwrite(self) -> Array | None:
        """An array that the epilogue reads, and whose memory the first output can share."""
        return None

    def output_types(self, rows: int, width: int) -> Any:
        """The outputs' types, for a product with `width` columns in each part of the weights."""

    def prefetch(self, slab: Slab) -> None:
        """Prefetches into L2 what `fetch` will load. It is called before the product is made."""
        return

    def fetch(self, slab: Slab) -> Any:
        """Starts the loads that `finish` needs, so that those of several slabs overlap."""
        return None

    def finish(self, slab: Slab, parts: list[Array], fetched: Any, outputs: Any) -> None:
        """Stores the results, given the product with each part of the weights in float32."""

    def finish_tail(self, outputs: Any, first_row: Array, worker: Array, workers: int) -> None:
        """Writes this warpgroup's share of the rows outside the groups, if there is a need."""
        return


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Store(Epilogue):
    """Stores the product as it is."""

    dtype: str = static()

    @property
    def breadth(self) -> int:
        """One cache line. With more, each store would fill only half of its sectors."""
        return 128 // jnp.dtype(self.dtype).itemsize

    @property
    def product_dtype(self) -> str:
        return self.dtype

    def output_types(self, rows: int, width: int) -> Any:
        return jax.ShapeDtypeStruct((rows, width), self.dtype)

    def finish(self, slab: Slab, parts: list[Array], fetched: None, outputs: Ref) -> None:
        slab.store(outputs, parts[0])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StoreAndZeroTail(Store):
    """Stores the product, and zeroes the live rows that no group covers."""

    live_rows: Array | None = None

    def finish_tail(self, outputs: Ref, first_row: Array, worker: Array, workers: int) -> None:
        end = live_count(self.live_rows, outputs.shape[0])
        _zero_rows(outputs, first_row, end, lambda row: row < end, worker, workers)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StoreAndZeroPadding(Store):
    """Stores the product, and zeroes the padding rows between `groups`, which have a stride."""

    groups: Groups = dataclasses.field(kw_only=True)

    def finish_tail(self, outputs: Ref, first_row: Array, worker: Array, workers: int) -> None:
        end = outputs.shape[0]
        _zero_rows(outputs, 0, end, lambda r: (r < end) & ~self.groups.covers(r), worker, workers)


def _zero_rows(
    ref: Ref, start: Any, end: Any, dead: Callable[[Array], Array], worker: Array, workers: int
) -> None:
    """Zeroes the `dead` rows in one worker's share of the slabs from `start` to `end`."""
    place, piece = row_and_piece()
    zeros, (whole, rest) = intrinsics.zeros(PIECE), divmod(ref.shape[1], SLAB_COLS)

    @pl.loop(0, divide_up(divide_up(end - start, SLAB_ROWS) - worker, workers))
    def _(turn: Array) -> None:
        row = start + (turn * workers + worker) * SLAB_ROWS + place
        slab = Slab(row, piece * PIECE, PIECE, dead(row))
        pl.loop(0, whole)(lambda i: slab.store(ref, zeros, i * SLAB_COLS))
        if rest:
            slab._replace(live=slab.live & (slab.col < rest)).store(ref, zeros, whole * SLAB_COLS)


@dataclasses.dataclass(frozen=True)
class Gating:
    """Where the activation's operands lie among the up projection's outputs."""

    activation: Activation
    gate: str | None
    hidden: int

    @classmethod
    def of(cls, problem: Problem) -> "Gating":
        assert problem.activation is not None
        return cls(problem.activation, problem.gate, problem.hidden)

    @property
    def offsets(self) -> tuple[int, ...]:
        """The first output of each part. Where there are two parts, the gate comes first."""
        if self.gate in (None, "interleaved"):
            return (0,)
        return (self.hidden, 0) if self.gate == "last" else (0, self.hidden)

    @property
    def outputs(self) -> int:
        return self.hidden * (2 if self.gate else 1)

    def operands(self, parts: list[Array]) -> list[Array]:
        """The activation's operands. An interleaved product is split into its gate and up half."""
        if self.gate != "interleaved":
            return parts
        values = intrinsics.unpack(parts[0])
        return [intrinsics.pack(values[0::2]), intrinsics.pack(values[1::2])]

    def parts(self, operands: list[Array]) -> list[Array]:
        """The inverse of `operands`."""
        if self.gate != "interleaved":
            return operands
        return [intrinsics.interleave(operands)]


class Hidden(NamedTuple):
    """The outputs of the up projection."""

    values: Any  # [rows, F]
    scales: Any = None  # [rows, blocks], if the values were rounded to block fp8.
    pre_activation: Any = None  # [rows, 2F], if it is kept for the backward pass.

    @property
    def rows(self) -> Rows:
        scales = None if self.scales is None else ScaleTable.by_row(self.scales, BLOCK)
        return Rows(self.values, scales=scales, intermediate=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Activate(Epilogue):
    """Stores the activation of the product in `dtype`, and with `keep` the product too."""

    gating: Gating = static()
    dtype: str = static()
    keep: bool = static(default=False)

    @property
    def product_dtype(self) -> str:
        return wide_dtype(self.dtype)

    def output_types(self, rows: int, width: int) -> Hidden:
        hidden = jax.ShapeDtypeStruct((rows, self.gating.hidden), self.dtype)
        kept = jax.ShapeDtypeStruct((rows, self.gating.outputs), self.product_dtype)
        return Hidden(hidden, pre_activation=kept if self.keep else None)

    def finish(self, slab: Slab, parts: list[Array], fetched: None, outputs: Hidden) -> None:
        if outputs.pre_activation is not None:
            for part, offset in zip(parts, self.gating.offsets, strict=True):
                slab.store(outputs.pre_activation, part, offset, len(parts))
        hidden = elementwise.apply(self.gating.activation.function, *self.gating.operands(parts))
        self._store(slab, hidden, outputs)

    def _store(self, slab: Slab, hidden: Array, outputs: Hidden) -> None:
        if self.gating.gate == "interleaved":
            slab = slab._replace(col=slab.col >> 1)
        slab.store(outputs.values, hidden)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ActivateAndRound(Activate):
    """Stores the activation in block fp8, with the same bits that `round_rows` would give."""

    @property
    def breadth(self) -> int:
        return BLOCK

    def output_types(self, rows: int, width: int) -> Hidden:
        kept = super().output_types(rows, width).pre_activation
        return Hidden(*rounded_types(rows, width, BLOCK), kept)

    def _store(self, slab: Slab, hidden: Array, outputs: Hidden) -> None:
        assert slab.width * ROW_THREADS == BLOCK
        # The barrier keeps the conversions in pairs.
        hidden = lax.optimization_barrier(hidden.astype(self.dtype))
        hidden = intrinsics.select(slab.live, hidden.astype(jnp.float32), 0.0)
        piece = Piece(slab.row, slab.col, slab.live, hidden)
        piece.store((outputs.values, outputs.scales), piece.scale(BLOCK), BLOCK)
