"""A whole block: the router's product, and the shared experts as a second layer."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jmoe.operands import LayerOperands, LogitsOperands


def forward(
    operands: LayerOperands,
    routed: Callable[[LayerOperands], Array],
    shared: Callable[[LayerOperands], Array],
) -> Array:
    """`routed` and `shared` each run a layer."""
    x, block = operands.x, operands.block
    y = routed(operands.routed_part(logits(operands.router_operands())))
    if block is None or block.shared is None:
        return y
    if block.shared_gate is None:
        gates = jnp.zeros((len(x), block.shared_router.top_k), jnp.float32)
    else:
        gates = router_logits(x, block.shared_gate)
    return y + shared(operands.shared_part(gates))


def logits(operands: LogitsOperands) -> Array:
    weight = operands.weight if operands.layout == "out_in" else operands.weight.T
    product = router_logits(operands.x, weight, operands.batch_invariant)
    return product if operands.bias is None else product + operands.bias.astype(jnp.float32)


def router_logits(x: Array, weight: Array, batch_invariant: bool = False) -> Array:
    """The float32 product [..., E] of x [..., D] with a router's weight [E, D]."""
    if not batch_invariant:
        return jnp.matmul(x, weight.T, precision="highest", preferred_element_type=jnp.float32)

    # XLA sums a matmul in an order that depends on its shape, so the inputs are added one at a
    # time. Matmuls of a fixed tile of tokens would do too, but they would gather sharded tokens.
    def add(total: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
        return total + column[0][..., None] * column[1], None

    xs, ws = (jnp.moveaxis(array.astype(jnp.float32), -1, 0) for array in (x, weight))
    return lax.scan(add, jnp.zeros_like(xs[0][..., None] * ws[0]), (xs, ws), unroll=32)[0]
