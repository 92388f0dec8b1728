"""What each array in a call's pytrees is, going by the name of the field that holds it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jmoe.operands import LayerOperands, Operands, RouteOperands

AnyOperands = Operands | RouteOperands

# These start with the token axes. A matmul has none: its rows cannot be split freely.
PER_TOKEN = frozenset(
    {"x", "x_scales", "logits", "mask", "weights", "ids", "adapter_ids", "result", "cotangent"}
)
DIFFERENTIABLE = frozenset(
    {"x", "logits", "weights", "w1", "w2", "bias1", "bias2", "a1", "b1", "a2", "b2", "lhs", "rhs"}
)
# What a backend keeps for its backward pass, in a form that only it knows.
SAVED = "saved"
# The arrays of a `Block`. They are small beside the routed experts, so they may be gathered.
BLOCK = "block"
# Names for `jax.checkpoint` policies. docs/training.md promises them.
PRE_ACTIVATION = "jmoe_pre_activation"
ROUTING = "jmoe_routing"
ROUNDED_WEIGHTS = "jmoe_rounded_weights"


def map_named(function: Callable[[str, Any], Any], tree: Any) -> Any:
    """`jax.tree.map`, with each leaf's name as the first argument."""

    def visit(path: tuple, leaf: Any) -> Any:
        keys = [getattr(key, "name", getattr(key, "key", None)) for key in path]
        names = ["result", *filter(None, keys)]
        return function(next((name for name in names if name in (SAVED, BLOCK)), names[-1]), leaf)

    return jax.tree.map_with_path(visit, tree)


def named_leaves(tree: Any) -> list[tuple[str, Any]]:
    names = jax.tree.leaves(map_named(lambda name, _: name, tree))
    return list(zip(names, jax.tree.leaves(tree), strict=True))


def replaced(items: Sequence, indices: Sequence[int], values: Sequence) -> list:
    new = dict(zip(indices, values, strict=True))
    return [new.get(i, item) for i, item in enumerate(items)]


def token_shape(operands: AnyOperands) -> tuple[int, ...] | None:
    if isinstance(operands, LayerOperands):
        return operands.x.shape[:-1]
    return operands.logits.shape[:-1] if isinstance(operands, RouteOperands) else None


def token_rank(operands: AnyOperands) -> int:
    return len(token_shape(operands) or ())


def flatten_tokens(tree: Any, shape: tuple[int, ...] | None) -> Any:
    return tree if shape is None else _reshape_tokens(tree, shape, (math.prod(shape),))


def unflatten_tokens(tree: Any, shape: tuple[int, ...] | None) -> Any:
    return tree if shape is None else _reshape_tokens(tree, (math.prod(shape),), shape)


def _reshape_tokens(tree: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
    return map_named(
        lambda name, a: a.reshape(new + a.shape[len(old) :]) if name in PER_TOKEN else a, tree
    )
