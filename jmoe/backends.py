"""The backends by name, and which one a call gets."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jax import Array

from jmoe.checks import check_choice
from jmoe.device import Device
from jmoe.operands import Gradients, Operands, RouteOperands, Saved
from jmoe.pallas.backend import PallasBackend
from jmoe.problem import Problem
from jmoe.routing import Routing
from jmoe.xla.backend import XlaBackend

Tactic = Any  # A frozen dataclass of the backend's own, made of ints, bools and such dataclasses.


class Backend(Protocol):
    """Plain traced functions of non-empty operands. `transforms` adds JAX's rules above them."""

    @property
    def name(self) -> str: ...

    def tactic_type(self, problem: Problem) -> type: ...

    def candidates(self, problem: Problem) -> Sequence[Tactic]:
        """Legal tactics, best first by the cost model. The first is the heuristic's choice."""

    def unavailable(self, device: Device) -> str | None:
        """Why nothing can be prepared for `device`."""

    def unsupported(self, problem: Problem, tactic: Tactic | None = None) -> str | None:
        """Why `problem` cannot run, at all or with `tactic`."""

    def route(self, operands: RouteOperands) -> Routing: ...

    def route_backward(self, operands: RouteOperands, routing: Routing, d_weights: Array) -> Array:
        """The gradient of the logits."""

    def forward(
        self, operands: Operands, problem: Problem, tactic: Tactic, keep: bool = False
    ) -> tuple[Array, Saved | None]:
        """The result, and with `keep` what `backward` needs. A matmul saves nothing."""

    def backward(
        self,
        operands: Operands,
        saved: Saved | None,
        cotangent: Array,
        problem: Problem,
        tactic: Tactic,
        wanted: frozenset[str],
    ) -> Gradients:
        """The gradients named in `wanted`, and no work for the others."""


BACKENDS: dict[str, Backend] = {
    "pallas": PallasBackend(interpret=False),
    "interpret": PallasBackend(interpret=True),
    "xla": XlaBackend(),
}


def select(name: str | None, problem: Problem) -> Backend:
    """The backend for a layer or a matmul. A named one raises rather than fall back."""
    return _select(name, problem.device, lambda backend: backend.unsupported(problem))


def select_for_routing(name: str | None, device: Device) -> Backend:
    return _select(name, device, lambda backend: backend.unavailable(device))


def _select(name: str | None, device: Device, obstacle: Callable[[Backend], str | None]) -> Backend:
    check_choice("backend", name, (*BACKENDS, None))
    if name is not None:
        if reason := obstacle(BACKENDS[name]):
            raise ValueError(f'backend="{name}" cannot run this call: {reason}. Use backend="xla".')
        return BACKENDS[name]
    if device.platform not in ("cuda", "gpu"):
        return BACKENDS["xla"]
    if reason := obstacle(BACKENDS["pallas"]):
        _warn_once(reason)
        return BACKENDS["xla"]
    return BACKENDS["pallas"]


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f'jmoe is using its slower XLA backend: {reason}. Pass backend="xla" to accept that.',
        stacklevel=2,
    )
