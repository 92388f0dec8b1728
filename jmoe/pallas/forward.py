"""The forward passes: of a layer, of its experts on padded batches, and of one matmul."""

import dataclasses
from typing import Any

from jax import Array

from jmoe.experts import Experts, w1_arrays
from jmoe.operands import BatchedOperands, LayerOperands, MaskedOperands, MatmulOperands, Saved
from jmoe.pallas.gemm.epilogue import (
    Activate,
    ActivateAndRound,
    Gating,
    Hidden,
    Store,
    StoreAndZeroTail,
)
from jmoe.pallas.gemm.rows import Rows, RowWeights
from jmoe.pallas.gemm.schedule import Grouping, Groups
from jmoe.pallas.gemm.shape import shapes
from jmoe.pallas.gemv import kernels as gemv
from jmoe.pallas.gemv.tiles import is_gemv
from jmoe.pallas.generation import Setup
from jmoe.pallas.lora.adapters import Adapters
from jmoe.pallas.projection import Projection, project
from jmoe.pallas.quant.live_rows import LiveRows
from jmoe.pallas.quant.scale_table import ScaleTable
from jmoe.pallas.routing.combine import CombineInputs, combine
from jmoe.pallas.routing.one_token import OneTokenPlan, needs_no_plan
from jmoe.pallas.routing.plan import Plan, route_and_sort, sort_by_expert
from jmoe.problem import Problem
from jmoe.routing import Routing


def layer(
    operands: LayerOperands, setup: Setup, keep: bool, addend: Array | None
) -> tuple[Array, Saved | None]:
    """Runs a layer, and adds any `addend` [T, D] to its result.

    With `keep`, it also returns what the backward pass needs. The plan and the pre-activation then
    leave jmoe, so their kernels may not release early.
    """
    setup = _without_gemv(setup) if keep else setup
    problem, early_stages = setup.problem, setup if keep else setup.internal()
    routing, plan = _plan(operands, early_stages, keep)
    adapters = Adapters(operands, routing, plan, early_stages, keep={"up": keep, "down": keep})
    up, down = _layer_projections(operands, routing, plan, adapters, setup)
    x = _rows(operands.x, operands.x_scales, problem, plan.pair_of_row, problem.top_k)
    on_output = None if routing is None or problem.weight_on_input else routing.weights
    terms = CombineInputs.of(plan, on_output, operands.live_tokens)

    holds = down.weights, down.bias if is_gemv(down.tile) else None
    if is_gemv(up.tile):
        h = Hidden(gemv.up(_lone(x, up), Gating.of(problem), up.tile, early_stages.target, holds))
    else:
        h = project(x, up, _activate(setup, keep), early_stages, holds=holds)
    if is_gemv(down.tile):
        return gemv.down(_lone(h.rows, down)._replace(addend=addend), down.tile, setup.target), None
    store = Store(problem.wide_dtype)
    y = project(h.rows, down, store, setup.internal(), held=True, holds=terms.reads_early)
    out = combine(y, terms, problem, setup.target, addend)

    if not keep:
        return out, None
    computed = None if isinstance(operands.routing, Routing) else routing
    return out, Saved(h.pre_activation, (computed, plan, adapters.shrunk))


def batched(operands: BatchedOperands, setup: Setup) -> Array:
    """Runs the experts on a padded batch of rows each, which needs no plan and no combine."""
    groups = Groups(operands.counts, stride=operands.x.shape[1])
    live = LiveRows(setup.problem.rows, counts=groups.extents)
    up, down = _projections(operands.experts, groups, live, live, setup)
    x = _rows(operands.x, operands.x_scales, setup.problem)

    h = project(x, up, _activate(setup, keep=False), setup.internal(), holds=down.weights)
    y = project(h.rows, down, Store(setup.problem.dtype), setup, held=True)
    return y.reshape(operands.x.shape)


def matmul(operands: MatmulOperands | MaskedOperands, setup: Setup) -> Array:
    problem, groups = setup.problem, groups_of(operands)
    if isinstance(operands, MaskedOperands):
        name, rows = "masked_matmul", _rows(operands.lhs, operands.lhs_scales, problem)
        live, store = LiveRows(problem.rows, counts=groups.extents), Store(problem.dtype)
    else:
        name, rows, live = "matmul", Rows(operands.lhs), LiveRows(problem.rows, groups.live_rows)
        store = StoreAndZeroTail(problem.out_dtype or problem.dtype, groups.live_rows)
    rhs = Projection(name, [operands.rhs], operands.layout, groups, setup.tactic.tile, live=live)
    return project(rows, rhs, store, setup).reshape(*operands.lhs.shape[:-1], -1)


