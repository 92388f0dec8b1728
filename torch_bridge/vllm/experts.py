"""The layer, and the reading of vLLM's activation and config objects."""

import enum
from typing import Any

from torch import Tensor

from torch_bridge.ops.checks import check_integers, check_optional_tensors, check_tensors
from torch_bridge.ops.layer import Activation, Factors, LayerCall, Weight
from torch_bridge.vllm import quantization

_ACTIVATIONS = {
    **{name: Activation("first", name) for name in ("silu", "gelu", "gelu_tanh", "relu2")},
    **{f"{name}_no_mul": Activation(None, name) for name in ("silu", "gelu", "gelu_tanh", "relu2")},
    "gelu_pytorch_tanh": Activation("first", "gelu_tanh"),
    "swigluoai": Activation("interleaved", "swiglu", 1.702, 1.0, 7.0),
    "swigluoai_uninterleave": Activation("first", "swiglu"),
    "swiglustep": Activation("first", "swiglu_step", limit=7.0),
}
_CONSTANTS = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit")
_FIELDS = ("w1_bias", "w2_bias", *_CONSTANTS, *quantization.FIELDS)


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
    lora: Factors | None = None,
    adapter_ids: Tensor | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
    x_scales: Tensor | None = None,
    compute: str | None = None,
) -> Tensor:
    """Runs each row of `hidden_states` [T, D] through its experts and sums the weighted results.

    Args:
        hidden_states: The tokens, in the dtype of weights that are not quantised.
        w1: [E, 2F, D], gate rows first, or [E, F, D] for an activation without a gate.
        w2: [E, D, F].
        topk_weights: [T, K].
        topk_ids: [T, K], of any integer dtype. One that is out of range adds nothing.
        activation: vLLM's `MoEActivation`, or its value.
        apply_router_weight_on_input: Whether the weight multiplies the expert's input.
        global_num_experts: The length of `expert_map`, or -1.
        expert_map: Each global id's index in the weights, or -1 if it is elsewhere.
        quant_config: vLLM's `FusedMoEQuantConfig`, or any object with those of its attributes
            that are needed. It carries the scales, the biases and the activation's constants.
        lora: (a1, b1, a2, b2), as `jmoe.LoRA` takes them.
        adapter_ids: [T], each token's adapter or -1 for none. By default all take adapter 0.
        batch_invariant: Whether a token's bits must not depend on the rest of the batch.
        backend: "pallas", "interpret" or "xla". None takes Pallas where it can.
        out: Receives the result and is returned. It may be `hidden_states` itself. As with torch's
            own functions, such a call has no gradient.
        x_scales: Float32 [T, ceil(D / 128)], [T, 1], [T] or one number, for tokens that are in
            e4m3 already. The result is then in bfloat16 or in `out`'s dtype, and has no gradient.
        compute: "bfloat16", "float16" or a format's name. The weights are then masters, which each
            call rounds to that, and whose gradients pass straight through the rounding.
    """
    check_tensors(
        hidden_states=hidden_states, w1=w1, w2=w2, topk_weights=topk_weights, topk_ids=topk_ids
    )
    check_expert_count(global_num_experts, w1, expert_map)
    first, second, bias1, bias2, function = read_config(
        quant_config, w1, w2, activation, apply_router_weight_on_input
    )
    return LayerCall(
        x=hidden_states,
        w1=first,
        w2=second,
        weights=topk_weights,
        ids=topk_ids,
        bias1=bias1,
        bias2=bias2,
        expert_map=expert_map,
        lora=lora,
        adapter_ids=adapter_ids,
        activation=function,
        weight_on_input=apply_router_weight_on_input,
        batch_invariant=batch_invariant,
        backend=backend,
        out=out,
        x_scales=x_scales,
        compute=compute,
    ).run()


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
    lora: Factors | None = None,
    adapter_ids: Tensor | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
    x_scales: Tensor | None = None,
    compute: str | None = None,
) -> Tensor:
    """`fused_topk` on the logits `gating_output` [T, E], then `fused_experts`, in one op."""
    check_tensors(hidden_states=hidden_states, w1=w1, w2=w2, gating_output=gating_output)
    check_integers(topk=topk)
    check_expert_count(global_num_experts, w1, expert_map)
    first, second, bias1, bias2, function = read_config(
        quant_config, w1, w2, activation, apply_router_weight_on_input
    )
    return LayerCall(
        x=hidden_states,
        w1=first,
        w2=second,
        logits=gating_output,
        top_k=topk,
        renormalize=renormalize,
        bias1=bias1,
        bias2=bias2,
        expert_map=expert_map,
        lora=lora,
        adapter_ids=adapter_ids,
        activation=function,
        weight_on_input=apply_router_weight_on_input,
        batch_invariant=batch_invariant,
        backend=backend,
        out=out,
        x_scales=x_scales,
        compute=compute,
    ).run()


