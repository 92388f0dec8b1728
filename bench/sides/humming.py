"""vLLM's launch sequence for Humming's indexed GEMM, its first choice for 4-bit weights."""

import functools
import json
from typing import Any, NamedTuple

import torch
from humming import forward, schema, transform, tune
from torch import Tensor

from bench.formats import Quantized
from bench.models import Model
from bench.sides import Layer, vllm_ops
from bench.workloads import Case, repacked

# Humming's names for the types of each format's codes and scales.
TYPES = {
    "int4": ("uint4", "bfloat16"),
    "mxfp4": ("float4e2m1", "float8e8m0"),
    "nvfp4": ("float4e2m1", "float8e4m3"),
}
INDEXED = json.dumps({"gemm_type": "indexed"})


class Packed(NamedTuple):
    config: Any
    tensors: dict[str, Tensor]


def repack(w: Quantized) -> Packed:
    """Padded as vLLM pads it, and in the order that Humming's kernels read."""
    (experts, outputs, pairs), (code, scale) = w.values.shape, TYPES[w.format]
    scales = w.scales.view(torch.float8_e8m0fnu) if w.format == "mxfp4" else w.scales
    scales = scales.bfloat16() if w.format == "int4" else scales
    tensors = {"weight": w.values.view(torch.int32), "weight_scale": scales}
    if w.global_scale is not None:
        tensors["weight_scale_2"] = w.global_scale
    layout = schema.HummingWeightSchema(
        b_dtype=code,
        bs_dtype=scale,
        weight_scale_group_size=w.group,
        weight_scale_2_type=None if w.global_scale is None else "tensor",
    )
    return Packed(
        *transform.prepare_and_transform_humming_tensors(
            *(tensors, outputs, 2 * pairs, layout),
            num_experts=experts,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            torch_dtype=torch.bfloat16,
        )
    )


def prepare(cases: list[Case]) -> list[Case]:
    return repacked(cases, lambda case: {"packed": [repack(w) for w in case.quantized or ()]})


def tile_for(w: Packed, rows: int) -> dict[str, Any]:
    """Humming's own choice. Given its whole list, it would compile every kernel on it."""
    ranges = tune.get_heuristics_config(w.config, gemm_type="indexed")
    return next(tile for above, most, tile in ranges if above < rows <= most)


def layer(model: Model, rows: int, case: Case) -> Tensor:
    around, (w1, w2) = vllm_ops.packed("around_humming"), case.packed
    weights, ids = vllm_ops.route(case.logits, model.top_k)

    @functools.cache
    def plan(height: int) -> dict[str, Tensor | None]:
        parts = vllm_ops.align(ids, model.experts, height, None, may_skip=False)
        return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), parts, strict=True))

    def gemm(inputs: Tensor, w: Packed, uses_of_row: int) -> Tensor:
        tile = tile_for(w, rows)
        return forward.humming_forward(
            w.config,
            inputs,
            locks=vllm_ops.locks(),
            top_k=uses_of_row,
            compute_config=INDEXED,
            tuning_config=tile,
            **w.tensors,
            **plan(tile["block_shape"][0]),
        )

    swiglu = {"activation_type": "binary_split", "activation_impl": f"({around._SILU_IMPL}) * b"}
    hidden, _, _ = forward.may_process_input(w2.config, gemm(case.x, w1, model.top_k), **swiglu)
    return around.moe_fused_mul_sum(gemm(hidden, w2, 1).unflatten(0, ids.shape), weights, None, ids)


def variants(model: Model, tokens: int) -> dict[str, Layer]:
    """The tiles that Humming picks for these rows, for half as many and for twice as many."""
    rows = tokens * model.top_k
    counts = rows, max(1, rows // 2), 2 * rows
    return {f"as for {count} rows": functools.partial(layer, model, count) for count in counts}
