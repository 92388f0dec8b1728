"""A call that has no backward pass, and that gives way to its parts when it is differentiated."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jmoe.transforms.passes import Options
from jmoe.transforms.trees import replaced


def unless_differentiated(
    whole: Callable[..., Array], parts: Callable[..., Array], options: Options, *args: Any
) -> Array:
    """`whole(*args)`, or under a gradient `parts(*args)`. Neither may close over a tracer."""
    run = jax.custom_jvp(whole)

    @functools.partial(run.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        (leaves, tree), slopes = jax.tree.flatten(primals), jax.tree.leaves(tangents)
        # Zero tangents stay out, so that the parts see which gradients nobody wants.
        moving = [i for i, slope in enumerate(slopes) if _moves(slope)]

        def function(*values: Array) -> Array:
            return parts(*jax.tree.unflatten(tree, replaced(leaves, moving, values)))

        with options.restored():
            return jax.jvp(function, [leaves[i] for i in moving], [slopes[i] for i in moving])

    return run(*args)


def _moves(slope: Any) -> bool:
    return not isinstance(slope, SymbolicZero) and slope.dtype != jax.dtypes.float0
