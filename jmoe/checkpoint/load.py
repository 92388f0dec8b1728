"""`load_layer`: one MoE block of a checkpoint."""

import dataclasses
import os

import jax
import jax.numpy as jnp

from jmoe.checkpoint.block import Block
from jmoe.checkpoint.config import LayerConfig, parse_config
from jmoe.checkpoint.files import Checkpoint, progress
from jmoe.checkpoint.layer import Layer, check_layer_number, some_of
from jmoe.checkpoint.saved import Piece, Saved


def load_layer(folder_or_hub_id: str | os.PathLike[str], layer: int) -> Layer:
    """Reads MoE block number `layer` of a safetensors checkpoint, in its own format and layout."""
    check_layer_number(layer)
    checkpoint = Checkpoint(folder_or_hub_id)
    config = parse_config(checkpoint)
    if layer >= config.layers:
        raise ValueError(f"{checkpoint.name} has layers 0 to {config.layers - 1}, got {layer}.")
    if layer not in config.moe_layers:
        raise ValueError(
            f"Layer {layer} of {checkpoint.name} is dense: it has no experts. Its MoE layers are "
            f"{some_of(config.moe_layers)}."
        )
    return _read(checkpoint, _on_disk(Block(checkpoint, config, layer), config))


def _on_disk(block: Block, config: LayerConfig) -> Layer:
    """The layer with `Saved` in place of its arrays."""
    shared, shared_gate = block.shared()
    selection_bias = block.array(config.family.selection_bias, Piece((), "float32"))
    layer = Layer(
        router_weight=block.router_weight(),
        router_bias=block.array(config.family.router_bias, Piece(())),
        router=dataclasses.replace(config.router, selection_bias=selection_bias),
        experts=block.experts(paired=False),
        shared=shared,
        shared_gate=shared_gate,
    )
    block.check_all_taken()
    return layer


def _read(checkpoint: Checkpoint, layer: Layer) -> Layer:
    arrays, structure = jax.tree.flatten(layer)
    checkpoint.fetch(name for a in arrays if isinstance(a, Saved) for name in a.names())
    with progress("reading", "array", arrays) as counted:
        return jax.tree.unflatten(structure, [jnp.asarray(array[()]) for array in counted])
