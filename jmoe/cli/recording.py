"""What a real model's experts meet and compute on real text, and how jmoe's results compare."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jmoe.api import fused_experts, route
from jmoe.checkpoint import Layer
from jmoe.checkpoint.files import Checkpoint
from jmoe.routing import Routing

# Bounds on the relative L2 error against float32 results.
TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-5}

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
    """The experts' input and routing in transformers, and their float32 output."""

    x: Array
    weights: Array
    ids: Array
    out: Array


class Comparison(NamedTuple):
    output_error: float  # On transformers' routing.
    weight_error: float
    near_ties: int  # Tokens given other experts, whose logits differ only by rounding.
    misrouted: int  # Tokens given other experts for any other reason.


def record(
    model: str, layer: int, text: str, tokens: int, dtype: str, held: range | None = None
) -> Recording:
    """Runs `model` on the CPU as far as `layer`. Only the experts in `held` add to the output."""
    import torch
    import transformers

    # transformers would list every tensor of the layers that are left out.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(**Checkpoint(model).config)
    config.num_hidden_layers = layer + 1
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, config=config)
    token_ids = tokenizer(text, return_tensors="pt").input_ids[:, :tokens]
    if not token_ids.numel():
        raise ValueError(f"{model}'s tokenizer made no tokens of the text. Are its files there?")
    network = transformers.AutoModel.from_pretrained(
        model, config=config, dtype=getattr(torch, dtype), experts_implementation="eager"
    )
    block = network.layers[layer]
    [experts] = (module for name, module in block.named_modules() if name.endswith(".experts"))
    calls: list[Any] = []
    with torch.no_grad():
        with experts.register_forward_pre_hook(lambda _, inputs: calls.append(inputs)):
            network(token_ids, use_cache=False)
        [(x, ids, weights)] = calls
        x, weights = x.float(), weights.float()
        kept = weights if held is None else weights * torch.isin(ids, torch.tensor(held))
        out = experts.float()(x, ids, kept)
    arrays = (jnp.asarray(tensor.numpy()) for tensor in (x, weights, ids.int(), out))
    return Recording(next(arrays).astype(dtype), *arrays)


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-300))


def compare(
    layer: Layer, recording: Recording, backend: str | None, expert_map: Array | None = None
) -> Comparison:
    x, weights, ids, expected = recording
    out = fused_experts(
        x, Routing(weights, ids), layer.experts, expert_map=expert_map, backend=backend
    )
    # transformers routes on logits rounded to x's dtype. That moves weights, and breaks near-ties.
    logits = layer.logits(x)
    on_rounded = route(logits.astype(x.dtype), layer.router, backend=backend)
    own_ids = route(logits, layer.router, backend=backend).ids

    ours, theirs = (np.sort(jnp.take_along_axis(logits, chosen, -1)) for chosen in (own_ids, ids))
    summing = 1e-5 * np.abs(ours).max(axis=-1, keepdims=True)
    rounding = float(jnp.finfo(x.dtype).eps) * np.maximum(np.abs(ours), np.abs(theirs))
    tied = (np.abs(ours - theirs) <= rounding + summing).all(axis=-1)
    differs = (np.sort(own_ids) != np.sort(ids)).any(axis=-1)
    return Comparison(
        output_error=relative_error(out, expected),
        weight_error=relative_error(np.sort(on_rounded.weights), np.sort(weights)),
        near_ties=int((differs & tied).sum()),
        misrouted=int((differs & ~tied).sum()),
    )
