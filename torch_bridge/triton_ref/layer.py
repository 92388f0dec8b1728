"""The layer, step by step: align, multiply, activate, multiply, combine. It has no gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from torch_bridge.triton_ref import checks, configs, kernels


def _gated(function: Callable[[Tensor], Tensor], pre: Tensor) -> Tensor:
    gate, up = pre.chunk(2, dim=-1)
    return function(gate) * up


def _swiglu_oai(pre: Tensor) -> Tensor:
    gate, up = pre[:, 0::2].clamp(max=7), pre[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda pre: pre.relu().square(),
}
# By vLLM's names.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: partial(_gated, function) for name, function in _UNARY.items()},
    **{f"{name}_no_mul": function for name, function in _UNARY.items()},
    "gelu_pytorch_tanh": partial(_gated, _UNARY["gelu_tanh"]),
    "swigluoai": _swiglu_oai,
}


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool = True,
    **options: Any,
) -> Tensor:
    """Softmax top-k routing, with ties to the lowest id, then `fused_experts` with `options`."""
    expert_map = options.get("expert_map")
    checks.logits(gating_output, topk, len(w1 if expert_map is None else expert_map))
    logits = gating_output.float()
    keys = torch.where(logits.isnan(), -torch.inf, logits)
    ids = keys.argsort(dim=-1, descending=True, stable=True)[:, :topk]
    weights = logits.gather(1, ids).softmax(1) if renormalize else logits.softmax(1).gather(1, ids)
    return fused_experts(hidden_states, w1, w2, weights, ids, **options)


@torch.no_grad()
def fused_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    quant_config: Any = None,
) -> Tensor:
    """vLLM's `fused_experts` for plain weights w1 [E, 2F, D] and w2 [E, D, F].

    `activation` is a name or vLLM's enum. `quant_config` may bring `w1_bias` and `w2_bias`.
    """
    name = checks.activation(activation, ACTIVATIONS)
    bias1, bias2 = checks.biases(quant_config, apply_router_weight_on_input)
    x, gated = hidden_states, not name.endswith("_no_mul")
    checks.operands(x, w1, w2, topk_weights, topk_ids, bias1, bias2, expert_map, gated=gated)
    checks.expert_count(global_num_experts, len(w1 if expert_map is None else expert_map))
    if not len(x):
        return torch.empty_like(x)

    up_config, down_config = configs.find(w2, len(x))
    if x.dtype == torch.bfloat16 and not x.is_cuda:  # The interpreter gets bf16 wrong.
        x, w1, w2 = x.float(), w1.float(), w2.float()
    pair_experts = local_experts(topk_ids, len(w1), expert_map).flatten()
    weights = topk_weights.float().contiguous()
    before, after = (weights, None) if apply_router_weight_on_input else (None, weights)

    pre = grouped_gemm(x, w1, before, bias1, pair_experts, up_config)
    y = grouped_gemm(ACTIVATIONS[name](pre).to(x.dtype), w2, None, bias2, pair_experts, down_config)
    return combine(y, after, pair_experts, len(w1), len(x)).to(hidden_states.dtype)


def local_experts(ids: Tensor, experts: int, expert_map: Tensor | None) -> Tensor:
    """Each id's index in the weights, or `experts` if it has none."""
    ids = ids.long().contiguous()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map.long()[ids * known], -1)
    return torch.where((ids >= 0) & (ids < experts), ids, experts)


def align(pair_experts: Tensor, experts: int, block: int) -> tuple[Tensor, Tensor]:
    """The pairs in blocks of one expert each, and that expert, or `experts` for an unused block."""
    sorted_experts, sorted_pairs = pair_experts.sort(stable=True)
    count_to = partial(torch.arange, device=pair_experts.device)
    first_pairs = torch.searchsorted(sorted_experts, count_to(experts + 1))
    block_counts = (first_pairs.diff() + block - 1) // block
    block_ends = block_counts.cumsum(0)
    # The counts stay on the device, so there is room for every expert to end in a part block.
    blocks = min(len(pair_experts), len(pair_experts) // block + experts)
    block_experts = torch.searchsorted(block_ends, count_to(blocks), right=True)
    block_pairs = sorted_pairs.new_empty(blocks, block)
    runs = (sorted_pairs, first_pairs, block_ends - block_counts)
    kernels.align((blocks,), block_pairs, block_experts, *runs, experts, block)
    return block_pairs, block_experts


def grouped_gemm(
    lhs: Tensor,
    w: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    pair_experts: Tensor,
    config: configs.Config,
) -> Tensor:
    """A float32 row for each pair, unwritten if it has no expert. lhs has tokens or pairs."""
    (experts, outputs, _), pairs = w.shape, len(pair_experts)
    block_pairs, block_experts = align(pair_experts, experts, config["BLOCK_SIZE_M"])
    out, blocks = lhs.new_empty(pairs, outputs, dtype=torch.float32), len(block_experts)
    operands = (lhs.contiguous(), w.contiguous(), scales, bias, block_pairs, block_experts)
    grid = (blocks * cdiv(outputs, config["BLOCK_SIZE_N"]),)
    kernels.grouped_gemm(grid, out, *operands, blocks, *w.shape, pairs // len(lhs), **config)
    return out


def combine(
    y: Tensor, weights: Tensor | None, pair_experts: Tensor, experts: int, tokens: int
) -> Tensor:
    width, top_k, tile = y.shape[1], len(y) // tokens, (16, 128)
    out, grid = y.new_empty(tokens, width), (cdiv(tokens, tile[0]), cdiv(width, tile[1]))
    kernels.combine(grid, out, y, weights, pair_experts, tokens, experts, width, top_k, *tile)
    return out
