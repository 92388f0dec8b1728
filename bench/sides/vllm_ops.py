"""vLLM's CUDA ops around the GEMMs, called as vLLM calls them. Several sides share them."""

import functools
import importlib
import importlib.util
from pathlib import Path
from types import ModuleType

import torch
import triton
from torch import Tensor

from bench.formats import FP8
from bench.trim.vllm import LIBRARIES


@functools.cache
def library() -> ModuleType:
    """Loads the ops from the pack or else an installed vLLM, and gives its Triton GEMM's module."""
    if not importlib.util.find_spec("vllm_moe"):
        importlib.import_module("vllm._custom_ops")
        return importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    pack = importlib.import_module("vllm_moe")
    for name in LIBRARIES:
        if not (path := Path(pack.__path__[0], name)).exists():
            raise ValueError(f"this pack has no {name}: run `python -m bench.pack vllm` again")
        torch.ops.load_library(str(path))
    return pack


def packed(module: str) -> ModuleType:
    """Another module of the pack, with the ops that it calls loaded."""
    library()
    return importlib.import_module(f"vllm_moe.{module}")


@functools.cache
def locks() -> Tensor:
    """For kernels whose blocks share a tile's sum. They leave them at zero."""
    blocks = 8 * torch.cuda.get_device_properties().multi_processor_count
    return torch.zeros(blocks, dtype=torch.int32, device="cuda")


def route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty(len(logits), top_k)
    ids, unused = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
    torch.ops._moe_C.topk_softmax(weights, ids, unused, logits, True, None, None)
    return weights, ids


def align(
    ids: Tensor, experts: int, block: int, expert_map: Tensor | None, *, may_skip: bool
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The pairs sorted into blocks, each block's expert, and the padded number of rows."""
    pairs = ids.numel()
    if may_skip and expert_map is None and 4 * pairs <= experts:  # Each pair has its own block.
        return None, ids.view(-1), ids.new_full((1,), pairs * block)
    rows = min(pairs * block, pairs + experts * (block - 1))
    plan = ids.new_empty(rows), ids.new_empty(triton.cdiv(rows, block)), ids.new_empty(1)
    torch.ops._moe_C.moe_align_block_size(ids, experts, block, *plan, expert_map, None)
    return plan


def swiglu(pre: Tensor) -> Tensor:
    out = pre.new_empty(len(pre), pre.shape[1] // 2)
    torch.ops._C.silu_and_mul(out, pre)
    return out


def _empty_fp8(like: Tensor, width: int, group: int | None) -> tuple[Tensor, Tensor]:
    scales = like.new_empty(len(like), width // (group or width), dtype=torch.float32)
    return like.new_empty(len(like), width, dtype=FP8), scales


def to_fp8(rows: Tensor, group: int | None) -> tuple[Tensor, Tensor]:
    """Values and scales, with a scale for each `group` columns of a row, or for the whole row."""
    values, scales = _empty_fp8(rows, rows.shape[1], group)
    if group:
        bounds, plain_scales = (1e-10, -448, 448), (False, False, False)
        torch.ops._C.per_token_group_fp8_quant(rows, values, scales, group, *bounds, *plain_scales)
    else:
        torch.ops._C.dynamic_per_token_scaled_fp8_quant(values, rows, scales, None)
    return values, scales


def swiglu_to_fp8(pre: Tensor, group: int | None) -> tuple[Tensor, Tensor]:
    """vLLM fuses the two only for groups."""
    if not group:
        return to_fp8(swiglu(pre), None)
    values, scales = _empty_fp8(pre, pre.shape[1] // 2, group)
    torch.ops._C.silu_and_mul_per_block_quant(values, pre, scales, group, None, False)
    return values, scales


def combine(y: Tensor, ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """The sum of [T, K, D] over each token's experts that are here."""
    out = y.new_empty(len(y), y.shape[2])
    torch.ops._moe_C.moe_sum(y, out, None if expert_map is None else ids, expert_map)
    return out
