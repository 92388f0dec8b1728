"""The two ways to run a JAX function that was compiled for a bucket on fewer tokens.

The function's last input is the live token count. Both compile in the background until needed.
"""

import functools
import warnings
from collections.abc import Callable, Sequence

import jax
import numpy as np
import torch
from torch import Tensor

from torch_bridge.dlpack import jax_device, to_jax, to_torch
from torch_bridge.launcher import background
from torch_bridge.launcher.lowering import LaunchList, Spec, precision_for
from torch_bridge.launcher.program import Program, Shapes, dense
from torch_bridge.runtime.tracing import AbstractCall

# Copying one of these at every call is slow enough to warn of.
_WEIGHTS = frozenset({"w1", "w2", "rhs", "scales1", "scales2", "zeros1", "zeros2"})


class Launched:
    """Kernels on torch's stream, given the caller's own memory: nothing is padded."""

    def __init__(self, launch_list: LaunchList, call: AbstractCall, device: torch.device) -> None:
        self.inputs = launch_list.inputs
        self._program = Program(launch_list, device)
        self._counts = _counts(device, call.tokens)
        self._overruns = call.computation.overruns
        self._prepare: list[Callable[[Tensor], Tensor]] = [dense] * len(self.inputs)
        for index, (name, spec) in enumerate(call.inputs):
            if name.removeprefix("shared_") in _WEIGHTS and len(spec.shape) == 3:
                self._prepare[index] = _dense_weight
        self.wait = self._program.wait

    def run(
        self, tensors: Sequence[Tensor], tokens: int, shapes: Shapes, spent: int = 0
    ) -> list[Tensor]:
        """`shapes` are those of the first outputs. The rest keep the bucket's.

        The last `spent` tensors may be overwritten.
        """
        inputs, program = self._operands(tensors, tokens), self._program
        if self._overruns:
            return _trim(program.run(inputs, program.shapes), shapes)
        donated = tuple(range(len(tensors) - spent, len(tensors))) if spent else ()
        return program.run(inputs, shapes + program.shapes[len(shapes) :], donated)

    def run_into(self, tensors: Sequence[Tensor], tokens: int, out: Tensor) -> None:
        self._program.run_into(self._operands(tensors, tokens), out)

    def _operands(self, tensors: Sequence[Tensor], tokens: int) -> list[Tensor]:
        inputs = [prepare(tensor) for prepare, tensor in zip(self._prepare, tensors, strict=False)]
        inputs.append(self._counts(tokens))
        return inputs


class Jitted:
    """An XLA executable, given padded tokens through DLPack."""

    def __init__(self, function: Callable, inputs: Sequence[Spec], device: torch.device) -> None:
        self.inputs, self._device = inputs, device
        sharding = jax.sharding.make_single_device_sharding(jax_device(device))
        with precision_for(inputs):
            lowered = jax.jit(function).lower(
                *(s.abstract().update(sharding=sharding) for s in inputs)
            )
        self._compiled = background.Compilation(
            lambda: [background.threads.submit(lowered.compile)]
        )

    def wait(self) -> Callable[..., list[jax.Array]]:
        return self._compiled.wait()[0]

    def run(
        self, tensors: Sequence[Tensor], tokens: int, shapes: Shapes, spent: int = 0
    ) -> list[Tensor]:
        if capturing(self._device):
            raise RuntimeError(
                "This call runs on JAX's own stream, so a CUDA graph cannot capture it. Only the "
                "Pallas kernels can be captured; a warning at the first call said why they are "
                "not in use."
            )
        arrays = [to_jax(_pad(t, spec)) for t, spec in zip(tensors, self.inputs, strict=False)]
        with precision_for(self.inputs):
            results = self.wait()(*arrays, np.array([tokens], np.int32))
        outputs, taken = [], {array.unsafe_buffer_pointer() for array in arrays}
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            for output in map(to_torch, results):
                # An op's outputs may share memory neither with its inputs nor with each other.
                outputs.append(output.clone() if output.data_ptr() in taken else output)
                taken.add(output.data_ptr())
        return _trim(outputs, shapes)

    def run_into(self, tensors: Sequence[Tensor], tokens: int, out: Tensor) -> None:
        """XLA writes only to memory of its own, so the result is copied."""
        out.copy_(self.run(tensors, tokens, (tuple(out.shape),))[0])


Executable = Launched | Jitted


def capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _pad(tensor: Tensor, spec: Spec) -> Tensor:
    if tensor.shape == spec.shape:
        return tensor
    padded = tensor.new_zeros(spec.shape)
    padded[: len(tensor)] = tensor.detach()
    return padded


def _trim(outputs: list[Tensor], shapes: Shapes) -> list[Tensor]:
    # Autograd would refuse in-place operations on a result that it knew to be a view.
    trimmed = [output[: shape[0]].detach() for output, shape in zip(outputs, shapes, strict=False)]
    return trimmed + outputs[len(shapes) :]


def _dense_weight(weight: Tensor) -> Tensor:
    usable = dense(weight)
    if usable is not weight:
        warnings.warn(
            f"jmoe copies a weight of shape {tuple(weight.shape)} at every call, because it is "
            "strided or misaligned. Replace it with weight.clone(memory_format="
            "torch.contiguous_format).",
            stacklevel=1,
        )
    return usable


@functools.cache
def _counts(device: torch.device, bucket: int) -> Callable[[int], Tensor]:
    """Maps each token count of a bucket to GPU memory that holds that number for good.

    Passing a count then costs no copy, and a captured graph keeps the count that it saw.
    """
    least = bucket // 2 + 1

    def make() -> Tensor:
        counts = torch.arange(least, bucket + 1, dtype=torch.int32)
        return counts.repeat_interleave(4).view(-1, 4).to(device)  # 16 bytes apart.

    # Another thread makes it, out of reach of the memory pool that a graph's warm-up may have set.
    table = background.threads.submit(make).result()
    return functools.lru_cache(maxsize=256)(lambda tokens: table[tokens - least])
