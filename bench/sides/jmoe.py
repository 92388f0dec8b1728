"""jmoe, through the call that a PyTorch user makes."""

import torch_bridge
from bench.models import Model
from bench.sides import Layer


def variants(model: Model, tokens: int) -> dict[str, Layer]:
    fused_moe = torch_bridge.fused_moe
    return {"default": lambda case: fused_moe(case.x, case.w1, case.w2, case.logits, model.top_k)}
