"""Which kernels a whole block's router and shared experts take.

A small batch is bound by its launches and its weights, so shared experts *join* the routed ones
where they can. Each is then cut into slices as wide as a routed expert, and every token chooses all
of those. Otherwise they run as a layer of their own, whose result the last kernel adds.
"""

import dataclasses
import math
from typing import Any, cast

from jax import Array

from jmoe.experts import Experts, Weight, w1_arrays
from jmoe.operands import (
    LayerOperands,
    LogitsOperands,
    MatmulOperands,
    RouteOperands,
    SharedChoices,
)
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.gemv.tiles import is_gemv
from jmoe.pallas.quant.codecs import stored
from jmoe.pallas.simt.intrinsics import WARP
from jmoe.pallas.simt.slab import PIECE
from jmoe.problem import Problem
from jmoe.quant.fp8 import BLOCK
from jmoe.quant.weight import QuantizedWeight

_LARGE_ROUTER = 2**29  # From this T * E * D on, the GEMM is estimated to beat `gemv.logits`.
_MOST_PREFETCHED = 16e6  # Bytes: a third of an H100's L2.
_ALIKE = "layout", "gate", "activation", "w1_format", "w2_format", "bias1", "bias2", "adapters"


def as_matmul(operands: LogitsOperands) -> MatmulOperands | None:
    """A large router's product as a matmul of one group, if the GEMM can compute it."""
    x, weight = operands.x, operands.weight
    plain = weight.dtype == x.dtype and operands.outputs % PIECE == 0 and operands.bias is None
    if not plain or operands.batch_invariant or len(x) * weight.size < _LARGE_ROUTER:
        return None
    rhs, groups = weight.reshape(1, *weight.shape), cast(Any, None)
    return MatmulOperands(
        x, rhs, groups, operands.live_tokens, operands.layout, out_dtype="float32"
    )


def worth_prefetching(shared: Experts, problem: Problem) -> list[Array]:
    """The shared experts' weights, if one instruction can ask for them and L2 will keep them."""
    weights = *w1_arrays(shared), shared.w2
    arrays = [w.values if isinstance(w, QuantizedWeight) else w for w in weights]
    size = sum(array.size * array.dtype.itemsize for array in arrays)
    return arrays if problem.device.sm >= 90 and size <= _MOST_PREFETCHED else []


def joined(
    operands: LayerOperands, problem: Problem, tactic: Any, logits: Array, gates: Array
) -> tuple[LayerOperands, Problem] | None:
    """One layer for both the routed and the shared experts, or None if they are too different."""
    block, routing, shared = operands.block, operands.routing, operands.shared_part().problem()
    assert block is not None and isinstance(routing, RouteOperands)
    if any(getattr(shared, name) != getattr(problem, name) for name in _ALIKE):
        return None
    if problem.bias1 or problem.bias2 or operands.expert_map is not None:
        return None
    # A weight of 1 may as well multiply the input.
    weighted = block.shared_gate is not None or block.shared_scale != 1
    if weighted and shared.weight_on_input != problem.weight_on_input:
        return None
    slices, rest = divmod(shared.hidden, problem.hidden)
    if rest or (slices > 1 and problem.hidden % _grain(problem, tactic.down)):
        return None
    choices = SharedChoices(gates, block.shared_router.scale, slices)
    routing, weights = routing._replace(logits=logits, shared=choices), operands.working
    if routing.choices > WARP or not all(map(_has_plain_scales, [*w1_arrays(weights), weights.w2])):
        return None
    count = problem.experts + choices.count
    whole = dataclasses.replace(problem, experts=count, global_experts=count, top_k=routing.choices)
    return operands._replace(routing=routing), whole


def _grain(problem: Problem, down: Tile) -> int:
    """A slice starts at a multiple of this, and so at a whole block, group and step."""
    group = problem.w2_format.group if problem.w2_format else 0
    return math.lcm(BLOCK, group or 1, 1 if is_gemv(down) else down.depth)


def _has_plain_scales(weight: Weight) -> bool:
    """Whether a slice's staged scales lie where a routed expert's do, and no input has a scale.

    `Runs.skew` depends on the matrix, unless every row of scales is whole words.
    """
    if not isinstance(weight, QuantizedWeight):
        return True
    rows = (
        table.array.shape[2] * table.array.dtype.itemsize for table in stored(weight).tables.inner
    )
    return weight.input_scale is None and all(size % 4 == 0 for size in rows)
