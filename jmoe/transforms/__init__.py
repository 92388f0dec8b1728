"""JAX's transformation rules, written once for every backend.

A call goes through them in this order:

    empty               a call on no tokens ends here
    sharding.known      token shards that show while tracing; `shard_map`'s varying axes
    batching.folding    `vmap` becomes one more token axis
    gradient            rounds any masters, then a `custom_vjp`. Each pass goes through
    sharding.deferred   token shards that only the compiler knows
    passes              flatten the tokens and call the backend

Operands may have any number of token axes here. Flattening them earlier would make XLA gather an
array that is sharded along any but the first.
"""

import functools
from typing import Any

import jax
import numpy as np

from jmoe.transforms import batching, empty, gradient, sharding
from jmoe.transforms.inference import unless_differentiated
from jmoe.transforms.passes import Options
from jmoe.transforms.trees import AnyOperands

__all__ = ["Options", "call", "saturated", "unless_differentiated"]


def call(options: Options, operands: AnyOperands) -> Any:
    """The routing, the layer or the matmul that the type of `operands` stands for."""
    sharding.check_concrete(operands)
    return _transformed(options, jax.tree.map(saturated, operands))


def saturated(array: Any) -> Any:
    """With x64 off `jit` keeps the low half of NumPy's 64-bit ids, which could make one valid."""
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.itemsize == 8:
        return array.clip(-(2**31) if array.dtype.kind == "i" else 0, 2**31 - 1)
    return array


@jax.jit
def _transformed(options: Options, operands: AnyOperands) -> Any:
    if empty.applies(operands):
        return empty.result(operands)
    once, again = (functools.partial(f, options) for f in (_differentiable, _transformed))
    return sharding.known(functools.partial(batching.folding, once, again), operands)


def _differentiable(options: Options, operands: AnyOperands) -> Any:
    return gradient.differentiable(options, gradient.with_copies(options, operands))
