"""Finds the weights' format and scales in vLLM's `FusedMoEQuantConfig`."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge.ops.checks import check_optional_tensors
from torch_bridge.ops.layer import Weight, fp8_weight

_GROUPS = (16, 32, 64, 128, 256)
# What announces each kind of weight: its flag, or else its `weight_quant_dtype`.
_KINDS = {
    "fp8": ("use_fp8_w8a8", torch.float8_e4m3fn),
    "int8": ("use_int8_w8a16", torch.int8),
    "int4": ("use_int4_w4a16", "int4"),
    "mxfp4": ("use_mxfp4_w4a16", "mxfp4"),
    "nvfp4": ("use_nvfp4_w4a16", "nvfp4"),
}
_REFUSED = ("use_int8_w8a8", "use_fp8_w8a16", "use_mxfp4_w4a4", "use_nvfp4_w4a4")
_TENSORS = (
    ("w1_scale", "w1_zp", "g1_alphas", "a1_scale"),
    ("w2_scale", "w2_zp", "g2_alphas", "a2_scale"),
)
# A config is quantised if any of these is set.
FIELDS = (
    *("quant_dtype", "weight_quant_dtype", "ocp_mx_scheme", "block_shape"),
    *("per_act_token_quant", "per_out_ch_quant", *_TENSORS[0], *_TENSORS[1]),
    *(flag for flag, _ in _KINDS.values()),
    *_REFUSED,
    "use_mxfp4_w4a8",
)
_SUPPORTED = (
    "fp8 w8a8, int4 and mxfp4 w4a8, and int8, int4, mxfp4 and nvfp4 weights with 16-bit activations"
)


def _is_set(config: Any) -> bool:
    for field in FIELDS:
        value = getattr(config, field, None)
        if value is not None and value is not False:
            return True
    return False


def read(
    config: Any, w1: Tensor, w2: Tensor, gate: str | None
) -> tuple[Tensor, Tensor] | tuple[Weight, Weight]:
    """Plain weights come back as they are. jmoe checks shapes and dtypes later, once for each."""
    if not _is_set(config):
        return w1, w2
    kind, w4a8 = _kind(config)
    first = _weight(config, kind, 1, w1, gate == "first")
    return first._replace(w4a8=w4a8), _weight(config, kind, 2, w2, False)._replace(w4a8=w4a8)


def _kind(config: Any) -> tuple[str, bool]:
    """The kind of weights, and whether they have 4 bits and meet fp8 activations."""
    for flag in _REFUSED:
        if getattr(config, flag, False):
            raise ValueError(f"quant_config.{flag} is set, but jmoe runs only {_SUPPORTED}.")
    weights = getattr(config, "weight_quant_dtype", None)
    activations = getattr(config, "quant_dtype", None)
    scheme = getattr(config, "ocp_mx_scheme", None)
    if getattr(config, "use_mxfp4_w4a8", False):
        weights, activations, scheme = "mxfp4", torch.float8_e4m3fn, None
    kinds = [
        kind
        for kind, (flag, dtype) in _KINDS.items()
        if getattr(config, flag, False) or weights == dtype or (scheme and scheme == f"w_{kind}")
    ]
    if getattr(config, "use_fp8_w8a8", False):
        activations = torch.float8_e4m3fn
    w4a8 = activations == torch.float8_e4m3fn and kinds in (["int4"], ["mxfp4"])
    fitting = torch.float8_e4m3fn if kinds == ["fp8"] or w4a8 else None
    if len(kinds) == 1 and activations == fitting and scheme in (None, f"w_{kinds[0]}"):
        return kinds[0], w4a8
    flags = ", ".join(flag for flag, _ in _KINDS.values())
    raise ValueError(
        f"quant_config must set exactly one of {flags}: jmoe runs {_SUPPORTED}. It has "
        f"weight_quant_dtype={weights}, quant_dtype={activations} and ocp_mx_scheme={scheme}."
    )


def _weight(config: Any, kind: str, number: int, values: Tensor, has_halves: bool) -> Weight:
    names = _TENSORS[number - 1]
    try:
        tensors = {name: getattr(config, name, None) for name in names}
    except AssertionError:  # vLLM's property, when it holds a PrecisionConfig.
        raise TypeError(
            f"quant_config.{names[0]} must be a tensor. Pass the checkpoint's own weights and "
            "scales, before any repacking for another kernel."
        ) from None
    check_optional_tensors(**tensors)
    scales, zeros, global_scale, input_scale = tensors.values()
    if scales is None:
        raise ValueError(f"quant_config describes {kind} weights, but has no {names[0]}.")
    if values.ndim != 3:
        raise ValueError(f"w{number} must have three axes, got shape {tuple(values.shape)}.")
    block = getattr(config, "block_shape", None)
    if kind == "fp8":
        # Its alphas are only the product of the other two scales.
        return fp8_weight(Weight(values, None, scales, zeros, None, input_scale), block, has_halves)
    if kind in ("int8", "int4") and block is not None and block[1] > 0:
        _check_group(block[1], values, 2 if kind == "int4" else 1, names[0], scales)
    if values.dtype == torch.float4_e2m1fn_x2:
        values = values.view(torch.uint8)
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    return Weight(values, kind, scales, zeros, global_scale, input_scale)


def _check_group(group: int, values: Tensor, packing: int, name: str, scales: Tensor) -> None:
    """jmoe takes the group from the scales' shape, which other groups could give too."""
    experts, outputs, inputs = values.shape[0], values.shape[1], values.shape[2] * packing
    if group not in _GROUPS and group < inputs:
        raise ValueError(f"block_shape's group must be one of {_GROUPS} or a row, got {group}.")
    shape = experts, outputs, -(-inputs // group)
    if scales.shape != shape and (*scales.shape, 1) != shape:  # One group may lack its axis.
        raise ValueError(
            f"For groups of {group}, {name} must have shape {shape}, got {tuple(scales.shape)}."
        )
