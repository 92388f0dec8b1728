"""Argument checks, apart from the layer so that it reads as a specification."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from torch_bridge.triton_ref.projection import Projection

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

type Factors = list[tuple[Tensor, Tensor]]  # An (a, b) for each run of a projection's outputs.


def activation(name_or_enum: Any, names: Collection[str]) -> str:
    name = getattr(name_or_enum, "value", name_or_enum)
    if name not in names:
        raise ValueError(f"activation must be one of {tuple(names)}, got {name!r}.")
    return name


def weight_on_input(wanted: bool, up: Projection) -> None:
    if wanted and up.bias is not None:
        raise ValueError(
            "apply_router_weight_on_input cannot go with w1_bias: vLLM's function scales the bias "
            "by the weight, and its layer does not."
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
    up: Projection,
    down: Projection,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    *,
    gated: bool,
) -> None:
    w1, w2 = up.values, down.values
    if (x.ndim, ids.ndim) != (2, 2) or 0 in (*w2.shape, ids.shape[1]):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (x, w2, ids))
        raise ValueError(f"Expected hidden_states [T, D], w2 [E, D, F], ids [T, K], got {shapes}.")
    if x.dtype not in DTYPES or not (up.format or x.dtype == w1.dtype == w2.dtype):
        raise TypeError(
            f"hidden_states, w1 and w2 must share one dtype of {DTYPES}, got {x.dtype}, {w1.dtype} "
            f"and {w2.dtype}. Cast them."
        )
    (tokens, width), (experts, _, hidden) = x.shape, down.shape
    wide, packing = 2 * hidden if gated else hidden, hidden // w2.shape[2]
    tensor("w2", w2, (experts, width, w2.shape[2]), x)
    tensor("w1", w1, (experts, wide, -(-width // packing)), x)
    if width % packing:
        raise ValueError(f"int4 weights need an even width, but hidden_states has {width}.")
    tensor("topk_ids", ids, (tokens, ids.shape[1]), x, integers=True)
    tensor("topk_weights", weights, (tokens, ids.shape[1]), x)
    tensor("w1_bias", up.bias, (experts, wide), x)
    tensor("w2_bias", down.bias, (experts, width), x)
    if expert_map is not None:
        tensor("expert_map", expert_map, (max(1, expert_map.numel()),), x, integers=True)


def factors(
    lora: Any, ids: Tensor | None, x: Tensor, up: Projection, down: Projection, gate: str | None
) -> tuple[Factors, Factors]:
    """The adapters' matrices for each projection."""
    if lora is None:
        if ids is not None:
            raise ValueError("adapter_ids has no meaning without lora.")
        return [], []
    if not isinstance(lora, tuple | list) or len(lora) != 4:
        raise TypeError("lora must be a tuple (a1, b1, a2, b2).")
    tensor("adapter_ids", ids, (len(x),), x, integers=True)
    a1, b1, a2, b2 = lora
    split = isinstance(a1, tuple | list), isinstance(b1, tuple | list)
    if any(split) and gate != "first":
        raise ValueError("(gate, up) pairs in lora need an activation whose gate rows come first.")
    if any(split) and a1 is not None and b1 is not None:
        halves = zip(a1 if split[0] else (a1, a1), b1 if split[1] else b1.chunk(2, 2), strict=True)
        first = list(halves)
    else:
        first = [] if a1 is None and b1 is None else [(a1, b1)]
    second = [] if a2 is None and b2 is None else [(a2, b2)]
    for number, found, (experts, outputs, inputs) in (1, first, up.shape), (2, second, down.shape):
        for a, b in found:
            if not all(isinstance(it, Tensor) and it.ndim == 4 for it in (a, b)):
                raise ValueError(f"a{number} and b{number} must both have four axes, or be None.")
            adapters, rank = len((first or second)[0][0]), a.shape[2]
            each = [1 if it.shape[1] == 1 else experts for it in (a, b)]
            tensor(f"a{number}", a, (adapters, each[0], rank, inputs), x)
            tensor(f"b{number}", b, (adapters, each[1], outputs // len(found), rank), x)
    return first, second


def tensor(
    name: str, value: Tensor | None, shape: tuple[int, ...], x: Tensor, *, integers: bool = False
) -> None:
    if value is None:
        return
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(value.shape)}.")
    if value.device != x.device:
        raise ValueError(f"The layer is on {x.device}, but {name} is on {value.device}.")
    if integers and value.is_floating_point():
        raise TypeError(f"{name} must hold integers, got {value.dtype}. Cast it.")
