"""Argument checks, apart from the layer so that it reads as a specification."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Attributes of vLLM's FusedMoEQuantConfig that would change the result.
UNSUPPORTED = (
    "use_fp8_w8a8",
    "use_int8_w8a8",
    "use_int8_w8a16",
    "use_int4_w4a16",
    "ocp_mx_scheme",
    "w1_scale",
    "w2_scale",
    "a1_scale",
    "a2_scale",
    "w1_zp",
    "w2_zp",
    "block_shape",
    "gemm1_alpha",
    "gemm1_beta",
    "gemm1_clamp_limit",
)


def activation(name_or_enum: Any, names: Collection[str]) -> str:
    name = getattr(name_or_enum, "value", name_or_enum)
    if name not in names:
        raise ValueError(f"activation must be one of {tuple(names)}, got {name!r}.")
    return name


def biases(quant_config: Any, weight_on_input: bool) -> tuple[Tensor | None, Tensor | None]:
    if quant_config is None:
        return None, None
    if not hasattr(quant_config, "w1_bias") and not hasattr(quant_config, "w2_bias"):
        kind = type(quant_config).__name__
        raise TypeError(f"quant_config must have w1_bias and w2_bias attributes, got a {kind}.")
    for name in UNSUPPORTED:
        if (value := getattr(quant_config, name, None)) is not None and value is not False:
            raise ValueError(
                f"The Triton reference takes only biases from quant_config: no {name}."
            )
    bias1, bias2 = (getattr(quant_config, name, None) for name in ("w1_bias", "w2_bias"))
    if weight_on_input and bias1 is not None:
        raise ValueError(
            "apply_router_weight_on_input cannot go with w1_bias: vLLM's function scales the bias "
            "by the weight, and its layer does not."
        )
    return (
        None if bias1 is None else bias1.contiguous(),
        None if bias2 is None else bias2.contiguous(),
    )


def logits(gating_output: Tensor, topk: int, experts: int) -> None:
    if gating_output.ndim != 2 or gating_output.shape[1] != experts:
        shape = tuple(gating_output.shape)
        raise ValueError(f"gating_output must have shape [tokens, {experts}], got {shape}.")
    if not 1 <= topk <= experts:
        raise ValueError(f"topk must be from 1 to the {experts} experts, got {topk}.")


def expert_count(global_num_experts: int, known: int) -> None:
    if global_num_experts not in (-1, known):
        raise ValueError(
            f"global_num_experts is {global_num_experts}, but the weights or expert_map cover "
            f"{known}. Pass an expert_map with an entry for each expert."
        )


def operands(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor,
    ids: Tensor,
    bias1: Tensor | None,
    bias2: Tensor | None,
    expert_map: Tensor | None,
    *,
    gated: bool,
) -> None:
    if (x.ndim, w2.ndim, ids.ndim) != (2, 3, 2) or 0 in (*w2.shape, ids.shape[1]):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (x, w2, ids))
        raise ValueError(f"Expected hidden_states [T, D], w2 [E, D, F], ids [T, K], got {shapes}.")
    if x.dtype not in DTYPES or not x.dtype == w1.dtype == w2.dtype:
        raise TypeError(
            f"hidden_states, w1 and w2 must share one dtype of {DTYPES}, got {x.dtype}, {w1.dtype} "
            f"and {w2.dtype}. Cast them."
        )
    (tokens, width), (experts, _, hidden) = x.shape, w2.shape
    wide = 2 * hidden if gated else hidden
    expected = {
        "w2": (w2, (experts, width, hidden)),
        "w1": (w1, (experts, wide, width)),
        "topk_ids": (ids, (tokens, ids.shape[1])),
        "topk_weights": (weights, (tokens, ids.shape[1])),
        "w1_bias": (bias1, (experts, wide)),
        "w2_bias": (bias2, (experts, width)),
        "expert_map": (expert_map, () if expert_map is None else (max(1, expert_map.numel()),)),
    }
    for name, (tensor, shape) in expected.items():
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}.")
        if tensor.device != x.device:
            raise ValueError(f"hidden_states is on {x.device}, but {name} is on {tensor.device}.")
        if name in ("topk_ids", "expert_map") and tensor.is_floating_point():
            raise TypeError(f"{name} must hold integers, got {tensor.dtype}. Cast it.")
