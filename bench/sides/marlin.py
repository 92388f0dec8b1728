"""vLLM's launch sequence for Marlin, a CUDA kernel for 4-bit weights."""

import functools

import torch
from torch import Tensor

from bench.formats import Quantized
from bench.models import Model
from bench.sides import Layer, vllm_ops
from bench.trim.vllm import MARLIN_TYPES
from bench.workloads import Case, repacked

BLOCKS = (8, 16, 32, 48, 64)  # The heights of its tiles.


def repack(w: Quantized) -> Quantized:
    """In tiles of 16 inputs by 64 outputs, each in the order in which a warp's threads read it."""
    experts, outputs, pairs = w.values.shape
    codes = torch.stack([w.values & 15, w.values >> 4], dim=-1)
    # Outputs as (tile, block of 16, half, row), then inputs as (tile, half, thread, parity).
    codes = codes.view(experts, outputs // 64, 4, 2, 8, pairs // 8, 2, 4, 2)
    low, high = codes.permute(0, 5, 1, 4, 7, 2, 8, 3, 6).unbind(-1)
    values = (low | high << 4).reshape(experts, pairs // 8, -1).view(torch.int32)

    scales = w.scales.view(torch.uint8) if w.format == "mxfp4" else w.scales.bfloat16()
    scales = scales.mT.reshape(-1, 8, 8).mT
    if w.format != "int4":
        scales = scales.reshape(-1, 2, 2).mT
    scales, global_scale = scales.reshape(experts, -1, outputs).contiguous(), w.global_scale
    if w.format == "mxfp4":
        scales = scales.view(torch.float8_e8m0fnu)
    if global_scale is not None:
        # Marlin keeps a float16's five exponent and first three mantissa bits, of the scale times
        # 2^7. The global scale undoes that, and gives the codes their exponent bias.
        scales = ((scales * 2**7).half().view(torch.int16) >> 7).to(torch.uint8)
        scales, global_scale = scales.view(torch.float8_e4m3fn), global_scale * 2.0 ** (126 - 7)
    return w._replace(values=values, scales=scales, global_scale=global_scale)


def prepare(cases: list[Case]) -> list[Case]:
    """As vLLM does when it loads a model."""
    return repacked(cases, lambda case: {"packed": [repack(w) for w in case.quantized or ()]})


def layer(model: Model, block: int, case: Case) -> Tensor:
    (weights, ids), locks = vllm_ops.route(case.logits, model.top_k), vllm_ops.locks()
    plan = vllm_ops.align(ids, model.experts, block, None, may_skip=False)

    def gemm(rows: Tensor, w: Quantized, *, down: bool) -> Tensor:
        out = rows.new_empty(ids.numel(), w.scales.shape[2])
        return torch.ops._moe_C.moe_wna16_marlin_gemm(
            *(rows, out, w.values, None, w.scales, w.global_scale, None, locks, *plan, weights),
            *(block, 1 if down else model.top_k, down, MARLIN_TYPES[model.format]),
            *(len(rows), out.shape[1], rows.shape[1]),
            *(False, True, False, -1, -1, -1),  # Sums in float32, and tiles of its own choice.
        )

    w1, w2 = case.packed
    y = gemm(vllm_ops.swiglu(gemm(case.x, w1, down=False)), w2, down=True)
    return vllm_ops.combine(y.unflatten(0, ids.shape), ids, None)


def variants(model: Model, tokens: int) -> dict[str, Layer]:
    """The height that vLLM picks, and those next to it."""
    vllm_ops.library()
    load = tokens * model.top_k / model.experts
    picked = sum(load >= 0.9 * block for block in BLOCKS[:-1])
    blocks = BLOCKS[max(0, picked - 1) : picked + 2]
    return {str(block): functools.partial(layer, model, block) for block in blocks}
