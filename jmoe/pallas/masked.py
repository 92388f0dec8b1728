"""`masked_matmul`: the grouped GEMM on groups that lie a fixed number of rows apart."""

from jax import Array

from jmoe.operands import Gradients, MaskedOperands
from jmoe.pallas.epilogue import Store, StoreAndZeroPadding
from jmoe.pallas.gemm import Inputs, gemm
from jmoe.pallas.launch import Target
from jmoe.pallas.projection import forward_weights, transposed_weights
from jmoe.pallas.quant.activations import Live, rows_for
from jmoe.pallas.quant.table import Table
from jmoe.pallas.rows import Rows
from jmoe.pallas.schedule import Groups
from jmoe.pallas.tactic import MatmulGradientTactic, MatmulTactic
from jmoe.pallas.weight_gradient import Factor, weight_gradient


def forward(operands: MaskedOperands, tactic: MatmulTactic, target: Target) -> Array:
    groups, lhs = _groups(operands), _flat(operands.lhs)
    if scheme := operands.lhs_scheme:
        assert operands.lhs_scales is not None
        rows = Rows(lhs, scales=Table.by_row(_flat(operands.lhs_scales), scheme.group))
    else:
        rows = rows_for([operands.rhs], Rows(lhs), Live(len(lhs), groups=groups), target)
    inputs = Inputs(rows, forward_weights([operands.rhs], operands.layout), groups, Store())
    result = gemm(inputs, tactic.tile, operands.dtype, target, "masked_matmul")
    return result.reshape(*operands.lhs.shape[:2], -1)


def backward(
    operands: MaskedOperands,
    cotangent: Array,
    tactic: MatmulGradientTactic,
    target: Target,
    wanted: frozenset[str],
) -> Gradients:
    groups, layout, rows, gradients = _groups(operands), operands.layout, Rows(_flat(cotangent)), {}
    if "lhs" in wanted:
        weights = transposed_weights([operands.rhs], layout)
        inputs = Inputs(rows, weights, groups, StoreAndZeroPadding(groups))
        flat = gemm(inputs, tactic.lhs, cotangent.dtype, target, "lhs_gradient")
        gradients["lhs"] = flat.reshape(operands.lhs.shape)
    if "rhs" in wanted:
        factors = Factor.of(Rows(_flat(operands.lhs))), Factor.of(rows)
        gradients["rhs"] = weight_gradient(*factors, groups, layout, tactic.rhs, target)
    return gradients


def _groups(operands: MaskedOperands) -> Groups:
    return Groups(operands.counts, stride=operands.lhs.shape[1])


def _flat(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])
