"""JAX's transformation rules, written once for every backend.

A call goes through them in this order:

    sharding.known      token shards that show while tracing; `shard_map`'s varying axes
    batching.folding    `vmap` becomes one more token axis
    gradient            `custom_vjp`, whose two passes each go through
    sharding.deferred   token shards that only the compiler knows
    passes              flatten the tokens and call the backend

Operands may have any number of token axes here. Flattening them earlier would make XLA gather an
array that is sharded along any but the first.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmoe.backends import Tactic
from jmoe.experts import in_out
from jmoe.operands import LayerOperands, MaskedOperands, MatmulOperands, RouteOperands
from jmoe.routing import Routing
from jmoe.transforms import batching, gradient, sharding
from jmoe.transforms.passes import Options
from jmoe.transforms.trees import AnyOperands

__all__ = ["call", "layer", "matmul", "route", "saturated"]


def route(operands: RouteOperands, *, backend: str | None) -> Routing:
    return call(Options.capture(backend), operands)


def layer(
    operands: LayerOperands, *, backend: str | None, tactic: Tactic | None, batch_invariant: bool
) -> Array:
    return call(Options.capture(backend, tactic, batch_invariant), operands)


def matmul(
    operands: MatmulOperands | MaskedOperands, *, backend: str | None, tactic: Tactic | None
) -> Array:
    return call(Options.capture(backend, tactic), operands)


def call(options: Options, operands: AnyOperands) -> Any:
    """Any of the calls above, with options that were captured earlier."""
    sharding.check_concrete(operands)
    return _transformed(options, jax.tree.map(saturated, operands))


def saturated(array: Any) -> Any:
    """With x64 off `jit` keeps the low half of NumPy's 64-bit ids, which could make one valid."""
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.itemsize == 8:
        return array.clip(-(2**31) if array.dtype.kind == "i" else 0, 2**31 - 1)
    return array


@jax.jit
def _transformed(options: Options, operands: AnyOperands) -> Any:
    if (empty := _empty_result(operands)) is not None:
        return empty
    plain = functools.partial(gradient.differentiable, options)
    again = functools.partial(_transformed, options)
    return sharding.known(functools.partial(batching.folding, plain, again), operands)


def _empty_result(operands: AnyOperands) -> Any:
    """The result of a call on no tokens, which no backend has to handle; None for other calls."""
    match operands:
        case LayerOperands(x=x) if not x.size:
            return jnp.zeros_like(x)
        case MatmulOperands(lhs=lhs) if not lhs.size:
            return jnp.zeros_like(lhs, shape=(0, in_out(operands.rhs, operands.layout)[1]))
        case MaskedOperands(lhs=lhs) if not lhs.size:
            outputs = in_out(operands.rhs, operands.layout)[1]
            return jnp.zeros_like(lhs, operands.dtype, (len(lhs), 0, outputs))
        case RouteOperands(logits=logits) if not logits.size:
            shape = (*logits.shape[:-1], operands.router.top_k)
            return Routing(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32))
    return None
