"""Seeded inputs for one cell of the benchmark, and the float32 results to expect from them."""

import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench import formats
from bench.floor import Work
from bench.formats import Quantized
from bench.models import COLD_BYTES, SKEWS, Model

MOST_COPIES = 8


class Adapters(NamedTuple):
    """Gate and up have factors of their own, as vLLM keeps them."""

    a1: tuple[Tensor, Tensor]
    b1: tuple[Tensor, Tensor]
    a2: Tensor
    b2: Tensor


class Case(NamedTuple):
    """The inputs of one call. No side is charged for the router's matmul, which made `logits`."""

    x: Tensor
    logits: Tensor
    w1: Tensor
    w2: Tensor
    quantized: tuple[Quantized, Quantized] | None = None  # w1 and w2 are then their values.
    expert_map: Tensor | None = None
    lora: Adapters | None = None
    adapter_ids: Tensor | None = None
    packed: Any = None  # The weights in a side's own layout, if that is not two tensors.

    @property
    def tensors(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("x", "logits", "w1", "w2")}

    @property
    def without_adapters(self) -> "Case":
        return self._replace(lora=None, adapter_ids=None)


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
    local = model.local_experts
    copies = min(count, MOST_COPIES, max(1, int(COLD_BYTES / (local * model.expert_bytes))))
    weights = [both_weights() for _ in range(copies)]
    cases = []
    for index in range(count):
        x, router = normal(tokens, width), weight(experts, width)
        if (load := SKEWS[routing]) and top_k < experts:
            share = min(1.0, load * top_k / experts)
            _favour(x, router, index % experts, top_k, math.ceil(share * tokens))
        x, logits = (t.requires_grad_(train) for t in (x, x.float() @ router.float().T))
        cases.append(Case(x, logits, *weights[index % copies]))
    if model.shards > 1:
        expert_map = torch.arange(experts, dtype=torch.int32, device=device)
        expert_map[local:] = -1
        cases = [case._replace(expert_map=expert_map) for case in cases]
    if model.adapters:
        # Their term is half the size of the weights', so a side that lost it would not pass.
        gate_a, up_a, gate_b, up_b, a2, b2 = (weight(*s).mul_(0.7) for s in model.adapter_shapes)
        lora = Adapters((gate_a, up_a), (gate_b, up_b), a2, b2)
        draw = partial(torch.randint, generator=generator, device=device, dtype=torch.int32)
        cases = [c._replace(lora=lora, adapter_ids=draw(model.adapters, (tokens,))) for c in cases]
    return cases


def _favour(x: Tensor, router: Tensor, expert: int, top_k: int, tokens: int) -> None:
    """Send about `tokens` tokens to `expert`, by a constant feature of x that acts as a bias."""
    x[:, 0], router[:, 0] = 1, 0
    logits = x.float() @ router.float().T
    own = logits[:, expert].clone()
    logits[:, expert] = -math.inf
    deficits = (logits.topk(top_k).values[:, -1] - own).sort().values
    deficits = torch.cat([deficits, deficits[-1:] + 0.5])
    router[expert, 0] = deficits[tokens - 1 : tokens + 1].mean()


def repacked(cases: list[Case], repack: Callable[[Case], dict[str, Any]]) -> list[Case]:
    """The cases with the fields that `repack` gives, made once for each copy of the weights."""
    fields = {w1: repack(case) for w1, case in {case.w1: case for case in cases}.items()}
    return [case._replace(**fields[case.w1]) for case in cases]


def recast(cases: list[Case], dtype: torch.dtype, *, tokens: bool = False) -> list[Case]:
    """The cases with copies of their weights in `dtype`, and with `tokens` also of x."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)

    cases = repacked(cases, lambda case: {"w1": cast(case.w1), "w2": cast(case.w2)})
    return [case._replace(x=cast(case.x)) for case in cases] if tokens else cases


def routing_statistics(cases: list[Case], top_k: int) -> Work:
    def of(case: Case) -> Work:
        ids, local = case.logits.topk(top_k).indices.cpu(), len(case.w1)
        loads, adapted = ids.flatten().bincount(minlength=case.logits.shape[1]).float(), 0
        if case.adapter_ids is not None:
            adapted = len((case.adapter_ids.cpu()[:, None] * local + ids)[ids < local].unique())
        touched, rows = loads[:local].count_nonzero().item(), loads[:local].sum().item()
        return Work(touched, rows, adapted, (loads.max() / loads.mean()).item())

    return Work(*map(statistics.fmean, zip(*map(of, cases), strict=True)))


def with_gradients(out: Tensor, case: Case) -> dict[str, Tensor]:
    """The output and, in training, the gradients of half its squared norm."""
    results = {"out": out.detach()}
    if inputs := {f"d{name}": it for name, it in case.tensors.items() if it.requires_grad}:
        gradients = torch.autograd.grad(out, [*inputs.values()], out.detach())
        results.update(zip(inputs, gradients, strict=True))
    return results


def expected(case: Case, top_k: int) -> dict[str, Tensor]:
    """What every side must compute, in float32 and one expert at a time."""
    best, ids = case.logits.topk(top_k)
    weights, x = best.softmax(-1).flatten(), case.x.float()
    loads = ids.flatten().bincount(minlength=case.logits.shape[1]).tolist()
    by_expert = ids.flatten().argsort().split(loads)[: len(case.w1)]  # The first are held here.
    out = torch.zeros_like(x)
    for expert, (pairs, w1, w2) in enumerate(zip(by_expert, case.w1, case.w2, strict=True)):
        if len(pairs):
            if case.quantized:
                w1, w2 = (weight.decode(expert) for weight in case.quantized)
            rows = pairs // top_k
            y = _expert(case, expert, rows, x[rows], w1.float(), w2.float())
            out.index_add_(0, rows, y * weights[pairs, None])
    return with_gradients(out, case)


def _expert(case: Case, expert: int, rows: Tensor, x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    def low_rank(inputs: Tensor, a: Tensor, b: Tensor) -> Tensor:
        assert case.adapter_ids is not None
        a, b = (factor[:, expert][case.adapter_ids[rows]].float() for factor in (a, b))
        return (b @ (a @ inputs[:, :, None]))[:, :, 0]

    pre, lora = x @ w1.T, case.lora
    if lora:
        pre = pre + torch.cat([low_rank(x, *ab) for ab in zip(lora.a1, lora.b1, strict=True)], 1)
    gate, up = pre.chunk(2, dim=-1)
    hidden = torch.nn.functional.silu(gate) * up
    return hidden @ w2.T + low_rank(hidden, lora.a2, lora.b2) if lora else hidden @ w2.T
