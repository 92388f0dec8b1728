"""What the search needs of a device, and the version of it that JAX provides."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import filelock
import jax
import jax.numpy as jnp
import numpy as np

from jmoe.device import Device

Buffer = Any  # The runner's own kind of array.
Case = dict[str, Buffer]  # The arguments of one call.
Specs = dict[str, jax.ShapeDtypeStruct]
Function = Callable[[dict[str, jax.Array]], list[jax.Array]]
Timer = Callable[[int], float]  # Seconds for that many passes over all cases.


class Executable(Protocol):
    def run(self, case: Case) -> list[Buffer]: ...

    def timer(self, cases: Sequence[Case]) -> Timer:
        """Calls must follow one another with no host time in between."""


class Runner(Protocol):
    """Owns scratch arrays and a clock on one device. Hashable, and used from several threads."""

    def refusal(self, target: Device) -> str | None:
        """Why nothing can be timed for `target` now. Asked on the thread that made the call."""

    def exclusive(self) -> AbstractContextManager[Any]:
        """Held around all work on the device, which is when scratch arrays exist."""

    def compile(self, function: Function, specs: Specs, cases: int) -> Executable: ...

    def upload(self, array: np.ndarray) -> Buffer: ...

    def normal(self, spec: jax.ShapeDtypeStruct, deviation: float, seed: int) -> Buffer: ...

    def repeat(self, values: np.ndarray, shape: tuple[int, ...]) -> Buffer:
        """An array that is filled with `values` over and over, in their dtype."""

    def row_norms(self, array: Buffer, minus: Buffer | None = None) -> np.ndarray:
        """The L2 norm of each slice along the first axis."""


Provider = Callable[[str], Runner]  # Given a backend's name.
_provider: contextvars.ContextVar[Provider | None] = contextvars.ContextVar("runners", default=None)


@contextlib.contextmanager
def provided_by(provider: Provider) -> Iterator[None]:
    """For callers such as torch, whose GPU JAX may not see."""
    token = _provider.set(provider)
    try:
        yield
    finally:
        _provider.reset(token)


def current(backend: str) -> Runner:
    if provider := _provider.get():
        return provider(backend)
    default = jax.config.jax_default_device
    named = default is None or isinstance(default, str)
    return JaxRunner(jax.local_devices(backend=default)[0] if named else default)


def gpu_lock(ordinal: int) -> filelock.FileLock:
    """Keeps processes that tune on one card from timing each other's kernels."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    card = visible.split(",")[ordinal].strip().replace("/", "-") if visible else ordinal
    return filelock.FileLock(Path(tempfile.gettempdir(), f"jmoe-{os.getuid()}-gpu-{card}.lock"))


@dataclasses.dataclass(frozen=True)
class JaxRunner:
    device: Any  # A jax.Device.

    def refusal(self, target: Device) -> str | None:
        if target.kind != self.device.device_kind:
            return f"the call is for {target.kind}, but JAX runs on {self.device.device_kind}"
        return None

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        on_gpu = self.device.platform == "gpu"
        lock = gpu_lock(self.device.local_hardware_id) if on_gpu else contextlib.nullcontext()
        with lock, jax.default_device(self.device):
            yield

    def compile(self, function: Function, specs: Specs, cases: int) -> Executable:
        # A GPU can finish a layer sooner than the host can start the next, so all cases go in one
        # executable. A CPU would run those side by side.
        length = 1 if self.device.platform == "cpu" else cases
        chain = jax.jit(functools.partial(_in_order, jax.jit(function)))
        with jax.default_device(self.device):
            return _Chain(chain.lower([specs] * length).compile(), length)

    def upload(self, array: np.ndarray) -> Buffer:
        return jnp.asarray(array)

    def normal(self, spec: jax.ShapeDtypeStruct, deviation: float, seed: int) -> Buffer:
        # Repeating a prime number of values is quicker than JAX's generator, to compile and to
        # run, and still gives every row different ones.
        values = np.random.default_rng(seed).normal(0, deviation, min(spec.size, 65537))
        return self.repeat(values.astype(spec.dtype), spec.shape)

    def repeat(self, values: np.ndarray, shape: tuple[int, ...]) -> Buffer:
        return _repeat(values, shape)

    def row_norms(self, array: Buffer, minus: Buffer | None = None) -> np.ndarray:
        return np.asarray(_row_norms(array, minus))


def _in_order(function: Function, cases: list[Case]) -> list[list[jax.Array]]:
    results = [function(cases[0])]
    for case in cases[1:]:
        # Else XLA runs every call's first kernel before any call's second.
        results[-1], case = jax.lax.optimization_barrier((results[-1], case))
        results.append(function(case))
    return results


_repeat = jax.jit(jnp.resize, static_argnums=1)


@jax.jit
def _row_norms(array: jax.Array, minus: jax.Array | None) -> jax.Array:
    values = array.astype(jnp.float32)
    if minus is not None:
        values -= minus.astype(jnp.float32)
    return jnp.linalg.vector_norm(values.reshape(len(values), -1), axis=1)


@dataclasses.dataclass(frozen=True)
class _Chain:
    compiled: Callable[[list[Case]], list[list[jax.Array]]]
    length: int

    def run(self, case: Case) -> list[Buffer]:
        return jax.block_until_ready(self.compiled([case] * self.length))[0]

    def timer(self, cases: Sequence[Case]) -> Timer:
        batches = [list(batch) for batch in itertools.batched(cases, self.length)]

        def seconds(passes: int) -> float:
            *earlier, last = batches * passes
            start = time.perf_counter()
            for batch in earlier:
                # Dropping results frees their addresses: at new ones XLA rebuilds its CUDA graph.
                self.compiled(batch)
            jax.block_until_ready(self.compiled(last))  # The device runs executables in order.
            return time.perf_counter() - start

        return seconds
