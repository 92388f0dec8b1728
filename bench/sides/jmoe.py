"""jmoe, through the call that a PyTorch user makes, or on 4-bit weights that its plug-in makes."""

from functools import partial
from typing import Any

from torch import Tensor

import torch_bridge
from bench.formats import FP8, quant_config
from bench.models import FOUR_BITS, Model
from bench.sides import Layer
from bench.workloads import Case, repacked
from torch_bridge.ops import order
from torch_bridge.ops.layer import LayerCall, Weight


def prepare(cases: list[Case]) -> list[Case]:
    """Reorders 4-bit codes, as the vLLM plug-in and `patch` do when they load a model."""
    if not cases[0].quantized or cases[0].quantized[0].format not in FOUR_BITS:
        return cases

    def reordered(case: Case) -> dict[str, list[Weight]]:
        packed = []
        for format, _, values, scales, global_scale in case.quantized or ():
            order.prepare_in_place(values := values.clone(), format)
            packed.append(Weight(values, format, scales, global_scale=global_scale, prepared=True))
        return {"packed": packed}

    return repacked(cases, reordered)


def layer(
    model: Model,
    case: Case,
    *,
    batch_invariant: bool = False,
    adapters: bool = True,
    prepared: bool = True,
    w4a8: bool = False,
    compute: str | None = None,
) -> Tensor:
    case = case if adapters else case.without_adapters
    options: dict[str, Any] = {n: getattr(case, n) for n in ("expert_map", "lora", "adapter_ids")}
    options |= {"batch_invariant": batch_invariant, "compute": compute}
    if prepared and case.packed:
        w1, w2 = case.packed
        return LayerCall(case.x, w1, w2, logits=case.logits, top_k=model.top_k, **options).run()
    config = case.quantized and quant_config(*case.quantized)
    if config and w4a8:
        config.quant_dtype = FP8
    return torch_bridge.fused_moe(
        case.x, case.w1, case.w2, case.logits, model.top_k, quant_config=config, **options
    )


def variants(model: Model, tokens: int, **options: Any) -> dict[str, Layer]:
    return {"default": partial(layer, model, **options)}
