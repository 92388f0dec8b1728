"""A problem as something to run: a function of named arrays, and scratch arrays to give it."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from jmoe import device
from jmoe.backends import Backend, Tactic
from jmoe.experts import Experts, weight_shape
from jmoe.operands import LayerOperands, MatmulOperands, Operands
from jmoe.problem import Problem
from jmoe.routing import Routing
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
        wanted = {"lhs", "rhs"}
        if problem.op == "experts":
            wanted = {"x", "w1", "w2", "weights"} | case.keys() & {"bias1", "bias2"}
        gradients = backend.backward(
            operands, saved, case["cotangent"], problem, tactic, frozenset(wanted)
        )
    return jax.tree.leaves(gradients)


def _operands(problem: Problem, case: dict[str, Array]) -> Operands:
    live = case["live_tokens"]
    if problem.op == "matmul":
        return MatmulOperands(case["x"], case["w1"], case["groups"], live, layout=problem.layout)
    assert problem.activation is not None
    pair = problem.gate == "pair"
    experts = Experts(
        (case["w1"], case["w1_up"]) if pair else case["w1"],
        case["w2"],
        bias1=case.get("bias1"),
        bias2=case.get("bias2"),
        activation=problem.activation.spec,
        gate="first" if pair else problem.gate,
        layout=problem.layout,
        weight_on_input=problem.weight_on_input,
    )
    routing = Routing(case["weights"], case["ids"])
    return LayerOperands(case["x"], experts, routing, case.get("expert_map"), live)


def specs(problem: Problem) -> Specs:
    normals = _parameters(problem) | _activations(problem)
    index = _index(problem, live=1, number=0)
    return {name: spec for name, (spec, _) in normals.items()} | {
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

    def draw(normals: _Normals, times: int) -> Iterator[Case]:
        for _ in range(times):
            yield {name: runner.normal(*normal, next(seeds)) for name, normal in normals.items()}

    copies = min(count, _MAX_COPIES, math.ceil(_COLD_BYTES / _parameter_bytes(problem)))
    parameters = itertools.cycle(draw(_parameters(problem), copies))
    shared = [next(parameters) | tokens for tokens in draw(_activations(problem), count)]
    return [
        [
            case | {name: runner.upload(v) for name, v in _index(problem, live, number).items()}
            for number, case in enumerate(shared)
        ]
        for live in live_counts
    ]


_Normals = dict[str, tuple[jax.ShapeDtypeStruct, float]]  # With each one's standard deviation.


def _parameters(problem: Problem) -> _Normals:
    """Scaled so that outputs are near 1, which suits float16 and draws a real model's power."""

    def weight(inputs: int, outputs: int) -> tuple[jax.ShapeDtypeStruct, float]:
        shape = weight_shape(problem.experts, inputs, outputs, problem.layout)
        return jax.ShapeDtypeStruct(shape, problem.dtype), inputs**-0.5

    def bias(outputs: int) -> tuple[jax.ShapeDtypeStruct, float]:
        return jax.ShapeDtypeStruct((problem.experts, outputs), problem.dtype), 0.1

    model, hidden = problem.model, problem.hidden
    outputs = hidden * (2 if problem.gate else 1)
    if problem.gate == "pair":
        normals = {"w1": weight(model, hidden), "w1_up": weight(model, hidden)}
    else:
        normals = {"w1": weight(model, outputs)}
    if problem.op == "experts":
        normals["w2"] = weight(hidden, model)
    if problem.bias1:
        normals["bias1"] = bias(outputs)
    if problem.bias2:
        normals["bias2"] = bias(model)
    return normals


def _parameter_bytes(problem: Problem) -> int:
    return sum(spec.size * spec.dtype.itemsize for spec, _ in _parameters(problem).values())


def _activations(problem: Problem) -> _Normals:
    widths = {"x": problem.model}
    if problem.direction == "backward":
        widths["cotangent"] = problem.model if problem.op == "experts" else problem.hidden
    return {
        name: (jax.ShapeDtypeStruct((problem.tokens, width), problem.dtype), 1.0)
        for name, width in widths.items()
    }


def _index(problem: Problem, live: int, number: int) -> dict[str, np.ndarray]:
    """The routing of case `number`, for the first `live` tokens."""
    random, top_k = np.random.default_rng(number), problem.top_k
    popularity = _SKEWS[number % len(_SKEWS)] * random.standard_normal(problem.global_experts)
    shares = np.exp(popularity) / np.exp(popularity).sum()
    index = {"live_tokens": np.array([live], np.int32)}
    if problem.op == "matmul":
        return index | {"groups": random.multinomial(live, shares).astype(np.int32)}
    # Each token takes the experts that arrive first: a draw by share, without replacement.
    arrivals = random.standard_exponential((live, len(shares)), np.float32)
    arrivals /= shares
    if number == 0:
        arrivals[0, 0] = 0  # The case that is checked must reach an expert that is held here.
    distinct = min(top_k, len(shares))
    ids = np.full((problem.tokens, top_k), -1, np.int32)
    ids[:live] = np.argpartition(arrivals, distinct - 1)[:, np.arange(top_k) % distinct]
    index |= {"ids": ids, "weights": np.full(ids.shape, top_k**-0.5, np.float32)}
    if problem.global_experts != problem.experts:
        held = np.arange(problem.global_experts, dtype=np.int32)
        index["expert_map"] = np.where(held < problem.experts, held, -1)
    return index
