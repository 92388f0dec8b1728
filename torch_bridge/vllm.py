"""vLLM's MoE functions, by its names, parameters and defaults. vLLM itself is not imported."""

import enum
from typing import Any

import torch
from torch import Tensor

from torch_bridge import ops
from torch_bridge.layers import Activation, check_tensors, prepare

_ACTIVATIONS = {
    **{name: Activation("first", name) for name in ("silu", "gelu", "gelu_tanh", "relu2")},
    **{f"{name}_no_mul": Activation(None, name) for name in ("silu", "gelu", "gelu_tanh", "relu2")},
    "gelu_pytorch_tanh": Activation("first", "gelu_tanh"),
    "swigluoai": Activation("interleaved", "swiglu", 1.702, 1.0, 7.0),
    "swigluoai_uninterleave": Activation("first", "swiglu"),
    "swiglustep": Activation("first", "swiglu_step", limit=7.0),
}
# A config is quantised if any of these is set.
_QUANTISATION = (
    *("quant_dtype", "weight_quant_dtype", "ocp_mx_scheme", "block_shape"),
    *("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"),
    *("per_act_token_quant", "per_out_ch_quant", "g1_alphas", "g2_alphas"),
    *("w1_scale", "w2_scale", "w1_zp", "w2_zp", "a1_scale", "a2_scale"),
)
_CONSTANTS = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit")
_FIELDS = ("w1_bias", "w2_bias", *_CONSTANTS, *_QUANTISATION)
_INDEX_TYPES = (torch.int32, torch.uint32, torch.int64)
_IMAGE_SENTINELS = 5


def fused_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str | enum.Enum = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    quant_config: Any = None,
    *,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Runs each row of `hidden_states` [T, D] through its experts and sums the weighted results.

    Args:
        hidden_states: The tokens, in the weights' dtype.
        w1: [E, 2F, D], gate rows first, or [E, F, D] for an activation without a gate.
        w2: [E, D, F].
        topk_weights: [T, K].
        topk_ids: [T, K], of any integer dtype. One that is out of range adds nothing.
        activation: vLLM's `MoEActivation`, or its value.
        apply_router_weight_on_input: Whether the weight multiplies the expert's input.
        global_num_experts: The length of `expert_map`, or -1.
        expert_map: Each global id's index in the weights, or -1 if it is elsewhere.
        quant_config: vLLM's `FusedMoEQuantConfig`, or any object with those of its attributes
            that are needed. It carries the biases and the activation's constants.
        batch_invariant: Whether a token's bits must not depend on the rest of the batch.
        backend: "pallas", "interpret" or "xla". None takes Pallas where it can.
    """
    check_tensors(
        hidden_states=hidden_states, w1=w1, w2=w2, topk_weights=topk_weights, topk_ids=topk_ids
    )
    _check_expert_count(global_num_experts, w1, expert_map)
    biases, function = _read_config(quant_config, activation, apply_router_weight_on_input)
    layout, x, weights = prepare("out_in", hidden_states, w1, w2)
    options = layout, *function, apply_router_weight_on_input, batch_invariant, backend
    return ops.fused_experts(x, *weights, topk_weights, topk_ids, *biases, expert_map, *options)


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool = True,
    *,
    activation: str | enum.Enum = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    quant_config: Any = None,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`fused_topk` on the logits `gating_output` [T, E], then `fused_experts`, in one op."""
    check_tensors(hidden_states=hidden_states, w1=w1, w2=w2, gating_output=gating_output)
    _check_expert_count(global_num_experts, w1, expert_map)
    biases, function = _read_config(quant_config, activation, apply_router_weight_on_input)
    layout, x, weights = prepare("out_in", hidden_states, w1, w2)
    options = layout, *function, apply_router_weight_on_input, batch_invariant, backend
    return ops.fused_moe(
        x, *weights, gating_output, *biases, expert_map, topk, renormalize, *options
    )


def fused_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    indices_type: torch.dtype | None = None,
    scoring_func: str = "softmax",
) -> tuple[Tensor, Tensor, Tensor]:
    """Float32 weights, ids, and `k * T + t` for choice k of token t; each is [T, K]."""
    _check_routing(hidden_states, gating_output, scoring_func, ("softmax", "sigmoid"))
    weights, ids = _route(gating_output, None, topk, renormalize, scoring_func, 1.0)
    numbers = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device)
    return weights, _as_indices(ids, indices_type), numbers.view(topk, len(ids)).T.contiguous()


