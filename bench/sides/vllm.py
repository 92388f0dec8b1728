"""vLLM's launch sequence for its Triton MoE kernel, at every config that might be its best."""

import functools
import importlib
import importlib.util
import json
from pathlib import Path
from types import ModuleType

import torch
import triton
import triton.language as tl
from torch import Tensor

from bench.models import Model
from bench.sides import Layer
from bench.workloads import Case

type Config = dict[str, int]

FIELDS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
FEW_ROWS_SWEEP = ((16, 32, 256, 1, 4, 4), (16, 64, 256, 1, 4, 3), (16, 128, 128, 1, 4, 3))
MANY_ROWS_SWEEP = ((64, 128, 64, 1, 4, 4), (128, 256, 64, 1, 8, 4), (128, 256, 64, 16, 8, 4))
CARDS = ("NVIDIA_H100_80GB_HBM3", "NVIDIA_H200")
UNQUANTISED = dict.fromkeys(
    ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"),
    False,
)


@functools.cache
def library() -> ModuleType:
    """The module with vLLM's kernel, from the pack or else an installed vLLM, with its CUDA ops."""
    if importlib.util.find_spec("vllm_moe"):
        pack = importlib.import_module("vllm_moe")
        torch.ops.load_library(str(Path(pack.__path__[0], "ops.so")))
        return pack
    importlib.import_module("vllm._custom_ops")
    return importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")


def configs(model: Model, tokens: int) -> dict[str, Config]:
    """vLLM's default, what it ships for either Hopper card, and three more, without repeats."""
    _, experts, top_k, width, expert_width = model
    found = [library().get_default_config(tokens, experts, expert_width, width, top_k, None)]
    folder = Path(str(library().__file__)).parent / "configs"
    for card in CARDS:
        path = folder / f"E={experts},N={expert_width},device_name={card}.json"
        if path.exists():
            shipped = json.loads(path.read_bytes())
            nearest = min(filter(str.isdigit, shipped), key=lambda key: abs(int(key) - tokens))
            found.append(shipped[nearest])
    sweep = FEW_ROWS_SWEEP if tokens * top_k <= 16 * experts else MANY_ROWS_SWEEP
    found += [dict(zip(FIELDS, values, strict=True)) for values in sweep]
    return {"/".join(str(config[field]) for field in FIELDS): config for config in found}


@triton.jit
def _swiglu(pre: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < width
    gate = tl.load(pre + 2 * row * width + columns, live).to(tl.float32)
    up = tl.load(pre + (2 * row + 1) * width + columns, live).to(tl.float32)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * up, live)


def swiglu(pre: Tensor) -> Tensor:
    """Stands in for vLLM's CUDA activation, whose library is too large for the pack."""
    rows, width = len(pre), pre.shape[1] // 2
    out, block = pre.new_empty(rows, width), min(1024, triton.next_power_of_2(width))
    grid = (rows, triton.cdiv(width, block))
    _swiglu[grid](pre, out, width, block, num_warps=max(1, block // 256))
    return out


def align(ids: Tensor, experts: int, block: int) -> tuple[Tensor | None, Tensor, Tensor]:
    """The pairs sorted into blocks, each block's expert, and the padded number of rows."""
    pairs = ids.numel()
    if 4 * pairs <= experts:  # vLLM skips the sort, and gives every pair a block of its own.
        return None, ids.view(-1), ids.new_full((1,), pairs * block)
    rows = min(pairs * block, pairs + experts * (block - 1))
    plan = ids.new_empty(rows), ids.new_empty(triton.cdiv(rows, block)), ids.new_empty(1)
    torch.ops._moe_C.moe_align_block_size(ids, experts, block, *plan, None, None)
    return plan


def layer(model: Model, config: Config, case: Case) -> Tensor:
    x, pairs = case.x, (len(case.x), model.top_k)
    weights = case.logits.new_empty(pairs)
    ids, unused = (x.new_empty(pairs, dtype=torch.int32) for _ in range(2))
    torch.ops._moe_C.topk_softmax(weights, ids, unused, case.logits, True, None, None)
    plan = align(ids, model.experts, config["BLOCK_SIZE_M"])

    def gemm(rows: Tensor, w: Tensor, *, weighted: bool, uses_of_row: int) -> Tensor:
        out = x.new_empty(*pairs, w.shape[1])
        operands = (rows, w, out, None, None, weights, *plan)
        library().invoke_fused_moe_triton_kernel(
            *operands, weighted, uses_of_row, config, tl.bfloat16, **UNQUANTISED
        )
        return out

    pre = gemm(x, case.w1, weighted=False, uses_of_row=model.top_k)
    y = gemm(swiglu(pre.flatten(0, 1)), case.w2, weighted=True, uses_of_row=1)
    out = torch.empty_like(x)
    torch.ops._moe_C.moe_sum(y, out, None, None)
    return out


def variants(model: Model, tokens: int) -> dict[str, Layer]:
    """Labelled by their FIELDS, with vLLM's default first."""
    return {
        label: functools.partial(layer, model, config)
        for label, config in configs(model, tokens).items()
    }
