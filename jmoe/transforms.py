"""JAX's transformation rules, written once for every backend."""

import jax
from jax import Array

from jmoe import backends, device
from jmoe.backends import Tactic
from jmoe.operands import LayerOperands, MatmulOperands, Operands, RouteOperands
from jmoe.problem import Problem
from jmoe.routing import Routing
from jmoe.tuning.resolve import resolve


def route(operands: RouteOperands, *, backend: str | None) -> Routing:
    return jax.jit(backends.select_for_routing(backend, device.current()).route)(operands)


def layer(
    operands: LayerOperands, *, backend: str | None, tactic: Tactic | None, batch_invariant: bool
) -> Array:
    return _run(operands, operands.problem(batch_invariant), backend, tactic)


def matmul(operands: MatmulOperands, *, backend: str | None, tactic: Tactic | None) -> Array:
    return _run(operands, operands.problem(), backend, tactic)


def _run(operands: Operands, problem: Problem, name: str | None, tactic: Tactic | None) -> Array:
    backend = backends.select(name, problem)
    choice = resolve(problem, backend, tactic)
    return jax.jit(backend.forward, static_argnums=(1, 2))(operands, problem, choice.tactic)[0]
