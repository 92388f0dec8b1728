"""torch's grouped matmul between a sort and its inverse, as transformers runs experts."""

from functools import partial

import torch
from torch import Tensor

from bench.models import Model
from bench.sides import Layer
from bench.workloads import Case


def layer(model: Model, case: Case) -> Tensor:
    weights, ids = case.logits.softmax(-1).topk(model.top_k)
    weights = weights / weights.sum(-1, keepdim=True)
    experts, pairs = ids.flatten().sort()
    # Unlike bincount, histc does not wait for the device.
    counts = torch.histc(experts.int(), bins=model.experts, min=0, max=model.experts - 1)
    matmul = partial(torch._grouped_mm, offs=counts.cumsum(0, dtype=torch.int32))

    gate, up = matmul(case.x[pairs // model.top_k], case.w1.mT).chunk(2, dim=-1)
    y = matmul(torch.nn.functional.silu(gate) * up, case.w2.mT)
    y = y * weights.flatten()[pairs, None].to(y.dtype)

    rows = torch.empty_like(pairs).scatter_(0, pairs, torch.arange(len(pairs), device=y.device))
    return y[rows].unflatten(0, ids.shape).sum(1)


def variants(model: Model, tokens: int) -> dict[str, Layer]:
    return {"default": partial(layer, model)}