def batched_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    counts: Tensor,
    *,
    activation: str | enum.Enum = "silu",
    quant_config: Any = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
    x_scales: Tensor | None = None,
) -> Tensor:
    """Runs expert e on the first `counts[e]` rows of `hidden_states[e]`, which is [E, M, D].

    The result is [E, M, D], unweighted, and has no gradient. Rows past the counts may hold anything
    and are unspecified in the result. The options are those of `fused_experts`, with [E, M] in
    place of [T] in `x_scales`.
    """
    check_tensors(hidden_states=hidden_states, w1=w1, w2=w2, counts=counts)
    first, second, bias1, bias2, function = read_config(
        quant_config, w1, w2, activation, weight_on_input=False
    )
    return LayerCall(
        x=hidden_states,
        w1=first,
        w2=second,
        counts=counts,
        bias1=bias1,
        bias2=bias2,
        activation=function,
        batch_invariant=batch_invariant,
        backend=backend,
        out=out,
        x_scales=x_scales,
    ).run()


def read_config(
    config: Any, w1: Tensor, w2: Tensor, activation: str | enum.Enum, weight_on_input: bool
) -> tuple[Tensor | Weight, Tensor | Weight, Tensor | None, Tensor | None, Activation]:
    """Returns both weights with any scales, both biases, and the activation."""
    name = activation if isinstance(activation, str) else getattr(activation, "value", None)
    if name not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {tuple(_ACTIVATIONS)}, got {activation!r}.")
    if config is None and name != "swigluoai_uninterleave":
        return w1, w2, None, None, _ACTIVATIONS[name]
    first, second, bias1, bias2 = read_weights(config, w1, w2, _ACTIVATIONS[name].gate)
    if weight_on_input and bias1 is not None:
        raise ValueError(
            "apply_router_weight_on_input with w1_bias is not supported: vLLM's function scales "
            "that bias and its layer does not. For the layer's meaning, call "
            "torch.ops.jmoe.fused_experts with weight_on_input=True."
        )
    function = activation_of(name, *(getattr(config, field, None) for field in _CONSTANTS))
    return first, second, bias1, bias2, function


def read_weights(
    config: Any, w1: Tensor, w2: Tensor, gate: str | None
) -> tuple[Tensor | Weight, Tensor | Weight, Tensor | None, Tensor | None]:
    """Returns both weights with any scales, and both biases."""
    if config is None:
        return w1, w2, None, None
    if not any(hasattr(config, field) for field in _FIELDS):
        raise TypeError(
            "quant_config must be vLLM's FusedMoEQuantConfig or have its attributes, got "
            f"{type(config).__name__}."
        )
    bias1, bias2 = getattr(config, "w1_bias", None), getattr(config, "w2_bias", None)
    check_optional_tensors(w1_bias=bias1, w2_bias=bias2)
    first, second = quantization.read(config, w1, w2, gate)
    return first, second, bias1, bias2


def activation_of(
    name: str, alpha: float | None = None, beta: float | None = None, limit: float | None = None
) -> Activation:
    """Describes one of vLLM's activations, with any constants that replace its own."""
    function = _ACTIVATIONS[name]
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


def check_expert_count(count: int, w1: Tensor, expert_map: Tensor | None) -> None:
    if expert_map is not None:
        check_tensors(expert_map=expert_map)
    if count == -1:
        return
    owner, actual = ("w1", w1.shape[0]) if expert_map is None else ("expert_map", len(expert_map))
    # Shared experts that are fused in follow the routed ones, and vLLM does not count them.
    if not 0 < count <= actual:
        raise ValueError(
            f"global_num_experts is {count}, but {owner} covers {actual} experts. To run a share "
            "of the experts, pass an expert_map with an entry for each global one."
        )
