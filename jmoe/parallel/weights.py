"""Which mesh axis splits which axis of each weight. Leaves may be shapes."""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jmoe.experts import Experts, Weight, in_out, layout_of, w1_arrays
from jmoe.lora import LoRA
from jmoe.masters import roundings
from jmoe.parallel.axes import AnyMesh, Axes, AxisNames, checked_axes, devices_along, spec
from jmoe.quant.format import Scheme
from jmoe.quant.prepared import RUN
from jmoe.quant.weight import FORMATS, QuantizedWeight


def expert_shardings(
    experts: Experts, mesh: AnyMesh, expert_axis: AxisNames, model_axis: AxisNames
) -> Experts:
    """The `NamedSharding` in which `sharded_experts` uses each array."""
    expert, _, model = checked_axes(mesh, expert_axis, (), model_axis)
    check_divisible(experts, mesh, expert, model)
    return jax.tree.map(lambda s: NamedSharding(mesh, s), expert_specs(experts, expert, model))


def check_divisible(experts: Experts, mesh: AnyMesh, expert: Axes, model: Axes) -> None:
    count, (hidden, _) = experts.w2.shape[0], in_out(experts.w2, experts.layout)
    for name, axes, size, what in (
        ("expert_axis", expert, count, f"{count} experts"),
        ("model_axis", model, hidden, f"an expert width of {hidden}"),
    ):
        if size % devices_along(mesh, axes):
            raise ValueError(
                f"The {devices_along(mesh, axes)} devices along {name} cannot share {what} evenly. "
                "Choose a mesh that divides it, or pad the weights."
            )
    width = hidden // devices_along(mesh, model)
    outputs = width * (2 if experts.gate == "interleaved" else 1)
    w1, w2 = w1_arrays(experts)[0], experts.w2
    if model and isinstance(w1, QuantizedWeight):
        _check_cut("w1", w1.format, "outputs", outputs, _output_step(w1))
    if model and isinstance(w2, QuantizedWeight):
        _check_cut("w2", w2.format, "inputs", width, _input_step(w2.scheme))


def check_masters(share: Experts, model: Axes) -> None:
    """Checks that no group of a master's copy would lie on two devices, given one's `share`."""
    if share.compute is not None and (scheme := roundings(share, model)[1].scheme):
        width, _ = in_out(share.w2, share.layout)
        _check_cut("w2", scheme.format, "inputs", width, _input_step(scheme))


def expert_specs(experts: Experts, expert: Axes, model: Axes) -> Experts:
    """`experts` with a `PartitionSpec` in place of each array."""

    def specs(weight: Weight, inputs: Axes, outputs: Axes) -> Any:
        out_in = layout_of(weight, experts.layout) == "out_in"
        matrix = spec(expert, outputs, inputs) if out_in else spec(expert, inputs, outputs)
        if not isinstance(weight, QuantizedWeight):
            return matrix
        coarse = matrix if weight.scheme.group else spec(expert, outputs)
        found = {"values": matrix, "scales": coarse, "zeros": coarse, "input_scale": spec()}
        found |= dict.fromkeys(whole_matrix_scales(weight), spec(expert))
        return jax.tree.map_with_path(lambda path, _: found[path[0].name], weight)

    w1 = tuple(specs(weight, (), model) for weight in w1_arrays(experts))
    return dataclasses.replace(
        experts,
        w1=w1 if isinstance(experts.w1, tuple) else w1[0],
        w2=specs(experts.w2, model, ()),
        bias1=jax.tree.map(lambda _: spec(expert, model), experts.bias1),
        bias2=jax.tree.map(lambda _: spec(expert), experts.bias2),
    )


def lora_specs(lora: LoRA | None, expert: Axes, model: Axes) -> LoRA | None:
    """The rank is never split: each device's share of a product adds up like that of a weight."""
    matrices = {"a1": (), "b1": (model,), "a2": ((), model), "b2": ()}

    def one(path: tuple, array: Any) -> PartitionSpec:
        return spec((), expert if array.shape[1] > 1 else (), *matrices[path[0].name])

    return jax.tree.map_with_path(one, lora)


def whole_matrix_scales(weight: QuantizedWeight) -> list[str]:
    """The fields that hold a scale for each expert, or for each half of its outputs."""
    if weight.format == "fp8_tensor":
        return ["scales"]
    return [] if weight.global_scale is None else ["global_scale"]


def _check_cut(name: str, format: str, what: str, share: int, step: int) -> None:
    if share % step:
        raise ValueError(
            f'{name} is in "{format}", where runs of {step} {what} share a scale or their '
            f"bytes, but model_axis leaves each device {share}. Split the width over fewer "
            "devices, and the experts over more."
        )


def _output_step(weight: QuantizedWeight) -> int:
    if weight.format == "fp8_block":
        return weight.scheme.group
    return 1 if weight.zeros is None else FORMATS[weight.format].packing


def _input_step(scheme: Scheme) -> int:
    return math.lcm(scheme.group or 1, RUN if scheme.prepared else FORMATS[scheme.format].packing)
