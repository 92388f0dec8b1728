"""A problem as something to run: a function of named arrays, and scratch arrays to give it."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmoe import device
from jmoe.backends import Backend, Tactic
from jmoe.experts import Experts, Weight
from jmoe.lora import LoRA
from jmoe.masters import Copies
from jmoe.operands import (
    BatchedOperands,
    LayerOperands,
    MaskedOperands,
    MatmulOperands,
    Operands,
    Rounded,
)
from jmoe.problem import Problem
from jmoe.quant.format import Scheme
from jmoe.quant.weight import QuantizedWeight, map_weights
from jmoe.routing import Routing
from jmoe.tuning import sources
from jmoe.tuning.runner import Case, Runner, Specs

# Weights are copied until they fill this much, ten times Hopper's L2, and the copies take turns.
_COLD_BYTES = 2**29
_MAX_COPIES = 8
# The spread of the experts' mean logits, case by case: balanced, then as uneven as a trained model.
_SKEWS = (0.0, 0.5)


def call(problem: Problem, backend: Backend, tactic: Tactic, case: dict[str, Array]) -> list[Array]:
    """What is timed. A backward problem includes the forward pass that it starts from."""
    operands = _operands(problem, case)
    with device.target(problem.device):
        if problem.direction == "forward":
            return [backend.forward(operands, problem, tactic)[0]]
        forward = dataclasses.replace(problem, direction="forward")
        _, saved = backend.forward(operands, forward, backend.candidates(forward)[0], keep=True)
        gradients = backend.backward(
            operands, saved, case["cotangent"], problem, tactic, _wanted(problem, case)
        )
    return jax.tree.leaves(gradients)


def _wanted(problem: Problem, case: dict[str, Array]) -> frozenset[str]:
    """Every gradient that there is, but that adapters are trained on frozen experts."""
    if problem.op != "experts":
        operands = {"lhs": problem.x_format, "rhs": problem.w1_format}
        return frozenset(name for name, scheme in operands.items() if scheme is None)
    trained = {"a1", "b1", "a2", "b2"} if problem.adapters else {"w1", "w2", "bias1", "bias2"}
    masters = {"w1", "w2"} if problem.fp8_backward else set()
    return frozenset({"x", "weights"} | (case.keys() | masters) & trained)


def _operands(problem: Problem, case: dict[str, Array]) -> Operands:
    live = case.get("live_tokens")
    w1 = _weight(case, "w1", problem.w1_format)
    if problem.op == "matmul":
        options: Any = {"layout": problem.layout, "out_dtype": problem.out_dtype}
        return MatmulOperands(case["x"], w1, case["groups"], live, **options)
    if problem.op == "masked":
        return MaskedOperands(case["x"], w1, case["groups"], case.get("x_scales"), problem.layout)
    assert problem.activation is not None
    pair = problem.gate == "pair"
    experts = Experts(
        (w1, _weight(case, "w1_up", problem.w1_format)) if pair else w1,
        _weight(case, "w2", problem.w2_format),
        bias1=case.get("bias1"),
        bias2=case.get("bias2"),
        activation=problem.activation.spec,
        gate="first" if pair else problem.gate,
        layout=problem.layout,
        weight_on_input=problem.weight_on_input,
    )
    rounded = Rounded(case["x_scales"], problem.dtype) if problem.x_format else None
    if problem.op == "batched":
        return BatchedOperands(case["x"], experts, case["groups"], rounded)
    routing = Routing(case["weights"], case["ids"])
    lora = LoRA(*map(case.get, ("a1", "b1", "a2", "b2"))) if problem.adapters else None
    operands = LayerOperands(
        case["x"],
        experts,
        routing,
        case.get("expert_map"),
        live,
        lora,
        case.get("adapter_ids"),
        rounded,
    )
    return _as_copies(operands, problem.dtype) if problem.fp8_backward else operands


def _as_copies(operands: LayerOperands, dtype: str) -> LayerOperands:
    """Makes the weights the copies of masters. No kernel reads those, so they are never made."""
    copies = Copies(operands.experts.w1, operands.experts.w2)
    w1, w2 = map_weights(lambda weight: jnp.zeros(weight.shape, dtype), copies)
    masters = dataclasses.replace(operands.experts, w1=w1, w2=w2, compute="fp8_block")
    return operands._replace(experts=masters, copies=copies)


def _weight(case: dict[str, Array], name: str, scheme: Scheme | None) -> Weight:
    if scheme is None:
        return case[name]
    prefix = f"{name}."
    arrays = {key.removeprefix(prefix): case[key] for key in case if key.startswith(prefix)}
    halves = scheme.halves if scheme.format == "fp8_block" else None
    activations = "fp8" if scheme.w4a8 else None
    return QuantizedWeight(
        scheme.format, halves=halves, activations=activations, prepared=scheme.prepared, **arrays
    )


def specs(problem: Problem) -> Specs:
    drawn = sources.parameters(problem) | sources.activations(problem)
    index = _index(problem, live=1, number=0)
    return {name: source.spec for name, source in drawn.items()} | {
        name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in index.items()
    }


def case_count(problem: Problem) -> int:
    """Enough calls to keep an H100 busy for about 2 ms, and never fewer than two."""
    if problem.device.platform == "cpu":
        return 2
    size = _parameter_bytes(problem) / problem.experts
    rows = problem.rows_per_expert * problem.experts
    seconds = size * max(min(rows, problem.experts) / 3e12, rows / 7e14)
    return 2 * min(8, math.ceil(1e-3 / seconds))


def scratch(problem: Problem, runner: Runner, live_counts: tuple[int, ...]) -> list[list[Case]]:
    """For each live token count, `case_count` calls that differ in their tokens and routing."""
    seeds, count = itertools.count(), case_count(problem)

    def draw(drawn: sources.Sources, times: int) -> Iterator[Case]:
        for _ in range(times):
            yield {name: source.draw(runner, next(seeds)) for name, source in drawn.items()}

    copies = min(count, _MAX_COPIES, math.ceil(_COLD_BYTES / _parameter_bytes(problem)))
    parameters = itertools.cycle(draw(sources.parameters(problem), copies))
    shared = [next(parameters) | tokens for tokens in draw(sources.activations(problem), count)]
    return [
        [
            case | {name: runner.upload(v) for name, v in _index(problem, live, number).items()}
            for number, case in enumerate(shared)
        ]
        for live in live_counts
    ]


def _parameter_bytes(problem: Problem) -> int:
    specs = (source.spec for source in sources.parameters(problem).values())
    return sum(spec.size * spec.dtype.itemsize for spec in specs)


def _index(problem: Problem, live: int, number: int) -> dict[str, np.ndarray]:
    """The routing of case `number`, for the first `live` tokens."""
    random, top_k = np.random.default_rng(number), problem.top_k
    popularity = _SKEWS[number % len(_SKEWS)] * random.standard_normal(problem.global_experts)
    shares = np.exp(popularity) / np.exp(popularity).sum()
    index = {"live_tokens": np.array([live], np.int32)}
    if problem.op == "matmul":
        return index | {"groups": random.multinomial(live, shares).astype(np.int32)}
    if problem.op in ("masked", "batched"):
        # The case that is checked fills its groups, since the rows past a count are unspecified.
        counts = random.integers(live // 2 if number else live, live + 1, problem.experts)
        return {"groups": counts.astype(np.int32)}
    # Each token takes the experts that arrive first: a draw by share, without replacement.
    arrivals = random.standard_exponential((live, len(shares)), np.float32)
    arrivals /= shares
    if number == 0:
        arrivals[0, 0] = 0  # The case that is checked must reach an expert that is held here.
    distinct = min(top_k, len(shares))
    ids = np.full((problem.tokens, top_k), -1, np.int32)
    ids[:live] = np.argpartition(arrivals, distinct - 1)[:, np.arange(top_k) % distinct]
    index |= {"ids": ids, "weights": np.full(ids.shape, top_k**-0.5, np.float32)}
    if problem.adapters:
        index["adapter_ids"] = random.integers(
            problem.adapters, size=problem.tokens, dtype=np.int32
        )
    if problem.global_experts != problem.experts:
        held = np.arange(problem.global_experts, dtype=np.int32)
        index["expert_map"] = np.where(held < problem.experts, held, -1)
    return index
