"""Taking each device's T tokens to the N devices that share the experts, and summing the results.

`dispatch` and `collect` are each other's transposes. JAX's own rules would zero whole buffers, and
sum a token's gradient in its own dtype and with atomics.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmoe.checks import static
from jmoe.parallel.axes import Axes
from jmoe.quant import fp8


class Tokens(NamedTuple):
    """All that travels. Only x may have a dtype that is not 32 bits wide."""

    x: Array  # [T, D]
    weights: Array  # [T, K]
    ids: Array  # [T, K]
    adapter_ids: Array | None  # [T]


class Exchange(Protocol):
    """A pytree that knows where the tokens go."""

    def spread(self, tokens: Array) -> Array:
        """[T, n] to this device's receive buffer [N * T, n]."""

    def sum_back(self, results: Array) -> Array:
        """[N * T, n] to each token's sum over the devices, [T, n], added in float32."""

    def received(self) -> Array | None:
        """The live rows of the receive buffer, [1], or None for all."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class AllGather:
    """Every token goes to every device, so nothing need be counted first."""

    axes: Axes

    def spread(self, tokens: Array) -> Array:
        return lax.all_gather(tokens, self.axes, tiled=True)

    def sum_back(self, results: Array) -> Array:
        sums = lax.psum_scatter(results.astype(jnp.float32), self.axes, tiled=True)
        return sums.astype(results.dtype)

    def received(self) -> None:
        return None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fp8Rounding:
    """How the first projection will round x. Rounding it so before it travels loses no more."""

    group: int = static()
    input_scale: Array | None = None


@jax.custom_vjp
def dispatch(exchange: Exchange, tokens: Tokens, rounding: Fp8Rounding | None) -> Tokens:
    x, *others = tokens
    if rounding is None:
        return Tokens(exchange.spread(x), *_spread_together(exchange, others))
    values, scales = fp8.quantize_rows(x, rounding.group, rounding.input_scale)
    # As bytes, because XLA widens fp8 in the collectives of a device that lacks it.
    values = exchange.spread(values.view(jnp.uint8)).view(values.dtype)
    scales, *others = _spread_together(exchange, [scales, *others])
    return Tokens(fp8.dequantize_rows(values, scales, rounding.group).astype(x.dtype), *others)


@jax.custom_vjp
def collect(exchange: Exchange, results: Array) -> Array:
    return exchange.sum_back(results)


def _dispatch_backward(exchange: Exchange, cotangent: Tokens) -> tuple[None, Tokens, None]:
    no_gradient: Any = None
    x, weights = exchange.sum_back(cotangent.x), exchange.sum_back(cotangent.weights)
    return None, Tokens(x, weights, no_gradient, no_gradient), None


dispatch.defvjp(lambda exchange, *rest: (dispatch(exchange, *rest), exchange), _dispatch_backward)
collect.defvjp(
    lambda exchange, results: (collect(exchange, results), exchange),
    lambda exchange, cotangent: (None, exchange.spread(cotangent)),
)


def _spread_together(exchange: Exchange, narrow: Any) -> Any:
    """One collective for a pytree of 32-bit arrays [T, ...], whose cost is all latency."""
    arrays, tree = jax.tree.flatten(narrow)
    words = [array.reshape(len(array), -1).view(jnp.int32) for array in arrays]
    *ends, _ = itertools.accumulate(part.shape[1] for part in words)
    received = jnp.split(exchange.spread(jnp.concatenate(words, axis=1)), ends, axis=1)
    restored = [
        part.view(array.dtype).reshape(-1, *array.shape[1:])
        for part, array in zip(received, arrays, strict=True)
    ]
    return jax.tree.unflatten(tree, restored)
