"""What a real model's experts meet and compute on real text, and how jmoe's results compare."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jmoe import reference
from jmoe.api import fused_experts, route
from jmoe.checkpoint.config import parse_config
from jmoe.checkpoint.files import Checkpoint
from jmoe.cli.network import blaming, first_layers, whole_block
from jmoe.layer import Layer, Steps
from jmoe.routing import Routing

# From Abraham Lincoln's Gettysburg Address, 1863.
TEXT = """\
Four score and seven years ago our fathers brought forth on this continent, a new nation, \
conceived in Liberty, and dedicated to the proposition that all men are created equal.

Now we are engaged in a great civil war, testing whether that nation, or any nation so conceived \
and so dedicated, can long endure. We are met on a great battle-field of that war. We have come to \
dedicate a portion of that field, as a final resting place for those who here gave their lives \
that that nation might live. It is altogether fitting and proper that we should do this.

But, in a larger sense, we can not dedicate -- we can not consecrate -- we can not hallow -- this \
ground. The brave men, living and dead, who struggled here, have consecrated it, far above our \
poor power to add or detract. The world will little note, nor long remember what we say here, but \
it can never forget what they did here."""


class Recording(NamedTuple):
    """The block's input and routing in transformers, and its float32 output on that routing."""

    x: Array
    weights: Array
    ids: Array
    out: Array
    token_ids: Array | None = None


class Comparison(NamedTuple):
    output_error: float  # On transformers' routing.
    weight_error: float
    near_ties: int  # Tokens given other experts, whose logits differ only by rounding.
    misrouted: int  # Tokens given other experts for any other reason.


def record(
    model: str,
    layer: int,
    token_ids: list[int],
    dtype: str,
    held: range | None = None,
    revision: str | None = None,
) -> Recording:
    """Runs `model` on the CPU as far as `layer`. Routed experts outside `held` add nothing."""
    import torch

    checkpoint = Checkpoint(model, revision=revision)
    network = first_layers(checkpoint, layer, dtype)
    if max(token_ids) >= (vocabulary := network.config.vocab_size):
        raise ValueError(f"{model}'s tokenizer does not fit its vocabulary of {vocabulary}.")
    holder, entry, forward = whole_block(network.layers[layer])
    inputs: list[Any] = []
    routing: list[Any] = []

    def pin(ids: Any, weights: Any) -> tuple[Any, Any]:
        """Keeps the first pass's routing, and imposes it on the second."""
        if not routing:
            routing.extend((ids, weights.float()))
            return ids, weights
        ids, weights = routing
        return ids, weights if held is None else weights * torch.isin(ids, torch.tensor(held))

    def pin_scores(router: Any, _: Any, outputs: Any) -> Any:
        scores, logits = outputs
        weights, ids = scores.topk(router.top_k)
        return torch.zeros_like(scores).scatter(-1, *pin(ids, weights)), logits

    entry.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].float()))
    if parse_config(checkpoint).weight_on_input:  # Such experts see only inputs already weighted.
        holder.router.register_forward_hook(pin_scores)
    else:
        holder.experts.register_forward_pre_hook(lambda _, given: (given[0], *pin(*given[1:])))
    with torch.no_grad(), blaming(f"transformers cannot run {model}"):
        network(batch := torch.tensor([token_ids]), use_cache=False)
        network.layers[layer].float()
        out = forward(inputs[0], batch)
    tensors = inputs[0], routing[1], routing[0].int(), out
    arrays = (jnp.asarray(tensor.reshape(len(token_ids), -1).numpy()) for tensor in tensors)
    return Recording(next(arrays).astype(dtype), *arrays)._replace(token_ids=jnp.asarray(token_ids))


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-300))


@jax.jit
def oracle(layer: Layer, x: Array, token_ids: Array | None = None) -> Array:
    """The layer's output in float32."""
    steps = Steps(layer)
    routing = steps.routing(steps.logits(x), token_ids, reference.route)

    def routed(rows: Array) -> Array:
        return reference.fused_experts(rows, routing, layer.experts)

    return steps.output(x, routed, reference.fused_experts)


def compare(
    layer: Layer, recording: Recording, backend: str | None, expert_map: Array | None = None
) -> Comparison:
    recording = recording._replace(weights=_final_weights(layer, recording))
    out, weights, same, tied, same_if_rounded = jax.device_get(
        _replay(layer, recording, expert_map, backend)
    )
    # With a selection bias, experts that tie can have quite different weights.
    compared = same_if_rounded | ~(same | tied)
    return Comparison(
        output_error=relative_error(out, recording.out),
        weight_error=relative_error(weights[compared], np.sort(recording.weights)[compared]),
        near_ties=int((~same & tied).sum()),
        misrouted=int((~same & ~tied).sum()),
    )


def _final_weights(layer: Layer, recording: Recording) -> Array:
    """Some blocks scale their experts' sum, where jmoe scales the weights.

    Their recorded weights lack that factor. A wrong one still shows in the output.
    """
    steps = Steps(layer)
    own = steps.routing(steps.logits(recording.x), recording.token_ids, reference.route)
    ratio = float(own.weights.sum() / recording.weights.sum())
    factors = 1, layer.router.scale, layer.router.top_k
    return recording.weights * min(factors, key=lambda factor: abs(factor - ratio))


@functools.partial(jax.jit, static_argnames="backend")
def _replay(
    layer: Layer, recording: Recording, expert_map: Array | None, backend: str | None
) -> tuple[Array, ...]:
    """jmoe's output on transformers' routing, and how its own routing compares."""
    x, weights, ids, _, token_ids = recording
    steps, run = Steps(layer), functools.partial(fused_experts, backend=backend)

    def routed(rows: Array) -> Array:
        return run(rows, Routing(weights, ids), layer.experts, expert_map=expert_map)

    out = steps.output(x, routed, run)

    def choose(logits: Array) -> tuple[Array, Array]:
        """The sorted weights, and whether each token gets transformers' experts."""
        own = steps.routing(logits, token_ids, functools.partial(route, backend=backend))
        return jnp.sort(own.weights), (jnp.sort(own.ids) == jnp.sort(ids)).all(axis=-1)

    # Most families route on logits rounded to x's dtype. That moves weights, and breaks near-ties:
    # choices that jmoe makes too, once each logit has moved that far in their favour.
    logits = layer.logits(x)
    summing = 1e-5 * jnp.abs(logits).max(axis=-1, keepdims=True)
    slack = (float(jnp.finfo(x.dtype).eps) * jnp.abs(logits) + summing) / 2
    chosen = (ids[..., None] == jnp.arange(logits.shape[-1])).any(axis=-2)
    _, same = choose(logits)
    _, tied = choose(logits + jnp.where(chosen, slack, -slack))
    own_weights, same_if_rounded = choose(lax.optimization_barrier(logits.astype(x.dtype)))
    return out, own_weights, same, tied, same_if_rounded
