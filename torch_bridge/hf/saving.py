"""`save_pretrained` for a model whose experts `patch` holds quantised.

The experts are written in an existing format that transformers reads back for their family. Where
there is none, they are written dequantised.
"""

import contextlib
import functools
import math
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_bridge.hf import distributed, storage
from torch_bridge.hf.recognition import examine
from torch_bridge.hf.source import COMPRESSED_TENSORS, method_of
from torch_bridge.ops import order
from torch_bridge.ops.layer import FP8_BLOCKS, Weight


class Export(NamedTuple):
    """A `quantization_config`, and the tensors that stand for a weight under it."""

    settings: dict[str, Any] | None
    tensors: Callable[[Any, str, Weight], dict[str, Tensor]]


class Unsupported(Exception):
    """No format holds these experts so that transformers can read them. The message says why."""


def save_pretrained(
    model: Any,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    save = functools.partial(type(model).save_pretrained, model, save_directory, is_main_process)
    if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
        return save(state_dict, *args, **kwargs)
    stored = {
        name.replace("._checkpoint_wrapped_module", ""): module  # As `state_dict` names it.
        for name, module in model.named_modules()
        if storage.is_stored(module)
    }
    try:
        export = _choose(model, list(stored.values()))
    except Unsupported as reason:
        if method_of(model.config) == COMPRESSED_TENSORS:
            raise ValueError(f"The model cannot be saved, because {reason}.") from None
        warnings.warn(f"The experts are saved dequantised, because {reason}.", stacklevel=2)
        export = Export(None, lambda module, name, weight: _plain(model, module, name, weight))

    def convert(state: dict[str, Tensor]) -> dict[str, Tensor]:
        state = dict(state)
        # A state that was gathered for saving is empty on all processes but one.
        for path, module in stored.items() if state else ():
            for record in module._jmoe_stored:
                keys = [f"{path}.{name}" for name in record.parameters]
                parts = {key: distributed.whole(state.pop(key)).cpu() for key in keys}
                weight = order.restored(record.read(parts, f"{path}."))
                tensors = export.tensors(module, record.name, weight)
                state |= {f"{path}.{name}": tensor for name, tensor in tensors.items()}
        return state

    # A conversion that transformers ran on the experts at loading must not be run backwards.
    conversions = getattr(model, "_weight_conversions", None)
    if export.settings and export.settings["quant_method"] == "mxfp4":
        conversions = []
    settings = {"quantization_config": export.settings} if export.settings else {}
    with (
        _attributes(model.config, **settings),
        _attributes(
            model,
            state_dict=lambda: convert(type(model).state_dict(model)),
            _weight_conversions=conversions,
        ),
    ):
        return save(state_dict and convert(state_dict), *args, **kwargs)


@contextlib.contextmanager
def _attributes(holder: Any, **values: Any) -> Iterator[None]:
    before = {name: vars(holder)[name] for name in values if name in vars(holder)}
    vars(holder).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(holder)[name]
        vars(holder).update(before)


def _choose(model: Any, modules: list[Any]) -> Export:
    every = [module for module in model.modules() if "down_proj" in module._parameters]
    records = [record for module in modules for record in module._jmoe_stored]
    if len(every) != len(modules) or len({record.format for record in records}) != 1:
        raise Unsupported("not all experts are in one format")
    format, method = records[0].format, method_of(model.config)
    if format == "mxfp4" and model.config.model_type == "gpt_oss" and method in (None, "mxfp4"):
        return Export({"quant_method": "mxfp4", **_spared(model)}, _blocks)
    if method not in (None, COMPRESSED_TENSORS):
        raise Unsupported(f"a checkpoint has one quantiser, and the other layers' is {method}")
    linears = _linears(model, modules[0])
    widths = {w for m in modules for w in storage.plain_shape(m, "down_proj", "out_in")[1:]}
    side = format == "fp8_block" and _side_of_whole_blocks(records)
    if side and not method and not examine(modules[0]).dense:
        blocks = {"activation_scheme": "dynamic", "weight_block_size": [side, side]}
        return Export(
            {"quant_method": "fp8", **blocks, **_spared(model)},
            _by_linear(linears, lambda w: {"weight": w.values, "weight_scale_inv": w.scales}),
        )
    scheme, encode = _compressed_scheme(format, records, widths)
    names = "|".join(linear for group in linears.values() for linear in group)
    groups = {"experts": {"targets": [rf"re:.*experts\.\d+\.({names})$"], **scheme}}
    fresh = {"format": scheme["format"], "ignore": [], "config_groups": {}}
    settings: dict[str, Any] = _recompressed(model) if method else fresh
    # transformers decodes the experts by the first group that names them.
    groups |= {name: g for name, g in settings["config_groups"].items() if name != "experts"}
    settings |= {"quant_method": COMPRESSED_TENSORS, "quantization_status": "compressed"}
    return Export(settings | {"config_groups": groups}, _by_linear(linears, encode))


def _side_of_whole_blocks(records: list[storage.Stored]) -> int | None:
    """The side of the weights' fp8 blocks, if all are whole and of one size."""
    shapes = ([shape for _, _, shape in record.parts[:2]] for record in records)
    sides = {size / count for pair in shapes for size, count in zip(*pair, strict=True)}
    return next((side for side in FP8_BLOCKS if sides == {side}), None)


def _spared(model: Any) -> dict[str, list[str]]:
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    return {"modules_to_not_convert": names}


def _recompressed(model: Any) -> dict[str, Any]:
    """Packs the other layers again, which compressed-tensors unpacks at the first forward pass."""
    model.hf_quantizer.compressor.compress_model(model, skip_compressed=True)
    return model.config.quantization_config.to_dict()


def _linears(model: Any, module: Any) -> dict[str, list[str]]:
    """By weight, the names of one expert's matrices in the family's checkpoints."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    found, form = {}, examine(module)
    if form.dense:  # transformers splits up Llama-4's experts for compressed-tensors.
        return {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
    for conversion in get_model_conversion_mapping(model):
        steps = {type(step).__name__ for step in getattr(conversion, "operations", ())}
        matches = [re.search(r"experts\.\*\.(\w+)\.weight", p) for p in conversion.source_patterns]
        if steps and steps <= {"MergeModulelist", "Concatenate"} and all(matches):
            weight = conversion.target_patterns[0].rpartition(".")[2]
            found[weight] = [match[1] for match in matches if match]
    if found.keys() != {*form.names} or form.layout != "out_in" or form.identity:
        raise Unsupported(f"transformers reads no quantised experts for {model.config.model_type}")
    return found


def _by_linear(
    linears: dict[str, list[str]], encode: Callable[[Weight], dict[str, Any]]
) -> Callable[[Any, str, Weight], dict[str, Tensor]]:
    """Cuts a weight into experts and into gate and up, and lets `encode` name each one's parts."""

    def tensors(module: Any, name: str, weight: Weight) -> dict[str, Tensor]:
        assert weight.scales is not None
        found, sections = {}, len(linears[name])
        for expert, (values, scales) in enumerate(zip(weight.values, weight.scales, strict=True)):
            scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
            scales = scales.expand(sections, -1) if len(scales) == 1 else scales
            for linear, *parts in zip(
                linears[name], values.chunk(sections), scales.chunk(sections), strict=True
            ):
                matrix = weight._replace(values=parts[0], scales=parts[1])
                for part, tensor in encode(matrix).items():
                    # safetensors refuses tensors that share memory.
                    found[f"{expert}.{linear}.{part}"] = tensor.clone()
        return found

    return tensors


def _compressed_scheme(
    format: str, records: list[storage.Stored], widths: set[int]
) -> tuple[dict[str, Any], Callable[[Weight], dict[str, Any]]]:
    """A group of compressed-tensors' config, and the tensors of one matrix under it."""
    parts = {part for record in records for part, _, _ in record.parts}
    if "zeros" in parts:
        raise Unsupported("transformers reads no experts with zero points")
    weights: dict[str, Any] = {"type": "float", "num_bits": 8, "symmetric": True}
    if format in ("fp8_tensor", "fp8_channel"):
        static = "input_scale" in parts
        inputs = weights | {"strategy": "tensor" if static else "token", "dynamic": not static}
        weights["strategy"] = format.removeprefix("fp8_")
        scheme = {"weights": weights, "input_activations": inputs, "format": "float-quantized"}
        return scheme, _fp8_matrix
    if format == "mxfp4" and not any(width % 32 for width in widths):
        weights.update(num_bits=4, strategy="group", group_size=32, scale_dtype="torch.uint8")
        return {"weights": weights, "format": "mxfp4-pack-quantized"}, _packed
    if format not in ("int4", "int8"):
        raise Unsupported(f"transformers reads no such {format} experts")
    samples = ([torch.zeros(shape, dtype=dtype) for _, dtype, shape in r.parts] for r in records)
    sizes = {_group_of(Weight(values, format, scales)) for values, scales in samples} - {0}
    # compressed-tensors has one group size, and no partial groups. Smaller ones repeat a scale.
    bits, group = int(format.removeprefix("int")), math.gcd(*sizes, *widths) if sizes else 0
    if 0 < group < 16 or any(width % 8 for width in widths):
        raise Unsupported(f"compressed-tensors has no groups for widths of {sorted(widths)}")
    strategy = "group" if group else "channel"
    weights.update(type="int", num_bits=bits, strategy=strategy, group_size=group or None)
    return {"weights": weights, "format": "pack-quantized"}, lambda w: _int_matrix(w, bits, group)


def _group_of(matrix: Any) -> int:
    """How many inputs share a scale, or 0 for all."""
    stack = Weight(matrix.values[None], matrix.format, matrix.scales[None])
    return storage.to_jax(stack).scheme.group


def _fp8_matrix(matrix: Any) -> dict[str, Any]:
    scales = matrix.scales.flatten() if matrix.format == "fp8_tensor" else matrix.scales
    static = {} if matrix.input_scale is None else {"input_scale": matrix.input_scale}
    return {"weight": matrix.values, "weight_scale": scales, **static}


def _int_matrix(matrix: Any, bits: int, group: int) -> dict[str, Any]:
    values, inputs = matrix.values, matrix.values.shape[1] * 8 // bits
    if values.dtype == torch.int8:  # The file holds each code plus 128.
        values = values.view(torch.uint8) ^ 128
    if group:
        repeated = matrix.scales.repeat_interleave((_group_of(matrix) or inputs) // group, 1)
        matrix = matrix._replace(scales=repeated[:, : inputs // group])
    shape = {"weight_shape": torch.tensor([len(values), inputs])}
    return _packed(matrix._replace(values=values.view(torch.int32))) | shape


def _packed(matrix: Weight) -> dict[str, Any]:
    return {"weight_packed": matrix.values, "weight_scale": matrix.scales}


def _blocks(module: Any, name: str, weight: Any) -> dict[str, Tensor]:
    """gpt-oss's own form of mxfp4."""
    return {f"{name}_blocks": weight.values.unflatten(2, (-1, 16)), f"{name}_scales": weight.scales}


def _plain(model: Any, module: Any, name: str, weight: Weight) -> dict[str, Tensor]:
    layout, experts = examine(module).layout, range(len(weight.values))
    return {
        name: torch.stack([storage.dequantize(weight, e, layout).to(model.dtype) for e in experts])
    }
