"""A whole MoE block, and loading one from a checkpoint."""

import dataclasses
import numbers
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jmoe.api import fused_experts, fused_moe
from jmoe.checkpoint.config import parse_config
from jmoe.checkpoint.files import CONFIG, Checkpoint
from jmoe.checks import check_array
from jmoe.experts import DTYPES, Experts
from jmoe.routing import Router, Routing


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer:
    """A router's projection, its experts and any shared expert. Call it on x [..., D].

    Attributes:
        router_weight: [E, D], as checkpoints store it.
        router_bias: [E], added to the logits.
        router: How experts are chosen from the logits.
        experts: The routed experts.
        shared: Experts that every token passes through, each with weight 1.
    """

    router_weight: Array
    router_bias: Array | None = None
    router: Router
    experts: Experts
    shared: Experts | None = None

    def logits(self, x: Array) -> Array:
        """[..., E], left in float32: rounding them would change the choice at near-ties."""
        check_array("x", x, "floating")
        width = self.router_weight.shape[-1]
        if x.shape[-1:] != (width,):
            raise ValueError(f"x must have shape [..., {width}] for this layer, got {x.shape}.")
        logits = jnp.matmul(
            x, self.router_weight.T, precision="highest", preferred_element_type=jnp.float32
        )
        return logits if self.router_bias is None else logits + self.router_bias

    def __call__(self, x: Array, *, mask: Array | None = None, **options: Any) -> Array:
        """Takes the options of `fused_moe`. A token whose `mask` is False gives zeros."""
        if mask is not None:
            check_array("mask", mask, "boolean", x.shape[:-1])
            x = jnp.where(mask[..., None], x, 0)  # Or its NaN would reach the router's gradient.
        y = fused_moe(x, self.logits(x), self.experts, self.router, mask=mask, **options)
        if self.shared is None:
            return y
        count = self.shared.w2.shape[0]
        ids = jnp.broadcast_to(jnp.arange(count), (*x.shape[:-1], count))
        ids = ids if mask is None else jnp.where(mask[..., None], ids, -1)
        common = {key: options[key] for key in ("backend", "batch_invariant") if key in options}
        return y + fused_experts(x, Routing(jnp.ones(ids.shape, "f4"), ids), self.shared, **common)


def load_layer(folder_or_hub_id: str | os.PathLike[str], layer: int) -> Layer:
    """Reads MoE block number `layer` of a safetensors checkpoint, in its own dtype and layout."""
    if isinstance(layer, bool) or not isinstance(layer, numbers.Integral):
        raise TypeError(f"layer must be an integer, got {layer!r}.")
    checkpoint = Checkpoint(folder_or_hub_id)
    config = parse_config(checkpoint)
    if not 0 <= layer < config.layers:
        raise ValueError(f"{checkpoint.name} has layers 0 to {config.layers - 1}, got {layer}.")
    family, prefix = config.family, config.family.prefix.format(layer=layer)

    def read(names: tuple[str, ...], *shape: int) -> Array:
        tensor = checkpoint.tensor([prefix + name for name in names])
        if tensor.shape != shape or tensor.dtype.name not in DTYPES:
            raise ValueError(
                f"{prefix}{names[0]} in {checkpoint.name} is {tensor.dtype} {tensor.shape}, but "
                f"its {CONFIG} describes floats {shape}. Are the two from the same model?"
            )
        return tensor

    experts, model, hidden = config.experts, config.model_width, config.expert_width
    return Layer(
        router_weight=read(family.router_weight, experts, model),
        router=config.router,
        experts=Experts(
            read(family.w1, experts, 2 * hidden, model),
            read(family.w2, experts, model, hidden),
            activation=config.activation,
            gate=config.gate,
            layout="out_in",
        ),
    )
