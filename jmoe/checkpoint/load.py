"""`load_layer`: one MoE block of a checkpoint, whole or spread over a mesh."""

import dataclasses
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jmoe.checkpoint.block import Block, find_layer
from jmoe.checkpoint.config import LayerConfig, parse_config
from jmoe.checkpoint.files import Checkpoint, progress
from jmoe.checkpoint.layer import check_layer_number, some_of
from jmoe.checkpoint.lazy import Index, LazyTensor
from jmoe.checks import check_choice
from jmoe.layer import Layer
from jmoe.parallel.axes import AxisNames, checked_axes
from jmoe.parallel.weights import expert_shardings
from jmoe.quant.weight import ACTIVATIONS, QuantizedWeight, with_activations


def load_layer(
    folder_or_hub_id: str | os.PathLike[str],
    layer: int,
    *,
    mesh: Mesh | None = None,
    expert_axis: AxisNames = None,
    model_axis: AxisNames = None,
    revision: str | None = None,
    activations: str | None = None,
) -> Layer:
    """Reads MoE block number `layer` of a safetensors checkpoint, in its own format and layout.

    Args:
        folder_or_hub_id: The checkpoint. Only the files that are needed are fetched.
        layer: Counted from 0, dense layers included. Multi-token-prediction blocks follow the last.
        mesh: Devices to spread the experts over. A process reads only its own devices' slices.
        expert_axis: The mesh axes that split the experts. By default, all but `model_axis`.
        model_axis: The mesh axes that split each expert's width.
        revision: A branch, tag or commit on the hub.
        activations: "fp8" makes "int4" or "mxfp4" routed experts multiply in fp8. Without it they
            keep 16-bit activations, whatever the checkpoint asks for.
    """
    check_choice("activations", activations, ACTIVATIONS)
    check_layer_number(layer)
    placement = _placement(mesh, expert_axis, model_axis)
    checkpoint = Checkpoint(folder_or_hub_id, revision=revision)
    config = parse_config(checkpoint)
    if layer < config.layers and layer not in config.moe_layers:
        raise ValueError(
            f"Layer {layer} of {checkpoint.name} is dense: it has no experts. Its MoE layers are "
            f"{some_of(config.moe_layers)}."
        )
    prefix = find_layer(checkpoint, config, layer)
    config = parse_config(checkpoint, int(layer))
    # Each device needs the same slice of the gate's width and of the up projection's.
    on_disk = Block(checkpoint, config, prefix).layer(paired=bool(placement.get("model_axis")))
    experts = with_activations(on_disk.experts, activations)
    if activations and not isinstance(experts.w2, QuantizedWeight):
        raise ValueError(
            f"activations is for 4-bit experts, but those of {checkpoint.name} are not quantised. "
            'Call layer.experts.quantize("int4", activations="fp8").'
        )
    return _read(checkpoint, dataclasses.replace(on_disk, experts=experts, **placement), config)


def _placement(mesh: Mesh | None, expert_axis: AxisNames, model_axis: AxisNames) -> dict[str, Any]:
    if mesh is None:
        if expert_axis or model_axis:
            raise ValueError("expert_axis and model_axis name axes of a mesh. Pass mesh= too.")
        return {}
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}. Use jax.make_mesh."
        )
    expert, _, model = checked_axes(mesh, expert_axis, (), model_axis)
    if expert_axis is None:
        expert = tuple(axis for axis in mesh.axis_names if axis not in model)
    return {"mesh": mesh, "expert_axis": expert, "model_axis": model}


def _read(checkpoint: Checkpoint, layer: Layer, config: LayerConfig) -> Layer:
    arrays, structure = jax.tree.flatten(layer)
    shardings = _shardings(layer, config) if layer.mesh else [None] * len(arrays)
    checkpoint.fetch(
        name
        for array, sharding in zip(arrays, shardings, strict=True)
        if isinstance(array, LazyTensor)
        for index in _local_slices(array, sharding)
        for name in array.names(index)
    )
    with progress("reading", "array", arrays) as counted:
        return jax.tree.unflatten(structure, list(map(_array, counted, shardings)))


def _shardings(layer: Layer, config: LayerConfig) -> list[Any]:
    def abstract(array: Any) -> jax.ShapeDtypeStruct:
        dtype = array.piece.dtype if isinstance(array, LazyTensor) else array.dtype
        return jax.ShapeDtypeStruct(array.shape, dtype or config.dtype)

    assert layer.mesh
    experts = jax.tree.map(abstract, layer.experts)
    split = expert_shardings(experts, layer.mesh, layer.expert_axis, layer.model_axis)
    whole = jax.tree.broadcast(NamedSharding(layer.mesh, PartitionSpec()), layer)
    return jax.tree.leaves(dataclasses.replace(whole, experts=split))


def _local_slices(array: LazyTensor, sharding: Any) -> list[Index]:
    return [*sharding.addressable_devices_indices_map(array.shape).values()] if sharding else [()]


def _array(array: Any, sharding: Any) -> jax.Array:
    if sharding is None:
        return jnp.asarray(array[()])
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
