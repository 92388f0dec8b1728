"""The ops under `torch.ops.jmoe`, each declared by the shapes of its results.

They mean what the JAX functions of the same names mean, for one token axis. `activation` is one of
jmoe's names, "swiglu" for `SwiGLU(alpha, beta, limit)`, "swiglu_step", which clamps the gate after
the SiLU, or "situ", which caps the gate softly at `alpha` and the up projection at `beta`.
"""

import torch
from torch import Tensor

from torch_bridge.ops.register import operation

_TOKENS = {"x": 2, "weights": 2, "ids": 2, "logits": 2, "adapter_ids": 1}
_PARAMETERS = "w1", "w2", "bias1", "bias2"
_FACTORS = "a1", "a1_up", "b1", "b1_up", "a2", "b2"


@operation(per_token=_TOKENS, differentiable=("x", "weights", *_PARAMETERS))
def fused_experts(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor,
    ids: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    expert_map: Tensor | None = None,
    layout: str = "out_in",
    gate: str | None = "first",
    activation: str = "silu",
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    weight_on_input: bool = False,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Tensor:
    return x.new_empty(x.shape)


@operation(per_token=_TOKENS, differentiable=("x", "logits", *_PARAMETERS))
def fused_moe(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    logits: Tensor,
    bias1: Tensor | None,
    bias2: Tensor | None,
    expert_map: Tensor | None,
    top_k: int,
    renormalize: bool = True,
    layout: str = "out_in",
    gate: str | None = "first",
    activation: str = "silu",
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    weight_on_input: bool = False,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Tensor:
    return x.new_empty(x.shape)


@operation(per_token=_TOKENS, differentiable=("x", "weights", "logits", *_PARAMETERS, *_FACTORS))
def layer(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor | None = None,
    ids: Tensor | None = None,
    logits: Tensor | None = None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    expert_map: Tensor | None = None,
    scales1: Tensor | None = None,
    zeros1: Tensor | None = None,
    global_scale1: Tensor | None = None,
    input_scale1: Tensor | None = None,
    scales2: Tensor | None = None,
    zeros2: Tensor | None = None,
    global_scale2: Tensor | None = None,
    input_scale2: Tensor | None = None,
    a1: Tensor | None = None,
    a1_up: Tensor | None = None,
    b1: Tensor | None = None,
    b1_up: Tensor | None = None,
    a2: Tensor | None = None,
    b2: Tensor | None = None,
    adapter_ids: Tensor | None = None,
    top_k: int = 0,
    renormalize: bool = True,
    format1: str | None = None,
    format2: str | None = None,
    halves: bool | None = None,
    layout: str = "out_in",
    gate: str | None = "first",
    activation: str = "silu",
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    weight_on_input: bool = False,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Either op above, with quantised weights or adapters. Each argument costs host time."""
    return x.new_empty(x.shape)


@operation(per_token=_TOKENS, differentiable=("x", "weights", "logits", *_PARAMETERS, *_FACTORS))
def master_layer(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor | None = None,
    ids: Tensor | None = None,
    logits: Tensor | None = None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    expert_map: Tensor | None = None,
    a1: Tensor | None = None,
    a1_up: Tensor | None = None,
    b1: Tensor | None = None,
    b1_up: Tensor | None = None,
    a2: Tensor | None = None,
    b2: Tensor | None = None,
    adapter_ids: Tensor | None = None,
    top_k: int = 0,
    renormalize: bool = True,
    compute: str = "bfloat16",
    layout: str = "out_in",
    gate: str | None = "first",
    activation: str = "silu",
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    weight_on_input: bool = False,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`layer` on master weights, which it first rounds as `compute` says."""
    return x.new_empty(x.shape)


@operation(per_token={**_TOKENS, "out": 2, "mask": 1, "x_scales": 2})
def layer_out(
    out: Tensor,
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor | None = None,
    ids: Tensor | None = None,
    logits: Tensor | None = None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    expert_map: Tensor | None = None,
    scales1: Tensor | None = None,
    zeros1: Tensor | None = None,
    global_scale1: Tensor | None = None,
    input_scale1: Tensor | None = None,
    scales2: Tensor | None = None,
    zeros2: Tensor | None = None,
    global_scale2: Tensor | None = None,
    input_scale2: Tensor | None = None,
    a1: Tensor | None = None,
    a1_up: Tensor | None = None,
    b1: Tensor | None = None,
    b1_up: Tensor | None = None,
    a2: Tensor | None = None,
    b2: Tensor | None = None,
    adapter_ids: Tensor | None = None,
    x_scales: Tensor | None = None,
    selection_bias: Tensor | None = None,
    mask: Tensor | None = None,
    score: str = "softmax",
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    top_k: int = 0,
    renormalize: bool = True,
    format1: str | None = None,
    format2: str | None = None,
    halves: bool | None = None,
    layout: str = "out_in",
    gate: str | None = "first",
    activation: str = "silu",
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    weight_on_input: bool = False,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> None:
    """`layer` for serving: it writes to `out`, which may be `x`, and takes any router.

    With `x_scales`, x is in fp8 already, and `out` decides the dtype of the result.
    """


@operation(per_token={"out": 2, "x": 2, "mask": 1})
def block_out(
    out: Tensor,
    x: Tensor,
    router_weight: Tensor,
    w1: Tensor,
    w2: Tensor,
    router_bias: Tensor | None = None,
    selection_bias: Tensor | None = None,
    mask: Tensor | None = None,
    expert_map: Tensor | None = None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    scales1: Tensor | None = None,
    zeros1: Tensor | None = None,
    global_scale1: Tensor | None = None,
    input_scale1: Tensor | None = None,
    scales2: Tensor | None = None,
    zeros2: Tensor | None = None,
    global_scale2: Tensor | None = None,
    input_scale2: Tensor | None = None,
    shared_gate: Tensor | None = None,
    shared_w1: Tensor | None = None,
    shared_w2: Tensor | None = None,
    shared_bias1: Tensor | None = None,
    shared_bias2: Tensor | None = None,
    shared_scales1: Tensor | None = None,
    shared_zeros1: Tensor | None = None,
    shared_global_scale1: Tensor | None = None,
    shared_input_scale1: Tensor | None = None,
    shared_scales2: Tensor | None = None,
    shared_zeros2: Tensor | None = None,
    shared_global_scale2: Tensor | None = None,
    shared_input_scale2: Tensor | None = None,
    score: str = "softmax",
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    top_k: int = 0,
    renormalize: bool = True,
    shared_format1: str | None = None,
    shared_format2: str | None = None,
    shared_halves: bool | None = None,
    shared_layout: str = "out_in",
    format1: str | None = None,
    format2: str | None = None,
    halves: bool | None = None,
    layout: str = "out_in",
    gate: str | None = "first",
    activation: str = "silu",
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    weight_on_input: bool = False,
    backend: str | None = None,
) -> None:
    """`jmoe.Layer` for serving. The shared experts have the routed ones' gate and activation."""


@operation(per_token={"x": 2})
def router_logits(
    x: Tensor,
    router_weight: Tensor,
    router_bias: Tensor | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Tensor:
    """The float32 `x @ router_weight.T + router_bias`. Its gradient is in block.py."""
    return x.new_empty(x.shape[0], router_weight.shape[0], dtype=torch.float32)


@operation(per_token={})
def batched_out(
    out: Tensor,
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    counts: Tensor,
    x_scales: Tensor | None = None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    scales1: Tensor | None = None,
    zeros1: Tensor | None = None,
    global_scale1: Tensor | None = None,
    input_scale1: Tensor | None = None,
    scales2: Tensor | None = None,
    zeros2: Tensor | None = None,
    global_scale2: Tensor | None = None,
    input_scale2: Tensor | None = None,
    format1: str | None = None,
    format2: str | None = None,
    halves: bool | None = None,
    layout: str = "out_in",
    gate: str | None = "first",
    activation: str = "silu",
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    weight_on_input: bool = False,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> None:
    """Runs expert e on the first `counts[e]` rows of `x[e]`. It is compiled for x's exact shape."""


@operation(per_token={"logits": 2, "mask": 1}, differentiable=("logits",))
def route(
    logits: Tensor,
    selection_bias: Tensor | None,
    mask: Tensor | None,
    top_k: int,
    renormalize: bool = True,
    score: str = "softmax",
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


@operation(per_token={"lhs": 2}, differentiable=("lhs", "rhs"))
def grouped_matmul(
    lhs: Tensor, rhs: Tensor, ends: Tensor, layout: str = "in_out", backend: str | None = None
) -> Tensor:
    return lhs.new_empty(lhs.shape[0], rhs.shape[2 if layout == "in_out" else 1])


@operation(per_token={"lhs": 2})
def grouped_matmul_float32(
    lhs: Tensor, rhs: Tensor, ends: Tensor, layout: str = "in_out", backend: str | None = None
) -> Tensor:
    """`grouped_matmul` without the rounding of its result. Its gradient is in matmul.py."""
    outputs = rhs.shape[2 if layout == "in_out" else 1]
    return lhs.new_empty(lhs.shape[0], outputs, dtype=torch.float32)


@operation(per_token={"lhs": 2, "rhs": 2})
def grouped_outer(lhs: Tensor, rhs: Tensor, ends: Tensor, backend: str | None = None) -> Tensor:
    """`lhs[group].T @ rhs[group]` for each group of rows. Its gradient is in matmul.py."""
    return lhs.new_empty(ends.shape[0], lhs.shape[1], rhs.shape[1])


@operation(per_token={"ids": 2})
def align_blocks(
    ids: Tensor,
    expert_map: Tensor | None,
    block: int,
    experts: int,
    whole_blocks: bool = False,
    drop_foreign: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The pairs sorted into blocks, each block's expert, the length in use, and the live pairs."""
    pairs = ids.numel()
    length = pairs + experts * (block - 1)
    if whole_blocks:
        length = (length + block - 1) // block * block
    length = torch.sym_min(length, pairs * block)
    sorted_pairs, block_experts, used, live_pairs = (
        ids.new_empty(shape, dtype=torch.int32)
        for shape in ((length,), ((length + block - 1) // block,), (1,), (pairs, 1))
    )
    return sorted_pairs, block_experts, used, live_pairs
