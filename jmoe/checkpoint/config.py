"""What config.json says about a model's MoE layers."""

import dataclasses
import os
from typing import Any

import jax.numpy as jnp
import numpy as np

from jmoe.checkpoint.exports import Quantization, read_quantization
from jmoe.checkpoint.families import ACTIVATIONS, FAMILIES, Family
from jmoe.checkpoint.files import Checkpoint
from jmoe.checkpoint.settings import Settings, is_count, key
from jmoe.checks import DTYPES
from jmoe.routing import Router, check_router


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """The sizes and options that all of a model's MoE layers share.

    `layers` counts the dense ones too. `shared_width` is 0 if there is no shared expert. `router`
    lacks any selection bias, which is one of a layer's weights.
    """

    family: Family = dataclasses.field(repr=False)
    layers: int
    moe_layers: tuple[int, ...]
    experts: int
    model_width: int
    expert_width: int
    shared_width: int
    router: Router
    activation: str
    gate: str | None
    layout: str
    dtype: np.dtype[Any]
    biases: bool
    weight_on_input: bool
    quantization: Quantization

    @property
    def top_k(self) -> int:
        return self.router.top_k


def read_config(folder_or_hub_id: str | os.PathLike[str]) -> LayerConfig:
    """Describes a model's MoE layers without fetching any weights."""
    return parse_config(Checkpoint(folder_or_hub_id))


def parse_config(checkpoint: Checkpoint) -> LayerConfig:
    top = checkpoint.config
    family = FAMILIES[top.choice(key("model_type"), FAMILIES)]
    settings = top.section(family.section) if family.section else top
    quantization = read_quantization(checkpoint, settings)
    for name, value in family.assumed:
        settings.require(name, value)

    layers, experts = settings.count(family.layers), settings.count(family.experts)
    shared_width = settings.count(family.shared_width, 0) * settings.count(family.shared_count, 0)
    spellings = [key(name, default=None) for name in ("dtype", "torch_dtype")]
    dtypes = (part.choice(name, DTYPES) for part in (top, settings) for name in spellings)
    return LayerConfig(
        family=family,
        layers=layers,
        moe_layers=_moe_layers(settings, family, layers),
        experts=experts,
        model_width=settings.count(family.model_width),
        expert_width=settings.count(family.expert_width),
        shared_width=shared_width,
        router=_router(settings, family, experts),
        activation=ACTIVATIONS[settings.choice(family.activation, ACTIVATIONS)],
        gate=family.gate,
        layout="out_in" if quantization.exports else family.layout,
        dtype=jnp.dtype(next(filter(None, dtypes), "bfloat16")),
        biases=bool(family.bias1),
        weight_on_input=family.weight_on_input,
        quantization=quantization,
    )


def _router(settings: Settings, family: Family, experts: int) -> Router:
    top_k, groups, top_groups = map(
        settings.count, (family.top_k, family.groups, family.top_groups)
    )
    renormalize, scale = settings.flag(family.renormalize), settings.positive(family.scale)
    try:
        router = Router(
            top_k,
            score=family.score,
            renormalize=renormalize,
            groups=groups,
            top_groups=top_groups,
            scale=scale,
        )
        check_router(router, experts)
    except ValueError as error:
        raise settings.error(f"the routing cannot work: {error}") from None
    return router


def _moe_layers(settings: Settings, family: Family, layers: int) -> tuple[int, ...]:
    sparse = settings.items(family.sparse_layers, "layer numbers", is_count)
    kinds = settings.items(
        family.layer_kinds, "'dense' and 'sparse'", lambda kind: kind in ("dense", "sparse")
    )
    if kinds is not None:
        sparse = [layer for layer, kind in enumerate(kinds) if kind == "sparse"]
    if sparse is None:
        first, step = settings.count(family.first_sparse, 0), settings.count(family.sparse_step)
        dense = set(settings.items(family.dense_layers, "layer numbers", is_count) or [])
        sparse = [n for n in range(first, layers) if (n + 1) % step == 0 and n not in dense]
    if found := sorted({int(layer) for layer in sparse if layer < layers}):
        return tuple(found)
    raise settings.error(f"all {layers} layers are dense: the model has no experts.")
