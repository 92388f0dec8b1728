"""jmoe, through the call that a PyTorch user makes."""

from functools import partial

from torch import Tensor

import torch_bridge
from bench.formats import quant_config
from bench.models import Model
from bench.sides import Layer
from bench.workloads import Case


def quantized_layer(model: Model, case: Case) -> Tensor:
    assert case.quantized
    arguments = case.x, case.w1, case.w2, case.logits, model.top_k
    return torch_bridge.fused_moe(*arguments, quant_config=quant_config(*case.quantized))


def variants(model: Model, tokens: int) -> dict[str, Layer]:
    if model.format != "bf16":
        return {"default": partial(quantized_layer, model)}
    fused_moe = torch_bridge.fused_moe
    return {"default": lambda case: fused_moe(case.x, case.w1, case.w2, case.logits, model.top_k)}
