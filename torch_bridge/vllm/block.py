"""A whole block, with the options of vLLM's functions for its parts."""

import enum
from typing import Any

from torch import Tensor

from torch_bridge.ops.block import BlockCall
from torch_bridge.ops.checks import check_integers, check_optional_tensors, check_tensors
from torch_bridge.ops.layer import Factors, LayerCall
from torch_bridge.vllm.experts import check_expert_count, read_config, read_weights


def moe_block(
    hidden_states: Tensor,
    router_weight: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk: int,
    *,
    shared: tuple[Tensor, Tensor] | None = None,
    shared_gate: Tensor | None = None,
    shared_quant_config: Any = None,
    router_bias: Tensor | None = None,
    renormalize: bool = True,
    scoring_func: str = "softmax",
    num_expert_group: int = 0,
    topk_group: int = 0,
    routed_scaling_factor: float = 1.0,
    e_score_correction_bias: Tensor | None = None,
    is_padding: Tensor | None = None,
    activation: str | enum.Enum = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    quant_config: Any = None,
    lora: Factors | None = None,
    adapter_ids: Tensor | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
    compute: str | None = None,
) -> Tensor:
    """The router's float32 matmul, `grouped_topk`, `fused_experts` and any shared experts.

    The options from `renormalize` to `is_padding` are those of `grouped_topk`, and the later ones
    those of `fused_experts`. A padding token gives zeros.

    Args:
        router_weight: [E, D], of any floating dtype.
        shared: (w1, w2) of experts that every token passes through, with the routed experts'
            activation: [S, 2F', D] and [S, D, F'], or for one expert without the first axis.
        shared_gate: [S, D]. The sigmoid of a token's product with a row weights that expert.
        shared_quant_config: The shared experts' scales and biases, each with a first axis of S.
        router_bias: [E], added to the logits.
    """
    check_tensors(hidden_states=hidden_states, router_weight=router_weight, w1=w1, w2=w2)
    check_optional_tensors(
        shared_gate=shared_gate,
        router_bias=router_bias,
        e_score_correction_bias=e_score_correction_bias,
        is_padding=is_padding,
    )
    check_integers(topk=topk, num_expert_group=num_expert_group, topk_group=topk_group)
    check_expert_count(global_num_experts, w1, expert_map)
    choices = w1.shape[:1] if expert_map is None else expert_map.shape
    if router_weight.shape != (*choices, *hidden_states.shape[-1:]):
        raise ValueError(
            f"router_weight must have shape [E, D] for {choices.numel()} experts and tokens of "
            f"shape {tuple(hidden_states.shape)}, got {tuple(router_weight.shape)}."
        )
    first, second, bias1, bias2, function = read_config(
        quant_config, w1, w2, activation, apply_router_weight_on_input
    )
    common: Any = {"activation": function, "batch_invariant": batch_invariant, "backend": backend}
    grouped = num_expert_group or topk_group
    routed = LayerCall(
        x=hidden_states,
        w1=first,
        w2=second,
        top_k=topk,
        renormalize=renormalize,
        selection_bias=e_score_correction_bias,
        mask=None if is_padding is None else is_padding.logical_not(),
        score=scoring_func,
        groups=num_expert_group if grouped else 1,
        top_groups=topk_group if grouped else 1,
        scale=routed_scaling_factor,
        bias1=bias1,
        bias2=bias2,
        expert_map=expert_map,
        lora=lora,
        adapter_ids=adapter_ids,
        weight_on_input=apply_router_weight_on_input,
        out=out,
        compute=compute,
        **common,
    )
    if shared is None:
        if shared_gate is not None or shared_quant_config is not None:
            raise ValueError("shared_gate and shared_quant_config need shared=(w1, w2).")
        return BlockCall(routed, router_weight, router_bias).run()
    up, down = _stacked(shared, shared_gate)
    first, second, bias1, bias2 = read_weights(shared_quant_config, up, down, function.gate)
    own = LayerCall(hidden_states, first, second, bias1=bias1, bias2=bias2, **common)
    return BlockCall(routed, router_weight, router_bias, own, shared_gate).run()


def _stacked(shared: Any, gate: Tensor | None) -> list[Tensor]:
    """The shared experts' weights, with an axis for the experts."""
    if not isinstance(shared, (tuple, list)) or len(shared) != 2:
        raise TypeError("shared must be a pair (w1, w2). Pass any gate as shared_gate.")
    check_tensors(shared_w1=shared[0], shared_w2=shared[1])
    weights = [weight[None] if weight.ndim == 2 else weight for weight in shared]
    if gate is not None and (gate.ndim != 2 or gate.shape[:1] != weights[1].shape[:1]):
        raise ValueError(
            f"shared_gate must have shape [S, D] for shared weights of shape "
            f"{tuple(weights[1].shape)}, got {tuple(gate.shape)}."
        )
    return weights
