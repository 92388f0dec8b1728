"""The operands of the two main loops that every generation provides."""

import dataclasses
from typing import Any, Literal

import jax
from jax import Array

from jmoe.checks import static
from jmoe.pallas.gemm.epilogue import Epilogue
from jmoe.pallas.gemm.rows import Rows, RowWeights
from jmoe.pallas.gemm.schedule import Grouping
from jmoe.pallas.gemm.weights import Weights

Early = Literal["weights", "product"] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GemmInputs:
    """A grouped GEMM computes `epilogue(row_weights * (rows @ weights) + bias + term)`.

    Attributes:
        bias: [groups, outputs].
        term: [rows, outputs], the adapters' low-rank term.
        early: How far the kernel gets before it waits for the previous one. It may load its first
            weights, or compute its first whole product.
        mean_rows: The expected size of a group, for cache hints. None asks for no hints.
    """

    rows: Rows
    weights: Weights
    groups: Grouping
    epilogue: Epilogue
    bias: Array | None = None
    row_weights: RowWeights | None = None
    term: Array | None = None
    early: Early = static(default=None)
    mean_rows: float | None = static(default=None)

    @property
    def reads_early(self) -> Any:
        """The arrays that the kernel reads before it waits for the previous one."""
        if self.early == "product":
            return self.rows, self.weights, self.groups, self.bias, self.row_weights
        return (self.weights, self.groups) if self.early else None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Columns:
    """One factor of a weight gradient: the `width` columns of `rows` from `offset` on.

    Rows that have scales are in fp8, and in the chunks that `round_columns` makes.
    """

    rows: Rows
    width: int = static()
    offset: int = static(default=0)

    @classmethod
    def of(cls, rows: Rows) -> "Columns":
        return cls(rows, rows.array.shape[1])