def fused_topk_bias(
    hidden_states: Tensor,
    gating_output: Tensor,
    scoring_func: str,
    e_score_correction_bias: Tensor | None,
    topk: int,
    renormalize: bool,
    indices_type: torch.dtype | None = None,
    input_tokens: Tensor | None = None,
    hash_indices_table: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    bias_vl: Tensor | None = None,
    image_sentinel_lo: int = 0,
) -> tuple[Tensor, Tensor]:
    """Weights and ids, chosen by score plus bias and weighted by the score alone.

    With `hash_indices_table` [vocabulary, K] the ids are its rows at `input_tokens`. Tokens among
    the five from a positive `image_sentinel_lo` choose by `bias_vl` instead of either.
    """
    scores = "softmax", "sigmoid", "sqrtsoftplus"
    _check_routing(hidden_states, gating_output, scoring_func, scores)
    router = topk, renormalize, scoring_func, routed_scaling_factor
    if hash_indices_table is None and bias_vl is None:
        weights, ids = _route(gating_output, e_score_correction_bias, *router)
        return weights, _as_indices(ids, indices_type)
    if scoring_func != "sqrtsoftplus":
        raise ValueError(
            f'hash_indices_table and bias_vl need "sqrtsoftplus" scores, got {scoring_func!r}.'
        )
    if input_tokens is None or input_tokens.shape != gating_output.shape[:1]:
        raise ValueError("hash_indices_table and bias_vl need input_tokens, one for each token.")
    tokens, image = input_tokens.long(), None
    if bias_vl is not None and image_sentinel_lo > 0:
        image = (tokens >= image_sentinel_lo) & (tokens < image_sentinel_lo + _IMAGE_SENTINELS)
        tokens = tokens.masked_fill(image, 0)
    if hash_indices_table is None:
        weights, ids = _route(gating_output, e_score_correction_bias, *router)
    else:
        weights, ids = _route_by_table(gating_output, hash_indices_table, tokens, *router)
    if image is not None:
        image_weights, image_ids = _route(gating_output, bias_vl, *router)
        weights = torch.where(image[:, None], image_weights, weights)
        ids = torch.where(image[:, None], image_ids, ids)
    return weights, _as_indices(ids, indices_type)


