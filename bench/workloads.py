"""Seeded inputs for one cell of the benchmark, and the float32 results to expect from them."""

import math
import statistics
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench import formats
from bench.formats import Quantized
from bench.models import SKEWS, Model

# Many times any L2 cache, so a copy has been evicted before its turn comes again.
COLD_BYTES = 2**30
MOST_COPIES = 8


class Case(NamedTuple):
    """The inputs of one call. `logits` is `x @ router.T`, for the sides that start there."""

    x: Tensor
    router: Tensor
    logits: Tensor
    w1: Tensor
    w2: Tensor
    quantized: tuple[Quantized, Quantized] | None = None  # w1 and w2 are then their values.

    @property
    def tensors(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields[:-1]}


def make_cases(
    model: Model,
    tokens: int,
    routing: str = "uniform",
    *,
    train: bool = False,
    count: int | None = None,
    device: str = "cuda",
) -> list[Case]:
    """Calls to make in turn. Each has its own routing, and small models several weight copies."""
    generator = torch.Generator(device).manual_seed(0)
    count = count or (16 if tokens <= 128 else 2)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)

    def weight(*shape: int) -> Tensor:
        return normal(*shape).mul_(shape[-1] ** -0.5)

    def both_weights() -> tuple[Any, ...]:
        if model.format == "bf16":
            return tuple(weight(*shape).requires_grad_(train) for shape in model.shapes)
        w1, w2 = (formats.draw(model.format, s, model.group, generator) for s in model.shapes)
        return w1.values, w2.values, (w1, w2)

    experts, top_k, width = model.experts, model.top_k, model.width
    copies = min(count, MOST_COPIES, max(1, int(COLD_BYTES / (experts * model.expert_bytes))))
    weights = [both_weights() for _ in range(copies)]
    cases = []
    for index in range(count):
        x, router = normal(tokens, width), weight(experts, width)
        if (load := SKEWS[routing]) and top_k < experts:
            share = min(1.0, load * top_k / experts)
            _favour(x, router, index % experts, top_k, math.ceil(share * tokens))
        inputs = x, router, x.float() @ router.float().T
        x, router, logits = (tensor.requires_grad_(train) for tensor in inputs)
        cases.append(Case(x, router, logits, *weights[index % copies]))
    return cases


def _favour(x: Tensor, router: Tensor, expert: int, top_k: int, tokens: int) -> None:
    """Send about `tokens` tokens to `expert`.

    One feature of x becomes a constant and so gives the router a bias: a side that computes its
    own logits then meets the same skew.
    """
    x[:, 0], router[:, 0] = 1, 0
    logits = x.float() @ router.float().T
    own = logits[:, expert].clone()
    logits[:, expert] = -math.inf
    deficits = (logits.topk(top_k).values[:, -1] - own).sort().values
    deficits = torch.cat([deficits, deficits[-1:] + 0.5])
    router[expert, 0] = deficits[tokens - 1 : tokens + 1].mean()


def routing_statistics(cases: list[Case], top_k: int) -> dict[str, float]:
    """How many experts a call touches, and its busiest expert's load over the mean load."""
    loads = [
        case.logits.topk(top_k).indices.flatten().bincount(minlength=len(case.router)).float()
        for case in cases
    ]
    return {
        "touched": statistics.fmean(load.count_nonzero().item() for load in loads),
        "busiest": statistics.fmean((load.max() / load.mean()).item() for load in loads),
    }


def with_gradients(out: Tensor, case: Case) -> dict[str, Tensor]:
    """The output and, in training, the gradients of half its squared norm."""
    results = {"out": out.detach()}
    if case.x.requires_grad:
        inputs = list(case.tensors.values())
        gradients = torch.autograd.grad(out, inputs, out.detach(), allow_unused=True)
        named = zip(case.tensors, gradients, strict=True)
        results |= {f"d{name}": gradient for name, gradient in named if gradient is not None}
    return results


def expected(case: Case, top_k: int) -> dict[str, Tensor]:
    """What every side must compute, in float32 and one expert at a time."""
    best, ids = case.logits.topk(top_k)
    weights, x = best.softmax(-1), case.x.float()
    out = torch.zeros_like(x)
    for expert, (w1, w2) in enumerate(zip(case.w1.unbind(), case.w2.unbind(), strict=True)):
        rows, slots = torch.where(ids == expert)
        if len(rows):
            if case.quantized:
                w1, w2 = (weight.decode(expert) for weight in case.quantized)
            gate, up = (x[rows] @ w1.float().T).chunk(2, dim=-1)
            y = (torch.nn.functional.silu(gate) * up) @ w2.float().T
            out.index_add_(0, rows, y * weights[rows, slots, None])
    return with_gradients(out, case)
