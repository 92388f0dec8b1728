"""`vmap` over tokens as one larger call.

A `custom_vmap` cannot do this. Around a `custom_vjp` it cannot be transposed. Inside one, the
backward pass is batched too, and holds a whole weight gradient for each example before they are
summed. This primitive goes around the `custom_vjp`, and dissolves when it is differentiated.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmoe.transforms.trees import PER_TOKEN, AnyOperands, named_leaves

_folding_p = core.Primitive("jmoe_call")
_folding_p.multiple_results = True


def folding(function: Callable, again: Callable, operands: AnyOperands) -> Any:
    """`function(operands)`. Under `vmap` it calls `again`, on operands with one more token axis."""
    leaves, tree = jax.tree.flatten(operands)
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(operands)
    outputs = _folding_p.bind(*leaves, jaxpr=jaxpr, again=again, tree=tree)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _evaluate(*leaves: Array, jaxpr: Any, **_: Any) -> Sequence[Array]:
    return core.jaxpr_as_fun(jaxpr)(*leaves)


def _abstract_evaluate(*_: Any, jaxpr: Any, **__: Any) -> tuple[Any, Any]:
    return jaxpr.out_avals, jaxpr.effects


def _differentiate(primals: Sequence, tangents: Sequence, *, jaxpr: Any, **_: Any) -> tuple:
    # Zero tangents stay out, so that the `custom_vjp` sees which gradients nobody wants.
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def function(*values: Array) -> Sequence[Array]:
        return _evaluate(*_replace(primals, moving, values), jaxpr=jaxpr)

    outputs, slopes = jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])
    return outputs, [
        ad.Zero(jax.typeof(output).to_tangent_aval()) if slope.dtype == jax.dtypes.float0 else slope
        for output, slope in zip(outputs, slopes, strict=True)
    ]


def _batch(leaves: Sequence, axes: Sequence, *, again: Callable, tree: Any, **_: Any) -> tuple:
    mapped = [i for i, axis in enumerate(axes) if axis is not None]
    batches = [jnp.moveaxis(leaves[i], axes[i], 0) for i in mapped]
    names = [name for name, _ in named_leaves(tree.unflatten(leaves))]

    def call(indices: Sequence[int], values: Sequence[Array]) -> list[Array]:
        return jax.tree.leaves(again(tree.unflatten(_replace(leaves, indices, values))))

    if all(names[i] in PER_TOKEN for i in mapped):
        others = [i for i, name in enumerate(names) if name in PER_TOKEN and i not in mapped]
        repeated = [lax.broadcast(leaves[i], batches[0].shape[:1]) for i in others]
        outputs = call(mapped + others, batches + repeated)
    else:
        outputs = lax.map(lambda values: call(mapped, values), batches)
    return outputs, [0] * len(outputs)


def _replace(items: Sequence, indices: Sequence[int], values: Sequence) -> list:
    new = dict(zip(indices, values, strict=True))
    return [new.get(i, item) for i, item in enumerate(items)]


_folding_p.def_impl(_evaluate)
_folding_p.def_effectful_abstract_eval(_abstract_evaluate)
_folding_p.to_lojax = _evaluate  # type: ignore[method-assign]
ad.primitive_jvps[_folding_p] = _differentiate
batching.primitive_batchers[_folding_p] = _batch
mlir.register_lowering(_folding_p, mlir.lower_fun(_evaluate, multiple_results=True))
