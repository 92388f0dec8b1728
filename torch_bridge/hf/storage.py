"""Quantised weights as a module holds them after `patch`.

Every tensor is a frozen parameter of bytes with one row for each expert. Casts leave bytes alone,
FSDP and expert parallelism shard parameters by rows, and code that takes the flattened values for
the plain weight fails rather than drop their scales.

4-bit codes are prepared. A parameter beside them says so in a `state_dict`, and one that lacks it
is prepared as it is loaded.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_bridge.hf import distributed
from torch_bridge.ops import order
from torch_bridge.ops.layer import Weight

_PARTS = ("values", "scales", "zeros", "global_scale", "input_scale")


class Stored(NamedTuple):
    """How to read the bytes of one weight."""

    name: str
    format: str
    halves: bool | None
    parts: tuple[tuple[str, torch.dtype, tuple[int, ...]], ...]  # With one expert's shape.
    prepared: bool = False

    def parameter(self, part: str) -> str:
        return self.name if part == "values" else f"{self.name}_{part}"

    @property
    def parameters(self) -> list[str]:
        parts = [part for part, _, _ in self.parts] + ["prepared"] * self.prepared
        return [*map(self.parameter, parts)]

    def read(self, tensors: Mapping[str, Tensor], prefix: str = "") -> Weight:
        parts: dict[str, Any] = {}
        for part, dtype, shape in self.parts:
            rows = tensors[prefix + self.parameter(part)]
            parts[part] = (rows if dtype == torch.uint8 else rows.view(dtype)).view(-1, *shape)
        if "input_scale" in parts:  # Each expert's row repeats the one scale that all share.
            parts["input_scale"] = parts["input_scale"][:1]
        return Weight(**parts, format=self.format, halves=self.halves, prepared=self.prepared)


def is_stored(module: nn.Module) -> bool:
    return "_jmoe_stored" in vars(module)


def store(module: Any, weights: dict[str, Weight]) -> None:
    """Replaces the module's weights of these names. If those are sharded, give the local part."""
    distributed.let_fsdp_shard_bytes()
    records = []
    for name, weight in weights.items():
        assert weight.format is not None
        count, original = len(weight.values), getattr(module, name)
        parts = {part: t for part in _PARTS if (t := getattr(weight, part)) is not None}
        if "input_scale" in parts:
            parts["input_scale"] = parts["input_scale"].reshape(1).repeat(count)
        shapes = tuple((part, t.dtype, tuple(t.shape[1:])) for part, t in parts.items())
        prepared = order.can_prepare(weight.format, weight.values)
        records.append(record := Stored(name, weight.format, weight.halves, shapes, prepared))
        if prepared:
            parts["values"] = values = weight.values.clone(memory_format=torch.contiguous_format)
            parts["prepared"] = values.new_ones(count)
            order.prepare_in_place(values, weight.format)
        for part, tensor in parts.items():
            rows = tensor.contiguous().view(-1).view(torch.uint8).view(count, -1)
            rows = distributed.sharded_like(original, rows)
            setattr(module, record.parameter(part), nn.Parameter(rows, requires_grad=False))
    module._jmoe_stored = tuple(records)
    module.register_load_state_dict_pre_hook(_prepare_loaded)


def _prepare_loaded(module: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for record in module._jmoe_stored:
        name, mark = prefix + record.name, record.parameter("prepared")
        if record.prepared and name in state and prefix + mark not in state:
            state[name], state[prefix + mark] = state[name].clone(), getattr(module, mark)
            order.prepare_in_place(distributed.local(state[name]), record.format)


def load(module: Any) -> list[Weight]:
    return [stored.read(module._parameters) for stored in module._jmoe_stored]


def plain_shape(module: Any, name: str, layout: str) -> tuple[int, ...]:
    """The shape that a weight would have if it were not quantised."""
    parameter = getattr(module, name)
    if is_stored(module):
        stored = next(stored for stored in module._jmoe_stored if stored.name == name)
        (outputs, width), packed = stored.parts[0][2], stored.format in ("int4", "mxfp4", "nvfp4")
    else:
        (_, outputs, width), packed = parameter.shape, parameter.dtype == torch.int8
    inputs = width * (1 + packed)
    return len(parameter), *((inputs, outputs) if layout == "in_out" else (outputs, inputs))


def select_experts(weight: Any, experts: slice) -> Any:
    """Some of the experts of a plain or a quantised weight, as views."""
    if not isinstance(weight, Weight):
        return weight[experts]
    parts = {part: getattr(weight, part) for part in _PARTS if part != "input_scale"}
    return weight._replace(**{part: t[experts] for part, t in parts.items() if t is not None})


def quantize(plain: Tensor, format: str, group: int | None, layout: str, halves: bool) -> Weight:
    """Rounds a weight on the device where it lies. With `halves`, gate and up share no scale."""
    from jmoe.quant.weight import quantize_sections
    from torch_bridge.dlpack import to_jax

    return from_jax(quantize_sections(to_jax(plain), format, group, layout, halves))


def from_jax(weight: Any, experts: slice = slice(None)) -> Weight:
    """These experts of a `jmoe.QuantizedWeight`, copied into memory of torch's own."""
    from torch_bridge.dlpack import to_torch

    parts: dict[str, Any] = {
        p: to_torch(a) for p in _PARTS if (a := getattr(weight, p)) is not None
    }
    parts = {p: (t if p == "input_scale" else t[experts]).clone() for p, t in parts.items()}
    return Weight(**parts, format=weight.format, halves=weight.halves)


def to_jax(weight: Weight) -> Any:
    """The `jmoe.QuantizedWeight` in the same memory."""
    import jmoe
    from torch_bridge import dlpack

    assert weight.format is not None
    parts: dict[str, Any] = {
        p: dlpack.to_jax(t) for p in _PARTS if (t := getattr(weight, p)) is not None
    }
    return jmoe.QuantizedWeight(
        weight.format, **parts, halves=weight.halves, prepared=weight.prepared
    )


def dequantize(weight: Weight, expert: int, layout: str) -> Tensor:
    """One expert's matrix in float32."""
    import jmoe
    from torch_bridge.dlpack import to_torch

    one = to_jax(select_experts(weight, slice(expert, expert + 1)))
    return to_torch(jmoe.dequantize(one, layout=layout))[0]
