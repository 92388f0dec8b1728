"""The `custom_vjp` of every call. It computes only the gradients that are asked for."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero

from jmoe.experts import Experts
from jmoe.masters import needs_copies
from jmoe.operands import Gradients, LayerOperands, Saved
from jmoe.routing import Routing
from jmoe.transforms import passes, sharding
from jmoe.transforms.passes import Options, Pass
from jmoe.transforms.trees import (
    DIFFERENTIABLE,
    PRE_ACTIVATION,
    ROUNDED_WEIGHTS,
    ROUTING,
    AnyOperands,
    map_named,
    named_leaves,
)
from jmoe.tuning import scope
from jmoe.tuning.key import label


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Request:
    chosen: Pass
    wanted: frozenset[str]


Residuals = tuple[_Request, Saved | None] | None  # None where no gradient is wanted.


def with_copies(options: Options, operands: Any, width_axes: tuple[str, ...] = ()) -> Any:
    """The operands with the rounded copies of any masters, unless they have those already.

    No gradient flows through the rounding. The layer multiplies the copies and gives their gradient
    to the masters, in whose dtype it is therefore written. The rounding is a pass of its own, so
    that `jax.checkpoint` can repeat it alone, and several rounds can share it.
    """
    if not isinstance(operands, LayerOperands) or operands.copies:
        return operands
    if not needs_copies(operands.experts):
        return operands
    chosen = passes.choose_for_rounding(options, operands)

    def run(operands: Experts) -> dict[str, Any]:
        return {"copies": passes.round_masters(chosen, operands, width_axes)}

    copies = _run(chosen, run, run, operands=lax.stop_gradient(operands.experts))["copies"]
    return operands._replace(copies=checkpoint_name(copies, ROUNDED_WEIGHTS))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def differentiable(options: Options, operands: AnyOperands) -> Any:
    return forward(options, operands, frozenset())[0]


def _forward_rule(options: Options, primals: Any) -> tuple[Any, tuple]:
    operands, wanted = unwrap(primals)
    result, residuals = forward(options, operands, wanted)
    return result, (operands, residuals)


def _backward_rule(options: Options, kept: tuple, cotangent: Any) -> tuple[Any]:
    operands, residuals = kept
    if isinstance(cotangent, Routing):
        cotangent = cotangent.weights
    if isinstance(cotangent, SymbolicZero):
        return (None,)
    return (as_cotangents(operands, backward(options, operands, residuals, cotangent)),)


differentiable.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


def unwrap(primals: Any) -> tuple[Any, frozenset[str]]:
    """The operands that a `custom_vjp` hands its forward rule, and the gradients wanted of them."""
    perturbed = {name for name, primal in named_leaves(primals) if primal.perturbed}
    return jax.tree.map(lambda primal: primal.value, primals), DIFFERENTIABLE & perturbed


def as_cotangents(operands: AnyOperands, gradients: Gradients) -> Any:
    """`gradients` in the structure of `operands`, with None for those that were not wanted."""
    # A (gate, up) pair has two arrays under one name.
    remaining = {name: iter(jax.tree.leaves(arrays)) for name, arrays in gradients.items()}

    def one(name: str, array: Array) -> Array | None:
        if name == "scales" and jnp.issubdtype(array.dtype, jnp.floating):
            # These zeros reach `quantize`, if it made the weight, and it then refuses the gradient.
            return jnp.zeros_like(array)
        return next(remaining[name]) if name in remaining else None

    return map_named(one, operands)


def forward(
    options: Options, operands: AnyOperands, wanted: frozenset[str]
) -> tuple[Any, Residuals]:
    """The result, and what `backward` needs besides the operands for the `wanted` gradients."""
    if not wanted:
        [chosen] = passes.choose(options, operands, "forward")
        return _forward(options, chosen, operands, keep=False)[0], None
    chosen, later = passes.choose(options, operands, "forward", "backward")
    result, saved = _forward(options, chosen, operands, keep=True)
    if saved is not None:
        saved = Saved(
            checkpoint_name(saved.pre_activation, PRE_ACTIVATION),
            checkpoint_name(saved.routing, ROUTING),
        )
    return result, (_Request(later, wanted), saved)


def _forward(
    options: Options, chosen: Pass, operands: AnyOperands, keep: bool
) -> tuple[Any, Saved | None]:
    def whole(operands: AnyOperands) -> dict[str, Any]:
        result, saved = passes.forward(chosen, operands, keep)
        return {"result": result, "saved": saved}

    def shard(operands: AnyOperands) -> dict[str, Any]:
        [own] = passes.choose(_without_tuning(options), operands, "forward")
        return {"result": passes.forward(own, operands, keep=False)[0]}

    outputs = _run(chosen, whole, shard, operands=operands)
    return outputs["result"], outputs["saved"]


def backward(
    options: Options, operands: AnyOperands, residuals: Residuals, cotangent: Array
) -> Gradients:
    if residuals is None:
        return {}
    request, saved = residuals

    def whole(operands: AnyOperands, saved: Any, cotangent: Array) -> Gradients:
        return passes.backward(request.chosen, operands, saved, cotangent, request.wanted)

    def shard(operands: AnyOperands, saved: Any, cotangent: Array) -> Gradients:
        # What is saved has the shapes of a whole call, and the compiler may split the two passes
        # differently. So a shard saves nothing, and repeats its routing and first projection.
        first, second = passes.choose(_without_tuning(options), operands, "forward", "backward")
        _, saved = passes.forward(first, operands, keep=True)
        return passes.backward(second, operands, saved, cotangent, request.wanted)

    return _run(request.chosen, whole, shard, operands=operands, saved=saved, cotangent=cotangent)


def _run(chosen: Pass, whole: Callable, shard: Callable, **inputs: Any) -> dict[str, Any]:
    # A `vmap` that gets this far was applied to a gradient: each example needs its own pass.
    @jax.custom_jvp
    @sequential_vmap
    def one_pass(inputs: dict[str, Any]) -> dict[str, Any]:
        if chosen.backend == "interpret":  # Its callbacks cannot be partitioned.
            return sharding.vary_like(inputs, whole(**inputs))
        return sharding.vary_like(inputs, sharding.deferred(whole, shard, inputs))

    one_pass.defjvp(_refuse_second_derivative)
    names = [label(part.problem) for part in (chosen, chosen.shared) if part and part.problem]
    with scope.cleared(), jax.named_scope("/".join(names) or "jmoe_route"):
        return one_pass(inputs)


def _refuse_second_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "jmoe's calls have first derivatives only. For higher ones, differentiate jmoe.reference."
    )


def _without_tuning(options: Options) -> Options:
    """Shards are traced in the middle of a compile, where nothing can be timed."""
    return dataclasses.replace(options, tuning=options.tuning.without_tuner())
