"""One projection of a pass: its rows are rounded, its adapters' term is made, and its GEMM runs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jax import Array

from jmoe.experts import Weight, scheme_of
from jmoe.pallas.gemm.epilogue import Epilogue
from jmoe.pallas.gemm.inputs import GemmInputs
from jmoe.pallas.gemm.rows import Rows, RowWeights
from jmoe.pallas.gemm.schedule import Grouping
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.gemm.weights import Weights
from jmoe.pallas.generation import Generation, Setup
from jmoe.pallas.lora.adapters import Adapter
from jmoe.pallas.quant.live_rows import LiveRows
from jmoe.pallas.quant.round_rows import Copies, round_rows
from jmoe.pallas.quant.scale_table import ScaleTable
from jmoe.pallas.quant.widen_rows import widen_rows
from jmoe.problem import Problem
from jmoe.quant.format import Scheme
from jmoe.quant.weight import input_scales

# A swapped tile loses 3 to 10% by gathering its rows. Over about this many outputs, that is the
# time in which one more copy of a row is written and read.
_OUTPUTS_PER_COPY = 3500


@dataclasses.dataclass(frozen=True)
class Projection:
    """Each group's `row_weights * (rows @ arrays) + bias`, with the term of its adapters.

    Attributes:
        name: The name of the GEMM's kernel.
        arrays: The weight as the caller gave it, or the two of a (gate, up) pair.
        offsets: The first output of each part that the epilogue takes together.
        shared: Like `arrays`, for the shared experts that the last groups are slices of.
        live: Which input rows are in use. Only a change to or from fp8 needs to know.
        row_of_pair: The plan's, with which tokens can be sorted as they are rounded to fp8.
        transposed: Whether to multiply by the transposed weights, and so in 16 bits.
        mean_rows: The expected size of a group, for cache hints.
    """

    name: str
    arrays: Sequence[Weight]
    layout: str
    groups: Grouping
    tile: Tile
    _: dataclasses.KW_ONLY
    offsets: tuple[int, ...] = (0,)
    shared: Sequence[Weight] = ()
    bias: Array | None = None
    row_weights: RowWeights | None = None
    adapter: Adapter | None = None
    live: LiveRows | None = None
    row_of_pair: Array | None = None
    transposed: bool = False
    mean_rows: float | None = None

    @functools.cached_property
    def weights(self) -> Weights:
        """The weights, cached so that a kernel that holds them holds what the GEMM reads."""
        if self.transposed:
            return Weights.transposed(self.arrays, self.layout)
        return Weights.of(self.arrays, self.layout, self.offsets, self.shared)

    def row_format(self, generation: Generation) -> Scheme | None:
        """The format to which the rows are rounded, or None if they stay in 16 bits."""
        scheme = scheme_of(self.arrays[0])
        in_fp8 = scheme and generation.multiplies_fp8(scheme) and not self.transposed
        return scheme.rows if scheme and in_fp8 else None


def project(
    rows: Rows,
    projection: Projection,
    epilogue: Epilogue,
    setup: Setup,
    *,
    held: bool = False,
    holds: Any = None,
) -> Any:
    """Applies the projection to `rows`, and returns the epilogue's outputs.

    Args:
        held: Whether the GEMM that made the rows holds this projection's weights and groups. This
            GEMM then loads its first weights while that one is still running.
        holds: The arrays that a later kernel reads early.
    """
    row_format = projection.row_format(setup.generation)
    if rows.scales is not None and not row_format:
        rows = _widened(rows, projection, setup)
    gemm = GemmInputs(
        rows,
        projection.weights,
        projection.groups,
        epilogue,
        projection.bias,
        projection.row_weights,
        early="weights" if held else None,
        mean_rows=projection.mean_rows,
    )
    if row_format and rows.scales is None:
        rounded = _rounded(rows, row_format, projection, setup, held)
        gemm = dataclasses.replace(gemm, rows=rounded, early="weights")
    if projection.adapter:
        # The GEMM multiplies while the term is still being made, from the unrounded rows.
        gemm = dataclasses.replace(gemm, early="product")
        term = projection.adapter.term(rows, projection.row_weights, holds=gemm.reads_early)
        gemm = dataclasses.replace(gemm, term=term)
    return setup.generation.gemm(gemm, projection.tile, setup.target, projection.name, holds)


def _rounded(rows: Rows, format: Scheme, projection: Projection, setup: Setup, held: bool) -> Rows:
    """The rows in fp8. The GEMM that takes them may load its first weights meanwhile."""
    assert projection.live is not None
    group, statics = format.group, input_scales(projection.arrays)
    holds = None if held else (projection.weights, projection.groups)
    copies, target = _copies(rows, projection, setup.problem), setup.target.internal()
    values, scales = round_rows(rows.array, projection.live, group, statics, target, holds, copies)
    rows = Rows(values) if copies else dataclasses.replace(rows, array=values)
    return dataclasses.replace(rows, scales=ScaleTable.by_row(scales, group), intermediate=True)


def _copies(rows: Rows, projection: Projection, problem: Problem) -> Copies | None:
    """Where to copy the rounded tokens, if that costs less than the GEMM would lose by a gather."""
    if rows.pair_of_row is None or projection.row_of_pair is None or not projection.tile.swapped:
        return None
    here = rows.top_k * problem.experts / problem.global_experts  # A token's rows on this card.
    outputs = projection.weights.width * len(projection.weights.parts)
    repaid = here * outputs >= (here - 1) * _OUTPUTS_PER_COPY
    return Copies(projection.row_of_pair, rows.top_k, rows.count) if repaid else None


def _widened(rows: Rows, projection: Projection, setup: Setup) -> Rows:
    """The rows in 16 bits, where they arrived in an fp8 that the GEMM cannot multiply."""
    assert rows.scales is not None and projection.live is not None
    dtype, target = setup.problem.dtype, setup.target.internal()
    values = widen_rows(rows.array, rows.scales, projection.live, dtype, target)
    return dataclasses.replace(rows, array=values, scales=None, intermediate=True)
