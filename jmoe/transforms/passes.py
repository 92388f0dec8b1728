"""Choosing a backend and its tactics for a call, and running one pass."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Literal

import jax
from jax import Array

from jmoe import backends, device
from jmoe.backends import BACKENDS, Tactic
from jmoe.checks import check_choice
from jmoe.device import Device
from jmoe.experts import Experts
from jmoe.masters import Copies, make_copies
from jmoe.operands import Gradients, LayerOperands, Operands, RouteOperands, Saved
from jmoe.problem import Problem
from jmoe.transforms.trees import AnyOperands, flatten_tokens, token_shape, unflatten_tokens
from jmoe.tuning import scope
from jmoe.tuning.resolve import resolve

Direction = Literal["forward", "backward"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Options:
    """What the caller asked for, by argument or by an enclosing `with` block.

    JAX may apply a rule long after those blocks have ended, and on another thread.
    """

    backend: str | None
    forward: Tactic | None
    backward: Tactic | None
    batch_invariant: bool
    device: Device
    tuning: scope.Scope
    max_rows: int | None = None  # As in `Problem`. It sizes buffers, and the tuner never sees it.

    @classmethod
    def capture(
        cls, backend: str | None = None, tactic: Tactic | None = None, batch_invariant: bool = False
    ) -> "Options":
        check_choice("backend", backend, (*BACKENDS, None))
        tactics = tactic if isinstance(tactic, tuple) else (tactic, None)
        if len(tactics) != 2 or not all(t is None or dataclasses.is_dataclass(t) for t in tactics):
            raise TypeError(
                "tactic must be a backend's tactic, such as jmoe.explain reports, or a "
                f"(forward, backward) pair of them, got {tactic!r}."
            )
        forward, backward = tactics
        return cls(
            backend, forward, backward, bool(batch_invariant), device.current(), scope.current()
        )

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with device.target(self.device), scope.entered(self.tuning):
            yield


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Pass:
    """Everything static about one pass. Routing alone has neither problem nor tactic."""

    backend: str
    device: Device
    problem: Problem | None = None
    tactic: Tactic | None = None
    untargeted: bool = False  # The pass took the XLA backend only because it was traced for a CPU.
    shared: "Pass | None" = None  # For a block's shared experts.


def choose(options: Options, operands: AnyOperands, *directions: Direction) -> list[Pass]:
    """A pass for each direction, all on one backend, since it alone can read what it saves."""
    untargeted = options.backend is None and options.device.platform == "cpu"
    if isinstance(operands, RouteOperands):
        backend = backends.select_for_routing(options.backend, options.device)
        return [Pass(backend.name, options.device, untargeted=untargeted) for _ in directions]
    with options.restored():
        problem = _problem(options, operands)
        problems = [_directed(problem, direction) for direction in directions]
        shared = []
        if isinstance(operands, LayerOperands) and operands.has_shared:
            shared = [_problem(options, operands.shared_part())]
        able = [backends.select(options.backend, problem) for problem in problems + shared]
        backend = able[0] if all(other is able[0] for other in able) else BACKENDS["xla"]
        tactics = [resolve(p, backend, getattr(options, p.direction)).tactic for p in problems]
        beside = [Pass(backend.name, options.device, p, resolve(p, backend).tactic) for p in shared]
    problems = [dataclasses.replace(problem, max_rows=options.max_rows) for problem in problems]
    return [
        Pass(backend.name, options.device, problem, tactic, untargeted, *beside)
        for problem, tactic in zip(problems, tactics, strict=True)
    ]


def choose_for_rounding(options: Options, operands: LayerOperands) -> Pass:
    """The backend of the forward pass, for the rounding of its masters, which has no tactic."""
    with options.restored():
        problem = _problem(options, operands)
    return Pass(backends.select(options.backend, problem).name, options.device, problem)


def _problem(options: Options, operands: Operands) -> Problem:
    flat = jax.eval_shape(functools.partial(flatten_tokens, shape=token_shape(operands)), operands)
    return flat.problem(options.batch_invariant)


def _directed(problem: Problem, direction: Direction) -> Problem:
    """A layer's backward pass takes the tokens as they were before any rounding to fp8."""
    x_format = None if problem.is_layer and direction == "backward" else problem.x_format
    return dataclasses.replace(problem, direction=direction, x_format=x_format)


@functools.partial(jax.jit, static_argnames="width_axes")
def round_masters(chosen: Pass, experts: Experts, width_axes: tuple[str, ...] = ()) -> Copies:
    with device.target(chosen.device):
        return make_copies(experts, BACKENDS[chosen.backend].round_weight, width_axes)


@functools.partial(jax.jit, static_argnames="keep")
def forward(chosen: Pass, operands: AnyOperands, keep: bool) -> tuple[Any, Saved | None]:
    backend, shape = BACKENDS[chosen.backend], token_shape(operands)
    operands = flatten_tokens(operands, shape)
    with device.target(chosen.device):
        if isinstance(operands, RouteOperands):
            result: Any = backend.route(operands)
            saved = Saved(None, result) if keep else None  # type: ignore[arg-type]
        elif isinstance(operands, LayerOperands) and operands.block:
            assert chosen.problem is not None
            tactics = chosen.tactic, chosen.shared and chosen.shared.tactic
            result, saved = backend.block(operands, chosen.problem, *tactics), None
        else:
            assert chosen.problem is not None
            result, saved = backend.forward(operands, chosen.problem, chosen.tactic, keep)
    if chosen.untargeted:
        result = jax.tree.map(backends.warn_if_lowered_for_gpu, result)
    return unflatten_tokens(result, shape), saved


@functools.partial(jax.jit, static_argnames="wanted")
def backward(
    chosen: Pass, operands: AnyOperands, saved: Any, cotangent: Array, wanted: frozenset[str]
) -> Gradients:
    backend, shape = BACKENDS[chosen.backend], token_shape(operands)
    operands, cotangent = flatten_tokens((operands, cotangent), shape)
    with device.target(chosen.device):
        if isinstance(operands, RouteOperands):
            gradients = {"logits": backend.route_backward(operands, saved.routing, cotangent)}
        else:
            assert chosen.problem is not None
            cotangent = cotangent.astype(chosen.problem.dtype)  # A matmul's result may be wider.
            gradients = backend.backward(
                operands, saved, cotangent, chosen.problem, chosen.tactic, wanted
            )
    if chosen.untargeted:  # A program that returns only gradients may never use the result.
        gradients = jax.tree.map(backends.warn_if_lowered_for_gpu, gradients)
    return unflatten_tokens(gradients, shape)