def grouped_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 0,
    topk_group: int = 0,
    scoring_func: str = "softmax",
    routed_scaling_factor: float = 1.0,
    e_score_correction_bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Float32 weights and int32 ids, from the best `topk_group` of the groups of experts.

    With both counts 0 there are no groups. A padding token gets weights of 0 and ids of -1.
    """
    _check_routing(hidden_states, gating_output, scoring_func, ("softmax", "sigmoid"))
    groups = (num_expert_group, topk_group) if num_expert_group or topk_group else (1, 1)
    mask = None if is_padding is None else is_padding.logical_not()
    options = topk, renormalize, scoring_func, *groups, routed_scaling_factor, None
    return ops.route(gating_output, e_score_correction_bias, mask, *options)


def moe_align_block_size(
    topk_ids: Tensor,
    block_size: int,
    num_experts: int,
    expert_map: Tensor | None = None,
    pad_sorted_ids: bool = False,
    ignore_invalid_experts: bool = False,
    return_scatter_idx: bool = False,
) -> tuple[Tensor, ...]:
    """Sorts the pairs `t * K + k` by expert, and pads each expert's to whole blocks with `T * K`.

    Returns the sorted pairs, each block's expert, the padded length, and on request each pair's
    own number or -1 if it was dropped. The sort is stable. Unused blocks have expert -1, as do
    those of experts that `expert_map` puts elsewhere, unless `ignore_invalid_experts` drops them.
    """
    check_tensors(topk_ids=topk_ids)
    if block_size < 1:
        raise ValueError(f"block_size must be at least 1, got {block_size}.")
    if return_scatter_idx and expert_map is not None and not ignore_invalid_experts:
        raise ValueError("return_scatter_idx with an expert_map needs ignore_invalid_experts=True.")
    ids = topk_ids if topk_ids.ndim == 2 else topk_ids.reshape(topk_ids.numel(), 1)
    options = block_size, num_experts, pad_sorted_ids, ignore_invalid_experts, None
    results = ops.align_blocks(ids, expert_map, *options)
    return results if return_scatter_idx else results[:3]


def _read_config(
    config: Any, activation: str | enum.Enum, weight_on_input: bool
) -> tuple[tuple[Tensor | None, Tensor | None], Activation]:
    name = activation if isinstance(activation, str) else getattr(activation, "value", None)
    if name not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {tuple(_ACTIVATIONS)}, got {activation!r}.")
    if config is None and name != "swigluoai_uninterleave":
        return (None, None), _ACTIVATIONS[name]
    if config is not None and not any(hasattr(config, field) for field in _FIELDS):
        raise TypeError(
            "quant_config must be vLLM's FusedMoEQuantConfig or have its attributes, got "
            f"{type(config).__name__}."
        )
    for field in _QUANTISATION:
        value = getattr(config, field, None)
        if value is not None and value is not False:
            raise ValueError(
                f"Quantised experts are not supported, but quant_config.{field} is set. "
                "Dequantise the weights."
            )
    biases = getattr(config, "w1_bias", None), getattr(config, "w2_bias", None)
    if weight_on_input and biases[0] is not None:
        raise ValueError(
            "apply_router_weight_on_input with w1_bias is not supported: vLLM's function scales "
            "that bias and its layer does not. For the layer's meaning, call "
            "torch.ops.jmoe.fused_experts with weight_on_input=True."
        )
    return biases, _with_constants(name, config)


def _with_constants(name: str, config: Any) -> Activation:
    function = _ACTIVATIONS[name]
    alpha, beta, limit = (getattr(config, field, None) for field in _CONSTANTS)
    if limit is None and name == "swigluoai_uninterleave":
        raise ValueError(f"{name!r} needs a limit. Give it as quant_config.gemm1_clamp_limit.")
    # The op refuses a constant that its activation does not take.
    return Activation(
        function.gate,
        "swiglu" if name == "silu" and limit is not None else function.name,
        function.alpha if alpha is None else alpha,
        function.beta if beta is None else beta,
        function.limit if limit is None else limit,
    )


def _check_expert_count(count: int, w1: Tensor, expert_map: Tensor | None) -> None:
    if count == -1:
        return
    owner, actual = ("w1", w1.shape[0]) if expert_map is None else ("expert_map", len(expert_map))
    if count != actual:
        raise ValueError(
            f"global_num_experts is {count}, but {owner} covers {actual} experts. To run a share "
            "of the experts, pass an expert_map with an entry for each global one."
        )


def _check_routing(x: Tensor, logits: Tensor, score: str, scores: tuple[str, ...]) -> None:
    check_tensors(hidden_states=x, gating_output=logits)
    if score not in scores:
        raise ValueError(f"scoring_func must be one of {scores}, got {score!r}.")
    if x.shape[:1] != logits.shape[:1]:
        raise ValueError(
            f"hidden_states has shape {tuple(x.shape)} and gating_output {tuple(logits.shape)}, "
            "but they must hold the same number of tokens."
        )


def _route(
    logits: Tensor, bias: Tensor | None, top_k: int, renormalize: bool, score: str, scale: float
) -> tuple[Tensor, Tensor]:
    return ops.route(logits, bias, None, top_k, renormalize, score, 1, 1, scale, None)


def _route_by_table(
    logits: Tensor, table: Tensor, tokens: Tensor, top_k: int, *router: Any
) -> tuple[Tensor, Tensor]:
    if table.shape[1:] != (top_k,):
        raise ValueError(
            f"hash_indices_table must have shape [vocabulary, {top_k}], got {tuple(table.shape)}."
        )
    ids = table[tokens].long()
    # The score is elementwise, so routing among the chosen logits alone gives their weights.
    weights, places = _route(logits.gather(1, ids), None, top_k, *router)
    return torch.zeros_like(weights).scatter(1, places.long(), weights), ids.int()


def _as_indices(ids: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is not None and dtype not in _INDEX_TYPES:
        raise TypeError(f"indices_type must be one of {_INDEX_TYPES} or None, got {dtype}.")
    return ids if dtype is None else ids.to(dtype)
