"""What an op does at each call: find its bucket, ask it for an executable, and run that.

Decoding makes thousands of calls a second, so whatever depends only on shapes is cached.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jmoe.tuning import bucket_of
from jmoe.tuning import scope as scopes
from torch_bridge.forks import refuse_if_forked
from torch_bridge.launcher.lowering import Spec
from torch_bridge.launcher.program import Shapes
from torch_bridge.runtime import warmup
from torch_bridge.runtime.bucket import Bucket, Signature, bucket_for
from torch_bridge.runtime.computations import COMPUTATIONS
from torch_bridge.runtime.executables import Executable, capturing
from torch_bridge.runtime.op import Op

# Each weight has the dtype of the rows it multiplies, unless it is a master or this option gives it
# a format.
_WEIGHTS = {"rhs": None} | {f"{p}w{i}": f"{p}format{i}" for p in ("", "shared_") for i in (1, 2)}

_Metadata = tuple[Sequence[int], torch.dtype, torch.device] | None


class _Site(NamedTuple):
    """An op at an exact token count, with its results on the meta device."""

    bucket: Bucket
    tokens: int
    results: list[Tensor]
    shapes: Shapes


def forward(op: Op, args: Sequence[Any], keep: bool = False) -> list[Tensor]:
    """Returns the op's results, and with `keep` its residuals after them."""
    (bucket, tokens, results, shapes), tensors = _locate(op, args)
    if executable := _forward_pass(bucket, tokens, keep):
        return executable.run(tensors, tokens, shapes)
    return [torch.zeros_like(result, device=tensors[0].device) for result in results]


def forward_into(op: Op, args: Sequence[Any]) -> None:
    """Runs an op whose first tensor receives its result."""
    (bucket, tokens, _, _), (out, *tensors) = _locate(op, args)
    if executable := _forward_pass(bucket, tokens, False):
        executable.run_into(tensors, tokens, out)
        # Autograd cannot see a kernel's writes, and must learn that a tensor it saved has changed.
        torch.autograd.graph.increment_version(out)


def _forward_pass(bucket: Bucket, tokens: int, keep: bool) -> Executable | None:
    """Returns None if nothing is to run: the call is empty, or a warm-up only rehearses it."""
    if not tokens:
        return None
    refuse_if_forked()
    if torch._C._current_graph_task_id() != -1:  # Checkpointing is repeating an earlier call.
        scope = bucket.scope.without_tuner()
    else:
        bucket.remember(scope := scopes.current(), keep)
        if scope.tuner is not None and capturing(bucket.signature.device):
            scope = scope.without_tuner()
    if warmup.warming and not warmup.note(bucket.signature, tokens, scope, keep):
        return None
    return bucket.executable(scope, keep)


def backward(
    op: Op,
    args: Sequence[Any],
    cotangent: Tensor,
    residuals: list[Tensor],
    wanted: tuple[str, ...],
    *,
    donated: bool = False,
) -> list[Tensor]:
    (bucket, tokens, results, _), tensors = _locate(op, args)
    sources = [args[op.tensors.index(name)] for name in wanted]
    if not tokens:
        return [source.new_zeros(source.shape) for source in sources]
    refuse_if_forked()
    scope = bucket.scope.without_tuner()
    if warmup.warming:
        warmup.note(bucket.signature, tokens, scope, wanted)
    executable = bucket.executable(scope, wanted)
    extras, device = [cotangent, *residuals], bucket.signature.device
    expected = [Spec.of(results[0]), *executable.inputs[len(tensors) + 1 : -1]]
    if list(map(Spec.of, extras)) != expected or any(t.device != device for t in extras):
        raise ValueError(
            f"The cotangent and residuals of {op.name} must be {expected} on {device}, got "
            f"{[(Spec.of(tensor), tensor.device) for tensor in extras]}."
        )
    shapes = tuple(source.shape for source in sources)
    return executable.run([*tensors, *extras], tokens, shapes, len(residuals) * donated)


def fake_residuals(op: Op, args: Sequence[Any]) -> list[Tensor]:
    """Residuals have the bucket's shapes, so a symbolic token count gains guards that fix it."""
    first = args[0]
    if not COMPUTATIONS[op.name].saves or first.device.type == "meta" or first.shape[0] == 0:
        return []
    tokens = 1
    while first.shape[0] > tokens:
        tokens = bucket_of(tokens + 1)

    def describe(name: str, tensor: Tensor) -> _Metadata:
        shape = list(tensor.shape)
        if name in op.per_token and shape and shape[0] == first.shape[0]:
            shape[0] = tokens
        return tuple(map(int, shape)), tensor.dtype, tensor.device

    metadata = [t if t is None else describe(n, t) for n, t in zip(op.tensors, args, strict=False)]
    options = tuple(int(o) if isinstance(o, torch.SymInt) else o for o in args[len(op.tensors) :])
    residuals = bucket_for(_signature(op, options, metadata)).residuals
    return [first.new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in residuals]


def _locate(op: Op, args: Sequence[Any]) -> tuple[_Site, list[Tensor]]:
    tensors = args[: len(op.tensors)]
    metadata = [None if t is None else (t.shape, t.dtype, t.device) for t in tensors]
    return _site(op, args[len(tensors) :], *metadata), [t for t in tensors if t is not None]


@functools.lru_cache(maxsize=8192)
def _site(op: Op, options: tuple[Any, ...], *metadata: _Metadata) -> _Site:
    signature = _signature(op, options, metadata)
    bucket = bucket_for(signature.with_tokens(bucket_of(signature.tokens)))
    tensors = [m and torch.empty(m[0], dtype=m[1], device="meta") for m in metadata]
    results = op.results(*tensors, *options)
    tokens = 0 if op.writes_out and not results[0].numel() else signature.tokens
    return _Site(bucket, tokens, results, tuple(tuple(r.shape) for r in results))


def _signature(op: Op, options: tuple[Any, ...], metadata: Sequence[_Metadata]) -> Signature:
    """Makes the checks that jmoe cannot, or would word for JAX."""
    given = {name: m for name, m in zip(op.tensors, metadata, strict=True) if m is not None}
    first, (first_shape, _, device) = next(iter(given.items()))
    rows = "x" if "x" in given and "x_scales" not in given else first
    op.check_devices(m[2] if m else None for m in metadata)
    settings: dict[Any, Any] = dict(zip(op.options, options, strict=True))
    for name, (shape, dtype, _) in given.items():
        if (axes := op.per_token.get(name)) and len(shape) != axes:
            raise ValueError(
                f"{name} must have {axes} axes, tokens first, got shape {tuple(shape)}. Reshape it."
            )
        if axes and shape[0] != first_shape[0]:
            raise ValueError(
                f"{first} has {first_shape[0]} tokens but {name} has {shape[0]}; they must agree."
            )
        plain = name in _WEIGHTS and not (settings.get(_WEIGHTS[name]) or "compute" in settings)
        if plain and dtype != given[rows][1]:
            raise TypeError(
                f"{rows} is {given[rows][1]} but {name} is {dtype}, and they must agree. The "
                "kernels take bfloat16 and float16, so cast any float32 tensor with .to(), or call "
                "under torch.autocast. Quantised weights need a quant_config, and master weights "
                "compute=."
            )
    specs = tuple(
        (name, Spec(tuple(shape), str(dtype).removeprefix("torch.")))
        for name, (shape, dtype, _) in given.items()
    )
    return Signature(op, options, specs, device)
