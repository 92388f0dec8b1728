"""What the router's matmul and a gated shared expert add to a layer, called from JAX.

    python -m bench.block [--models qwen3] [--format bf16,int4] [--tokens 1,16,128]

Each cell is timed with the layers' weights apart, and in a `scan` over stacked weights.
"""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

import jmoe
from bench import host, workloads
from bench.__main__ import UNSTORABLE, listed, one_of, positive
from bench.checks import check
from bench.limits import measure_limits
from bench.models import FORMATS, Model, find_whole_models
from bench.results import as_they_come, tabulate
from bench.sides import JMOE
from bench.workloads import Case
from torch_bridge import to_jax, to_torch

LAYERS = 8


class Call(NamedTuple):
    x: Array
    logits: Array
    layer: jmoe.Layer


PARTS: dict[str, Callable[[Call], Array]] = {
    "logits": lambda c: jmoe.fused_moe(c.x, c.logits, c.layer.experts, c.layer.router),
    "router": lambda c: dataclasses.replace(c.layer, shared=None, shared_gate=None)(c.x),
    "shared": lambda c: c.layer(c.x),
}


def experts_of(case: Case) -> jmoe.Experts:
    weights: list[Any] = [
        jmoe.QuantizedWeight(
            w.format,
            *map(to_jax, (w.values, w.scales)),
            global_scale=jax.tree.map(to_jax, w.global_scale),
        )
        for w in case.quantized or ()
    ]
    return jmoe.Experts(*weights or map(to_jax, (case.w1, case.w2)), layout="out_in").prepare()


def make_calls(model: Model, tokens: int, device: str) -> tuple[list[Call], dict[str, Tensor]]:
    """A call of each layer, and what each part must give for the last."""
    draw = functools.partial(workloads.make_cases, tokens=tokens, count=LAYERS, device=device)
    generator, calls = torch.Generator(device).manual_seed(1), []
    converted: dict[Tensor, jmoe.Experts] = {}  # Large layers have fewer copies than calls.
    for routed, shared in zip(draw(model), draw(model._replace(experts=1, top_k=1)), strict=True):
        x = routed.x
        rows = x.new_empty(model.experts + 1, model.width)
        rows.normal_(std=model.width**-0.5, generator=generator)
        logits, gate = (x.float() @ rows.float().T).split([model.experts, 1], dim=1)
        for case in routed, shared:
            converted[case.w1] = converted.get(case.w1) or experts_of(case)
        layer = jmoe.Layer(
            router_weight=to_jax(rows[:-1]),
            router=jmoe.Router(model.top_k),
            experts=converted[routed.w1],
            shared=converted[shared.w1],
            shared_gate=to_jax(rows[-1:]),
        )
        calls.append(Call(to_jax(x), to_jax(logits), layer))
    y = workloads.expected(routed._replace(logits=logits), model.top_k)["out"]
    extra = gate.sigmoid() * workloads.expected(shared._replace(x=x), 1)["out"]
    return calls, {"logits": y, "router": y, "shared": y + extra}


def checked_runs(
    model: Model, tokens: int, device: str = "cuda"
) -> Iterator[tuple[str, dict[str, Callable[[], Any]]]]:
    """For each way to hold the weights, a run through all the layers for each part."""
    calls, expected = make_calls(model, tokens, device)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *calls)
    ways: dict[str, Any] = {"apart": (host.in_turn, calls), "scan": (jax.lax.map, stacked)}
    for way, (each, operands) in ways.items():
        runs = {
            name: host.waited_for(functools.partial(each, part), operands)
            for name, part in PARTS.items()
        }
        for name, run in runs.items():
            check(JMOE, {"out": to_torch(run()[-1])}, {"out": expected[name]}, fp8=model.fp8)
        yield way, runs


def measure(model: Model, tokens: int, bytes_per_us: float) -> Iterator[dict[str, object]]:
    for way, runs in checked_runs(model, tokens):
        us = {name: time / LAYERS for name, time in host.device_us(runs).items()}
        shared_us = us["shared"] - us["router"]
        yield {
            "Cell": f"{model.name} {model.format} T={tokens}",
            "Weights": way,
            "From logits": f"{us['logits']:.1f}",
            "The router adds": f"{us['router'] - us['logits']:.1f}",
            "The shared expert adds": f"{shared_us:.1f}",
            "Over reading it": f"{shared_us * bytes_per_us / model.expert_bytes:.2f}",
        }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.block", description=__doc__)
    parser.add_argument("--models", type=listed(find_whole_models), default="qwen3")
    parser.add_argument("--format", type=listed(functools.partial(one_of, FORMATS)), default="bf16")
    parser.add_argument("--tokens", type=listed(positive), default="1,16,128")
    args = parser.parse_args(argv)
    models = [m._replace(format=f) for f in args.format for m in itertools.chain(*args.models)]
    if odd := [model for model in models if not model.storable]:
        parser.error(f"{odd[0].name} in {odd[0].format}: {UNSTORABLE}")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU, and torch finds none")
    rate = measure_limits().bytes_read
    cells = itertools.product(models, args.tokens)
    rows = as_they_come(row for model, tokens in cells for row in measure(model, tokens, rate))
    print(f"Microseconds per layer on {torch.cuda.get_device_name()}.\n\n{tabulate(rows)}")


if __name__ == "__main__":
    main()
