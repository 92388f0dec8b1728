"""The backends by name, and which one a call gets."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jmoe.checks import check_choice
from jmoe.device import Device
from jmoe.masters import Rounding
from jmoe.operands import (
    Aligned,
    AlignOperands,
    Gradients,
    LayerOperands,
    LogitsOperands,
    Operands,
    RouteOperands,
    Saved,
)
from jmoe.pallas.backend import PallasBackend
from jmoe.problem import Problem
from jmoe.quant.format import Parts
from jmoe.routing import Routing
from jmoe.xla.backend import XlaBackend

Tactic = Any  # A frozen dataclass of the backend's own, made of ints, bools and such dataclasses.


class Backend(Protocol):
    """A backend's methods are plain traced functions of non-empty operands.

    `jmoe.transforms` adds JAX's rules above them.
    """

    @property
    def name(self) -> str: ...

    def tactic_type(self, problem: Problem) -> type: ...

    def candidates(self, problem: Problem) -> Sequence[Tactic]:
        """Legal tactics, best first by the cost model. The first is the heuristic's choice."""

    def unavailable(self, device: Device) -> str | None:
        """The reason why the backend can prepare nothing for `device`, or None."""

    def unsupported(self, problem: Problem, tactic: Tactic | None = None) -> str | None:
        """The reason why `problem` cannot run, at all or with `tactic`, or None."""

    def logits(self, operands: LogitsOperands) -> Array: ...

    def route(self, operands: RouteOperands) -> Routing: ...

    def route_backward(self, operands: RouteOperands, routing: Routing, d_weights: Array) -> Array:
        """The gradient of the logits."""

    def align(self, operands: AlignOperands) -> Aligned: ...

    def round_weight(self, master: Array, rounding: Rounding) -> Array | Parts:
        """The bits that a cast or `quantize` gives on the same device."""

    def forward(
        self, operands: Operands, problem: Problem, tactic: Tactic, keep: bool = False
    ) -> tuple[Array, Saved | None]:
        """The result, and with `keep` what `backward` needs. A matmul saves nothing."""

    def block(
        self,
        operands: LayerOperands,
        problem: Problem,
        tactic: Tactic,
        shared_tactic: Tactic | None,
    ) -> Array:
        """The result of a layer that has a `Block`. `problem` is its routed experts'."""

    def backward(
        self,
        operands: Operands,
        saved: Saved | None,
        cotangent: Array,
        problem: Problem,
        tactic: Tactic,
        wanted: frozenset[str],
    ) -> Gradients:
        """The gradients named in `wanted`. No work is done for the others."""


BACKENDS: dict[str, Backend] = {
    "pallas": PallasBackend(interpret=False),
    "interpret": PallasBackend(interpret=True),
    "xla": XlaBackend(),
}


def select(name: str | None, problem: Problem) -> Backend:
    """The backend for a layer or a matmul. A named backend raises, and never falls back."""
    return _select(name, problem.device, problem)


def select_for_routing(name: str | None, device: Device) -> Backend:
    return _select(name, device, None)


def fallback_reason(device: Device, problem: Problem | None = None) -> str | None:
    """Why a call on a GPU that names no backend gets XLA, or None. Routing has no `problem`."""
    return _obstacle(BACKENDS["pallas"], device, problem)


def _obstacle(backend: Backend, device: Device, problem: Problem | None) -> str | None:
    return backend.unsupported(problem) if problem else backend.unavailable(device)


def _select(name: str | None, device: Device, problem: Problem | None) -> Backend:
    check_choice("backend", name, (*BACKENDS, None))
    if name is not None:
        if reason := _obstacle(BACKENDS[name], device, problem):
            raise ValueError(f'backend="{name}" cannot run this call: {reason}. Use backend="xla".')
        return BACKENDS[name]
    if device.platform not in ("cuda", "gpu"):
        return BACKENDS["xla"]
    if reason := fallback_reason(device, problem):
        _warn_once(reason)
        return BACKENDS["xla"]
    return BACKENDS["pallas"]


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f'jmoe is using its slower XLA backend: {reason}. Pass backend="xla" to accept that.',
        stacklevel=2,
    )


def warn_if_lowered_for_gpu(array: Array) -> Array:
    """The identity, for a call that took the XLA backend only because the host has no GPU.

    A call picks its backend while it is traced, and learns only when it is lowered that it is being
    compiled or exported for a GPU.
    """
    return _untargeted.bind(array)


def _lower_untargeted(_: Any, array: Any) -> list[Any]:
    warnings.warn(
        "jmoe is compiling its slower XLA backend for a GPU, because the call was traced for a "
        'CPU. Trace it inside `with jmoe.target("H100")`, or pass backend="xla" to accept that.',
        stacklevel=1,
    )
    return [array]


_untargeted = Primitive("jmoe_untargeted")
_untargeted.def_impl(lambda array: array)
_untargeted.def_abstract_eval(lambda array: array)
mlir.register_lowering(_untargeted, lambda _, array: [array])
mlir.register_lowering(_untargeted, _lower_untargeted, platform="cuda")