def groups_of(operands: MatmulOperands | MaskedOperands) -> Groups:
    if isinstance(operands, MaskedOperands):
        return Groups(operands.counts, stride=operands.lhs.shape[1])
    return Groups(operands.groups, operands.live_tokens, operands.cumulative)


def flat_rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _lone(rows: Rows, projection: Projection) -> gemv.GemvInputs:
    assert isinstance(projection.groups, OneTokenPlan)
    return gemv.GemvInputs(rows.array, projection.weights, projection.bias, projection.groups)


def _without_gemv(setup: Setup) -> Setup:
    """The setup with a GEMM in place of any GEMV, which keeps nothing for a backward pass."""
    tiles = {
        name: setup.generation.best_tiles(setup.problem, shape)[0]
        for name, shape in shapes(setup.problem).items()
        if is_gemv(getattr(setup.tactic, name))
    }
    return setup._replace(tactic=dataclasses.replace(setup.tactic, **tiles))


def _plan(
    operands: LayerOperands, setup: Setup, keep: bool
) -> tuple[Routing | None, Plan | OneTokenPlan]:
    """Routes and sorts. A lone token gets no `Routing`, since each kernel routes it for itself."""
    problem, routing, live = setup.problem, operands.routing, operands.live_tokens
    if needs_no_plan(problem) and not keep:
        return None, OneTokenPlan.of(operands, problem)
    experts, expert_map, rows = problem.experts, operands.expert_map, problem.max_rows
    if isinstance(routing, Routing):
        return routing, sort_by_expert(routing.ids, experts, setup.target, expert_map, live, rows)
    routing = routing._replace(live_tokens=live)
    return route_and_sort(routing, experts, setup.target, expert_map, rows)


def _projections(
    experts: Experts, groups: Grouping, tokens: LiveRows, hidden: LiveRows, setup: Setup
) -> tuple[Projection, Projection]:
    """The up and the down projection, given which of the input rows of each are in use."""
    problem, tactic = setup.problem, setup.tactic
    common: Any = {"layout": experts.layout, "groups": groups, "mean_rows": problem.rows_per_expert}
    w1, offsets = w1_arrays(experts), Gating.of(problem).offsets
    return (
        Projection(
            "up", w1, tile=tactic.up, offsets=offsets, bias=experts.bias1, live=tokens, **common
        ),
        Projection(
            "down", [experts.w2], tile=tactic.down, bias=experts.bias2, live=hidden, **common
        ),
    )


def _layer_projections(
    operands: LayerOperands,
    routing: Routing | None,
    plan: Plan | OneTokenPlan,
    adapters: Adapters,
    setup: Setup,
) -> tuple[Projection, Projection]:
    """`_projections` with what only a routed layer has, such as adapters and shared experts."""
    tokens = LiveRows(setup.problem.tokens, operands.live_tokens)
    hidden = dataclasses.replace(tokens, row_of_pair=plan.row_of_pair)
    up, down = _projections(operands.working, plan.groups, tokens, hidden, setup)
    if shared := operands.block and operands.block.shared:
        up = dataclasses.replace(up, shared=w1_arrays(shared))
        down = dataclasses.replace(down, shared=[shared.w2])
    on_input = None
    if routing is not None and setup.problem.weight_on_input:
        on_input = RowWeights(routing.weights, plan.pair_of_row)
    return (
        dataclasses.replace(
            up, row_of_pair=plan.row_of_pair, row_weights=on_input, adapter=adapters.of("up")
        ),
        dataclasses.replace(down, adapter=adapters.of("down")),
    )


def _rows(
    x: Array,
    scales: Array | None,
    problem: Problem,
    pair_of_row: Array | None = None,
    top_k: int = 1,
) -> Rows:
    """The caller's rows, with their scales if they arrive in fp8."""
    table = None
    if scales is not None and problem.x_format:
        table = ScaleTable.by_row(flat_rows(scales), problem.x_format.group)
    return Rows(flat_rows(x), pair_of_row, top_k, table)


def _activate(setup: Setup, keep: bool) -> Activate:
    """The up projection's epilogue, which also rounds to fp8 where the tile allows that."""
    problem, gating = setup.problem, Gating.of(setup.problem)
    rounds = setup.generation.rounds_result(shapes(problem)["up"], setup.tactic.up)
    kind = ActivateAndRound if rounds and not is_gemv(setup.tactic.down) else Activate
    return kind(gating, problem.dtype, keep)
