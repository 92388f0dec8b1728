"""What the torch bridge costs: host time beside vLLM's, and GPU time beside JAX's own.

python -m bench.host [--models granite,qwen3] [--tokens 1,128] [--pack vllm.tar.xz]
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import torch

import jmoe
import torch_bridge
from bench import pack
from bench.__main__ import listed, positive
from bench.models import Model, find_whole_models
from bench.sides import SIDES
from bench.timing import Graph
from bench.workloads import Case, make_cases

ROUNDS = 15
PAUSE_US = 2000  # Longer than any gap within a run.
BURST = 50  # Calls between synchronisations: too few to fill the launch queue and block.


def host_us(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The median time for which each eager call holds the CPU."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(BURST):
                call()
            samples[name].append(1e6 * (time.perf_counter() - start) / BURST)
    return {name: statistics.median(times) for name, times in samples.items()}


def device_us(runs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The median time from each run's first kernel to its last, as the profiler sees it.

    Torch's events cannot be recorded on JAX's stream, but CUPTI sees every kernel in the process.
    """
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for name in [*runs, *reversed(list(runs))]:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(ROUNDS):
                time.sleep(2 * PAUSE_US / 1e6)
                runs[name]()
                torch.cuda.synchronize()
        samples[name] += spans(
            (event.time_range.start, event.time_range.end)
            for event in profile.events()
            if event.device_type == torch.autograd.DeviceType.CUDA
        )
    return {name: statistics.median(times) for name, times in samples.items()}


def spans(kernels: Iterable[tuple[float, float]]) -> list[float]:
    """The length of each stretch of kernels, given as (start, end), that pauses set apart."""
    stretches: list[list[float]] = []
    for start, end in sorted(kernels):
        if stretches and start - stretches[-1][1] < PAUSE_US:
            stretches[-1][1] = max(stretches[-1][1], end)
        else:
            stretches.append([start, end])
    return [end - start for start, end in stretches]


def in_turn(layer: Callable[[Any], jax.Array], calls: Sequence[Any]) -> list[jax.Array]:
    """As on a stream, no call may start before the last has ended."""
    results: list[jax.Array] = []
    for operands in calls:
        if results:
            operands, results[-1] = jax.lax.optimization_barrier((operands, results[-1]))
        results.append(layer(operands))
    return results


def waited_for(function: Callable[[Any], Any], operands: Any) -> Callable[[], Any]:
    jitted = jax.jit(function)
    return lambda: jax.block_until_ready(jitted(operands))


def from_jax(model: Model, cases: Sequence[Case]) -> Callable[[], Any]:
    """The cases in turn in one jitted function."""

    def layer(operands: Sequence[jax.Array]) -> jax.Array:
        x, w1, w2, logits = operands
        experts = jmoe.Experts(w1, w2, layout="out_in")
        return jmoe.fused_moe(x, logits, experts, jmoe.Router(model.top_k))

    arrays = [[torch_bridge.to_jax(t) for t in (c.x, c.w1, c.w2, c.logits)] for c in cases]
    return waited_for(functools.partial(in_turn, layer), arrays)


def measure(model: Model, tokens: int, sides: Sequence[str]) -> dict[str, float]:
    cases = make_cases(model, tokens)
    layers = {side: next(iter(SIDES[side].variants(model, tokens).values())) for side in sides}
    host = host_us({side: functools.partial(layer, cases[0]) for side, layer in layers.items()})
    graph = Graph([functools.partial(layers["jmoe"], case) for case in cases])
    runs: dict[str, Callable[[], Any]] = {"graph": graph.replay, "JAX": from_jax(model, cases)}
    for run in [*runs.values()] * 3:
        run()
    device = device_us(runs)
    return {
        **{f"host: {side}": us for side, us in host.items()},
        **{f"GPU: {name}": us / len(cases) for name, us in device.items()},
        "graph / JAX": device["graph"] / device["JAX"],
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.host", description=__doc__)
    parser.add_argument("--models", type=listed(find_whole_models), default="granite,qwen3")
    parser.add_argument("--tokens", type=listed(positive), default="1")
    parser.add_argument("--pack", type=Path, help="vLLM's archive from bench.pack")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU, and torch finds none")
    with tempfile.TemporaryDirectory() as scratch:
        if args.pack:
            pack.activate([args.pack], Path(scratch))
        sides = ["jmoe"] if SIDES["vllm"].lacks() else ["jmoe", "vllm"]
        print(f"Microseconds per call on {torch.cuda.get_device_name()}.\n")
        cells = [(m, tokens) for models in args.models for m in models for tokens in args.tokens]
        for index, (model, tokens) in enumerate(cells):
            row = measure(model, tokens, sides)
            if not index:
                print("| model | tokens |", " | ".join(row), "|\n|---|", "---:|" * (len(row) + 1))
            values = " | ".join(f"{value:.2f}" for value in row.values())
            print(f"| {model.name} | {tokens} | {values} |", flush=True)


if __name__ == "__main__":
    main()
