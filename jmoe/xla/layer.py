"""The layer of experts and its gradients.

A row is one (token, choice) pair, numbered `token * K + choice`. Each tile goes through both
projections at once, and a token's K rows are then summed in order, so no sum depends on timing.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmoe.experts import w1_arrays
from jmoe.operands import Gradients, LayerOperands, RouteOperands, Saved
from jmoe.problem import Problem
from jmoe.routing import Routing
from jmoe.xla import route
from jmoe.xla.tiles import (
    Schedule,
    Tile,
    clip_to_int32,
    map_tiles,
    sort_by_group,
    weight_gradient,
)
from jmoe.xla.weights import project, project_back


def forward(
    operands: LayerOperands, problem: Problem, schedule: Schedule, keep: bool
) -> tuple[Array, Saved | None]:
    x, experts, routing = operands.x, operands.experts, operands.routing
    if isinstance(routing, RouteOperands):
        routing = route.forward(routing)
    ids = local_ids(operands, routing, problem.experts)
    plan = sort_by_group(ids.ravel(), problem.experts)

    def run(tile: Tile) -> tuple[tuple[Array, Array | None], tuple]:
        inner, outer = _factors(tile, routing, problem)
        rows = tile.take(x, problem.top_k)
        pre = project(tile, rows, w1_arrays(experts), problem.layout)
        pre = pre * inner + _bias(tile, experts.bias1)
        hidden = _activate(pre, problem).astype(x.dtype)
        y = project(tile, hidden, [experts.w2], problem.layout) + _bias(tile, experts.bias2)
        return (y * outer, pre.astype(x.dtype) if keep else None), ()

    (y, pre), _ = map_tiles(run, plan, schedule)
    result = _sum_choices(y, ids < problem.experts).astype(x.dtype)
    return result, Saved(pre, (routing, plan)) if keep else None


def backward(
    operands: LayerOperands,
    saved: Saved,
    cotangent: Array,
    problem: Problem,
    schedule: Schedule,
    wanted: frozenset[str],
) -> Gradients:
    routing, plan = saved.routing
    row_names: list[str] = [name for name in ("x", "weights") if name in wanted]
    if "logits" in wanted:
        row_names.append("weights")
    parameters = {
        name: getattr(operands.experts, name)
        for name in ("w1", "w2", "bias1", "bias2")
        if name in wanted
    }

    def differentiate(tile: Tile) -> tuple[Gradients, Gradients]:
        terms = _TileGradients(tile, operands, saved, cotangent, problem)
        by_row = {name: getattr(terms, name)() for name in row_names}
        return by_row, {name: getattr(terms, name)() for name in parameters}

    by_row, gradients = map_tiles(differentiate, plan, schedule, sums_like=parameters)
    live = local_ids(operands, routing, problem.experts) < problem.experts
    if "x" in by_row:
        gradients["x"] = _sum_choices(by_row["x"], live).astype(operands.x.dtype)
    if "weights" in by_row:
        d_weights = jnp.where(live, by_row["weights"].reshape(live.shape), 0)
        if isinstance(operands.routing, RouteOperands):
            gradients["logits"] = route.backward(operands.routing, routing, d_weights)
        else:
            gradients["weights"] = d_weights.astype(routing.weights.dtype)
    return gradients


class _TileGradients:
    """One tile's share of each gradient, in float32. Shared steps are computed on first use."""

    def __init__(
        self, tile: Tile, operands: LayerOperands, saved: Saved, cotangent: Array, problem: Problem
    ) -> None:
        self.tile, self.experts, self.problem = tile, operands.experts, problem
        self.inner, self.outer = _factors(tile, saved.routing[0], problem)
        self.rows = tile.take(operands.x, problem.top_k)
        self.d_y = tile.take(cotangent, problem.top_k)
        pre = tile.take(saved.pre_activation).astype(jnp.float32)
        self.hidden, self.pull_back = jax.vjp(lambda pre: _activate(pre, problem), pre)

    def x(self) -> Array:
        return self._d_rows * self.inner

    def weights(self) -> Array:
        if self.problem.weight_on_input:
            return route.ordered_sum(self._d_rows * self.rows.astype(jnp.float32))
        through_w2 = route.ordered_sum(self._d_hidden * self.hidden)
        if self.experts.bias2 is None:
            return through_w2
        bias = _bias(self.tile, self.experts.bias2)
        return through_w2 + route.ordered_sum(self.d_y.astype(jnp.float32) * bias)

    def w1(self) -> Array | tuple[Array, ...]:
        d_pre = self._operand(self._d_pre * self.inner)
        parts = jnp.split(d_pre, len(w1_arrays(self.experts)), axis=1)
        terms = tuple(weight_gradient(self.rows, part, self.problem.layout) for part in parts)
        return terms if self.problem.gate == "pair" else terms[0]

    def bias1(self) -> Array:
        return self.tile.select(self._d_pre).sum(axis=0)

    def w2(self) -> Array:
        hidden = self._operand(self.hidden * self.outer)
        return weight_gradient(hidden, self.d_y, self.problem.layout)

    def bias2(self) -> Array:
        return (self.d_y.astype(jnp.float32) * self.outer).sum(axis=0)

    @functools.cached_property
    def _d_hidden(self) -> Array:
        """Before the routing weight, whose own gradient needs it so."""
        return project_back(self.tile, self.d_y, [self.experts.w2], self.problem.layout)

    @functools.cached_property
    def _d_pre(self) -> Array:
        return self.pull_back(self._d_hidden * self.outer)[0]

    @functools.cached_property
    def _d_rows(self) -> Array:
        d_pre = self._operand(self._d_pre)
        return project_back(self.tile, d_pre, w1_arrays(self.experts), self.problem.layout)

    def _operand(self, rows: Array) -> Array:
        return self.tile.select(rows).astype(self.rows.dtype)


