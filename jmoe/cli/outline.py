"""A layer known only by its sizes and options, and the shapes of its weights and adapters."""

import dataclasses
import functools
from typing import Any

import jax

from jmoe.checkpoint.exports import Quantization
from jmoe.experts import Experts, weight_shape
from jmoe.lora import LoRA


@dataclasses.dataclass(frozen=True)
class Outline:
    """Its fields have the names of `jmoe tune`'s options and of `LayerConfig`'s fields."""

    experts: int
    top_k: int
    model_width: int
    expert_width: int
    shared_width: int = 0
    dtype: Any = "bfloat16"
    activation: str = "silu"
    gate: str | None = "first"
    layout: str = "out_in"
    biases: bool = False
    weight_on_input: bool = False
    quantization: Quantization = dataclasses.field(default_factory=Quantization)


def experts_of(layer: Outline) -> Experts:
    array: Any = functools.partial(jax.ShapeDtypeStruct, dtype=layer.dtype)
    count, model, hidden = layer.experts, layer.model_width, layer.expert_width
    outputs, pair = hidden * (2 if layer.gate else 1), layer.gate == "pair"
    halves = 2 if layer.gate in ("first", "last") else 1
    w1 = _weight(layer, model, hidden if pair else outputs, halves)
    return Experts(
        (w1, w1) if pair else w1,
        _weight(layer, hidden, model, 1),
        bias1=array((count, outputs)) if layer.biases else None,
        bias2=array((count, model)) if layer.biases else None,
        activation=layer.activation,
        gate="first" if pair else layer.gate,
        layout=layer.layout,
        weight_on_input=layer.weight_on_input,
    )


def _weight(layer: Outline, inputs: int, outputs: int, sections: int) -> Any:
    """As `load_layer` gives it."""
    if not (exports := layer.quantization.exports):
        shape = weight_shape(layer.experts, inputs, outputs, layer.layout)
        return jax.ShapeDtypeStruct(shape, layer.dtype)
    if len({(export.format, export.group) for export in exports}) > 1:
        formats = ", ".join(export.format for export in exports)
        raise ValueError(f"The model mixes formats ({formats}). Name the experts' with --format.")
    arrays = {
        field: jax.ShapeDtypeStruct(
            () if field == "input_scale" else piece.joined_shape(layer.experts, sections),
            piece.dtype or layer.dtype,
        )
        for field, piece in exports[0].pieces(outputs // sections, inputs).items()
    }
    return exports[0].weight(arrays, sections)


def lora_of(layer: Outline, adapters: int, rank: int, pair: bool) -> LoRA:
    model, hidden = layer.model_width, layer.expert_width
    outputs = hidden * (2 if layer.gate else 1)
    matrices = (rank, model), (hidden if pair else outputs, rank), (rank, hidden), (model, rank)
    array: Any = functools.partial(jax.ShapeDtypeStruct, dtype=layer.dtype)
    a1, b1, a2, b2 = (array((adapters, layer.experts, *matrix)) for matrix in matrices)
    return LoRA((a1, a1), (b1, b1), a2, b2) if pair else LoRA(a1, b1, a2, b2)
