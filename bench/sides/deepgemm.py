"""DeepGEMM's contiguous and masked grouped GEMMs, with the kernels that vLLM puts around them."""

import math
import os
from functools import partial
from pathlib import Path

import deep_gemm
import torch
from torch import Tensor

from bench.formats import BLOCK, Quantized
from bench.models import Model
from bench.sides import Layer, vllm_ops
from bench.workloads import Case

TOOLKIT = Path("/usr/local/cuda")


def layer(model: Model, height: int, by_ends: bool, case: Case) -> Tensor:
    """Groups start at multiples of `height`. The GEMMs get their ends, or each row's expert."""
    around, x = vllm_ops.packed("around_deep_gemm"), case.x
    deep_gemm.set_mk_alignment_for_contiguous_layout(height)
    weights, ids = vllm_ops.route(case.logits, model.top_k)
    if model.fp8:
        tokens = vllm_ops.to_fp8(x, BLOCK)
    else:  # vLLM has no bf16 form of this layer, so its permutation copies scales that go unread.
        tokens = x, x.new_empty(len(x), model.width // BLOCK, dtype=torch.float32)
    rows, scales, groups, places, height = around.deepgemm_moe_permute(
        *tokens, ids, model.local_experts, case.expert_map, None, use_psum_layout=by_ends
    )
    pre, y = (x.new_empty(len(rows), w.shape[1]) for w in (case.w1, case.w2))
    if case.quantized:
        w1, w2 = ((w.values, w.scales) for w in case.quantized)
        gemm = partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, disable_ue8m0_cast=True)
        live = {"expert_ends": groups, "expert_alignment": height} if by_ends else {}
        gemm((rows, scales), w1, pre, groups, use_psum_layout=by_ends)
        hidden = around.silu_mul_per_token_group_quant_fp8_colmajor(pre, use_ue8m0=False, **live)
        gemm(hidden, w2, y, groups, use_psum_layout=by_ends)
    else:
        gemm = partial(deep_gemm.m_grouped_bf16_gemm_nt_contiguous, use_psum_layout=by_ends)
        gemm(rows, case.w1, pre, groups)
        gemm(vllm_ops.swiglu(pre), case.w2, y, groups)
    out = torch.empty_like(x)
    around.deepgemm_unpermute_and_reduce(y, ids, weights, places, case.expert_map, out)
    return out


def masked(
    rows: tuple[Tensor, Tensor], w1: Quantized, w2: Quantized, counts: Tensor, mean_count: int
) -> Tensor:
    """The layer on the first `counts` of each expert's fp8 rows, which come with their scales."""
    experts, padding, _ = rows[0].shape

    def gemm(lhs: tuple[Tensor, Tensor], w: Quantized) -> Tensor:
        out = w.values.new_empty(experts, padding, w.values.shape[1], dtype=torch.bfloat16)
        hint = min(padding, math.ceil(mean_count / 16) * 16)
        deep_gemm.m_grouped_fp8_gemm_nt_masked(
            lhs, (w.values, w.scales), out, counts, hint, disable_ue8m0_cast=True
        )
        return out

    pre, width = gemm(rows, w1), w2.values.shape[2]
    hidden = w2.values.new_empty(experts, padding, width)
    scales = w2.scales.new_zeros(experts, width // BLOCK, padding).mT
    torch.ops._C.persistent_masked_m_silu_mul_quant(pre, counts, hidden, scales, False, None)
    return gemm((hidden, scales), w2)


def set_up() -> None:
    vllm_ops.library()
    if TOOLKIT.is_dir():  # DeepGEMM compiles each kernel with nvcc at its first call.
        os.environ.setdefault("CUDA_HOME", str(TOOLKIT))
    deep_gemm.set_pdl(True)


def variants(model: Model, tokens: int) -> dict[str, Layer]:
    """vLLM's own setting, then lower tiles for few rows, and the other layout for many."""
    set_up()
    found: dict[str, Layer] = {"128, by ends": partial(layer, model, 128, True)}
    if tokens <= 1024:
        found["64, by ends"] = partial(layer, model, 64, True)
    if tokens >= 1024 and model.fp8:
        found["128, by rows"] = partial(layer, model, 128, False)
    return found