def local_ids(operands: LayerOperands, routing: Routing, count: int) -> Array:
    """Each row's index among the `count` experts that are here, or `count` to drop it."""

    def checked(ids: Array, count: int) -> Array:
        ids = clip_to_int32(ids, -1, count)
        return jnp.where(ids < 0, count, ids)

    if operands.expert_map is None:
        ids = checked(routing.ids, count)
    else:
        table = jnp.pad(checked(operands.expert_map, count), (0, 1), constant_values=count)
        ids = table[checked(routing.ids, len(operands.expert_map))]
    if operands.live_tokens is None:
        return ids
    return jnp.where(lax.iota(jnp.int32, len(ids))[:, None] < operands.live_tokens, ids, count)


def _factors(tile: Tile, routing: Routing, problem: Problem) -> tuple[Array | int, Array | int]:
    """What multiplies the first projection, before its bias, and what multiplies the output."""
    weights = tile.take(routing.weights.reshape(-1, 1)).astype(jnp.float32)
    return (weights, 1) if problem.weight_on_input else (1, weights)


def _bias(tile: Tile, bias: Array | None) -> Array | int:
    return 0 if bias is None else tile.pick(bias).astype(jnp.float32)[None]


def _activate(pre: Array, problem: Problem) -> Array:
    assert problem.activation is not None
    function: Callable[..., Array] = problem.activation.function
    if problem.gate is None:
        return function(pre)
    if problem.gate == "interleaved":
        return function(pre[:, 0::2], pre[:, 1::2])
    first, last = jnp.split(pre, 2, axis=1)
    return function(last, first) if problem.gate == "last" else function(first, last)


def _sum_choices(rows: Array, live: Array) -> Array:
    """[T * K, n] to [T, n], leaving out the rows that `live` [T, K] does not mark."""
    rows = jnp.where(live[:, :, None], rows.reshape(*live.shape, -1), 0)
    return functools.reduce(jnp.add, jnp.unstack(rows, axis=1))
