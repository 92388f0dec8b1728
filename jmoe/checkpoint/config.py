"""What config.json says about a model's MoE layers."""

import dataclasses
import os
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np

from jmoe.checkpoint.families import ACTIVATIONS, FAMILIES, Family
from jmoe.checkpoint.files import CONFIG, Checkpoint
from jmoe.experts import DTYPES
from jmoe.routing import Router, check_router


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """The sizes and options that all of a model's MoE layers share."""

    family: Family
    layers: int
    experts: int
    model_width: int
    expert_width: int
    router: Router
    activation: str
    gate: str | None
    dtype: np.dtype[Any]
    biases: bool = False
    weight_on_input: bool = False

    @property
    def top_k(self) -> int:
        return self.router.top_k


def read_config(folder_or_hub_id: str | os.PathLike[str]) -> LayerConfig:
    """Describes a model's MoE layers without fetching any weights."""
    return parse_config(Checkpoint(folder_or_hub_id))


def parse_config(checkpoint: Checkpoint) -> LayerConfig:
    config = checkpoint.config

    def refuse(key: str, expected: str) -> ValueError:
        found = f"got {config[key]!r}" if key in config else "but it is missing"
        return ValueError(f"In {checkpoint.name}'s {CONFIG}, {key} must be {expected}, {found}.")

    def choice(key: str, choices: Collection[str]) -> str:
        if not isinstance(config.get(key), str) or config[key] not in choices:
            raise refuse(key, f"one of {', '.join(choices)}")
        return config[key]

    def count(key: str) -> int:
        value: Any = config.get(key)
        if type(value) not in (int, float) or not (value >= 1 and value % 1 == 0):
            raise refuse(key, "a whole number from 1 up")
        return int(value)

    family = FAMILIES[choice("model_type", FAMILIES)]
    if config.get("quantization_config"):
        raise ValueError(
            f"{checkpoint.name} is quantised, and only plain weights can be loaded. "
            "Use the model that it was made from."
        )
    experts = count(family.experts)
    router = Router(count(family.top_k), score=family.score, renormalize=family.renormalize)
    check_router(router, experts)
    dtype_key = next((key for key in ("dtype", "torch_dtype") if config.get(key)), None)
    return LayerConfig(
        family=family,
        layers=count(family.layers),
        experts=experts,
        model_width=count(family.model_width),
        expert_width=count(family.expert_width),
        router=router,
        activation=ACTIVATIONS[choice(family.activation, ACTIVATIONS)],
        gate=family.gate,
        dtype=jnp.dtype(choice(dtype_key, DTYPES) if dtype_key else "float32"),
    )
