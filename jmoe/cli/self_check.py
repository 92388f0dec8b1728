"""A few seeded calls that between them run every kernel and every kind of weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmoe import api, reference
from jmoe.backends import BACKENDS
from jmoe.cli.common import FP8_TOLERANCE, TOLERANCES
from jmoe.cli.recording import oracle, relative_error
from jmoe.experts import Experts
from jmoe.layer import Layer
from jmoe.lora import LoRA
from jmoe.operands import AlignOperands
from jmoe.quant.weight import QuantizedWeight, dequantize, quantize
from jmoe.routing import Router

Inputs = dict[str, Any]

_QUICK = {"xla_gpu_autotune_level": 0}  # Tuning the oracle's matmuls would take most of the time.


class Check(NamedTuple):
    """`call(inputs, backend)` must be within `bound` of the oracle, which is `call(inputs, None)`.

    The gradients of the inputs that are named in `trained` get twice that bound.
    """

    call: Callable[[Inputs, str | None], Any]
    inputs: Inputs
    bound: float
    trained: tuple[str, ...] = ()

    def results(self, inputs: Inputs, backend: str | None) -> tuple[Any, Inputs]:
        """The call's result and its gradients."""
        if not self.trained:
            return self.call(inputs, backend), {}
        varied = {name: inputs[name] for name in self.trained}
        y, pull_back = jax.vjp(lambda varied: self.call(inputs | varied, backend), varied)
        return y, pull_back(_normal(0, *y.shape).astype(y.dtype))[0]

    def errors(self, backend: str) -> dict[str, tuple[float, float]]:
        """The relative error of the result, and of the worst gradient, each with its bound."""
        found, expected = (
            jax.jit(functools.partial(self.results, backend=name), compiler_options=_QUICK)(
                self.inputs
            )
            for name in (backend, None)
        )
        result, gradients = map(jax.tree.leaves, jax.tree.map(relative_error, found, expected))
        errors = {"result": (float(np.max(result)), self.bound)}  # Unlike `max`, it keeps a NaN.
        if gradients:
            errors["gradients"] = float(np.max(gradients)), 2 * self.bound
        return errors


def _normal(seed: int, *shape: int, scale: float = 1, dtype: str = "bfloat16") -> Array:
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return jax.device_put((scale * values).astype(jnp.dtype(dtype)))


def _call_layer(inputs: Inputs, backend: str | None) -> Array:
    if backend is None:
        return reference.fused_moe(router=Router(2), **inputs)
    return api.fused_moe(router=Router(2), backend=backend, **inputs)


def _layer(
    tokens: int,
    model: int = 128,
    hidden: int = 192,
    *,
    dtype: str = "bfloat16",
    layout: str = "in_out",
    biases: bool = False,
    trained: tuple[str, ...] = (),
) -> Check:
    """A layer of three experts whose outputs are near 1."""
    normal = functools.partial(_normal, dtype=dtype)
    w1 = normal(1, 3, model, 2 * hidden, scale=model**-0.5)
    w2 = normal(2, 3, hidden, model, scale=2 * hidden**-0.5)
    experts = Experts(w1, w2) if layout == "in_out" else Experts(w1.mT, w2.mT, layout="out_in")
    if biases:
        bias1, bias2 = normal(3, 3, 2 * hidden, scale=0.5), normal(4, 3, model, scale=0.5)
        experts = dataclasses.replace(experts, bias1=bias1, bias2=bias2)
    logits = normal(5, tokens, 3, dtype="float32")
    inputs = {"x": normal(6, tokens, model), "logits": logits, "experts": experts}
    return Check(_call_layer, inputs, TOLERANCES[dtype], trained)


def _quantised(check: Check, w1: str, w2: str, group: int | None = None) -> Check:
    """The layer with its weights in those formats, and their optional parts. `group` is w1's."""
    experts = check.inputs["experts"]
    first, second = experts.quantize(w1, group=group).w1, experts.quantize(w2).w2
    experts = dataclasses.replace(experts, w1=_with_extras(first), w2=_with_extras(second))
    bound = FP8_TOLERANCE if w1.startswith("fp8") else check.bound
    return check._replace(inputs=check.inputs | {"experts": experts}, bound=bound)


def _with_extras(weight: QuantizedWeight) -> QuantizedWeight:
    if weight.format == "fp8_tensor":
        return dataclasses.replace(weight, input_scale=jnp.float32([0.1]))
    if weight.format == "int4":
        count, outputs, groups = weight.scales.shape
        pairs = np.random.default_rng(7).choice([0x78, 0x89, 0x97], (count, outputs // 2, groups))
        return dataclasses.replace(weight, zeros=jnp.uint8(pairs))
    return weight


def _prepared(check: Check) -> Check:
    return check._replace(inputs=check.inputs | {"experts": check.inputs["experts"].prepare()})


def _in_w4a8(check: Check) -> Check:
    experts = check.inputs["experts"]
    first, second = (experts.quantize(format, activations="fp8") for format in ("int4", "mxfp4"))
    inputs = check.inputs | {"experts": dataclasses.replace(first, w2=second.w2)}
    return check._replace(inputs=inputs, bound=FP8_TOLERANCE)


def _with_masters(check: Check, compute: str) -> Check:
    """The layer on float32 masters. Their values lie between those of bfloat16."""
    experts = jax.tree.map(lambda w: np.float32(w) * np.float32(1.003), check.inputs["experts"])
    inputs = check.inputs | {"experts": dataclasses.replace(experts, compute=compute)}
    bound = FP8_TOLERANCE if compute.startswith("fp8") else check.bound
    return check._replace(inputs=inputs, bound=bound)


def _adapted(check: Check) -> Check:
    """The layer with three adapters, which some tokens lack. All experts share their `a1`."""
    (count, hidden, model), tokens = check.inputs["experts"].w2.shape, len(check.inputs["x"])
    shapes = (1, 16, model), (count, 2 * hidden, 16), (count, 4, hidden), (count, model, 4)
    factors = (_normal(8 + i, 3, *s, scale=0.8 * s[-1] ** -0.5) for i, s in enumerate(shapes))
    ids = np.arange(tokens, dtype=np.int32) % 4 - 1
    return check._replace(inputs=check.inputs | {"lora": LoRA(*factors), "adapter_ids": ids})


def _block(tokens: int, format: str | None = None, joins: bool = True) -> Check:
    """A `Layer` with a gated shared expert, which `joins` the routed ones if it is stored alike."""

    def call(inputs: Inputs, backend: str | None) -> Array:
        layer, x = inputs["layer"], inputs["x"]
        return layer(x, backend=backend) if backend else oracle(layer, x)

    experts = _layer(tokens, 256, 256, layout="out_in").inputs["experts"]
    shared = jax.tree.map(lambda w: w[:1], _layer(1, 256, 512, layout="out_in").inputs["experts"])
    if format:
        experts, shared = experts.quantize(format), shared.quantize(format) if joins else shared
    rows = _normal(7, 4, 256, scale=0.1)
    layer = Layer(
        router_weight=rows[1:],
        router=Router(2),
        experts=experts,
        shared=shared,
        shared_gate=rows[:1],
    )
    return Check(call, {"layer": layer, "x": _normal(9, tokens, 256)}, TOLERANCES["bfloat16"])


def _matmul(masked: bool) -> Check:
    def call(inputs: Inputs, backend: str | None) -> Array:
        lhs, rhs, sizes = inputs["lhs"], inputs["rhs"], jnp.int32([40, 40])
        if backend is None:
            return jnp.matmul(jnp.float32(lhs), jnp.float32(rhs), precision="highest")
        if masked:
            return api.masked_matmul(lhs, rhs, sizes, backend=backend)
        product = api.grouped_matmul(lhs.reshape(80, -1), rhs, sizes, backend=backend)
        return product.reshape(2, 40, -1)

    inputs = {"lhs": _normal(1, 2, 40, 128), "rhs": _normal(2, 2, 128, 64)}
    return Check(call, inputs, TOLERANCES["bfloat16"], ("lhs", "rhs"))


def _fp8_rows() -> Check:
    """Rows that arrive in fp8, in blocks so small that every generation widens them first."""

    def call(inputs: Inputs, backend: str | None) -> Array:
        lhs, scales, rhs = inputs["lhs"], inputs["scales"], inputs["rhs"]
        if backend is None:
            rows = jnp.float32(lhs) * scales.repeat(32, axis=2)
            return jnp.matmul(rows, dequantize(rhs), precision="highest")
        return api.masked_matmul(lhs, rhs, jnp.int32([40, 40]), lhs_scales=scales, backend=backend)

    inputs = {
        "lhs": _normal(1, 2, 40, 128, dtype="float8_e4m3fn"),
        "scales": jnp.exp(_normal(2, 2, 40, 4, dtype="float32")),
        "rhs": quantize(_normal(3, 2, 128, 64), "fp8_block", group=32),
    }
    return Check(call, inputs, TOLERANCES["bfloat16"])


def _alignment() -> Check:
    """Its results are integers, which the XLA backend gives exactly."""

    def call(inputs: Inputs, backend: str | None) -> Any:
        return BACKENDS[backend or "xla"].align(AlignOperands(inputs["ids"], experts=5, block=4))

    return Check(call, {"ids": np.random.default_rng(0).integers(-1, 5, (19, 2), np.int32)}, 0)


_FROZEN = "x", "logits"
_ALL = *_FROZEN, "experts"

CHECKS: dict[str, Callable[[], Check]] = {
    "one-token": lambda: _layer(1),
    "gemv": lambda: _layer(1, layout="out_in", biases=True),
    "quantised-gemv": lambda: _prepared(_quantised(_layer(1, 256, 256), "fp8_block", "mxfp4")),
    "decoding": lambda: _layer(9, layout="out_in"),
    "training": lambda: _layer(1200, dtype="float16", biases=True, trained=_ALL),
    "block-fp8": lambda: _quantised(_layer(2000, 256, 256), "fp8_block", "fp8_block"),
    "fp8-by-row": lambda: _quantised(_layer(19, 256, 256), "fp8_channel", "fp8_tensor"),
    "fp4": lambda: _quantised(_layer(19, 256, 256), "mxfp4", "nvfp4"),
    "integers": lambda: _quantised(_layer(19, 256, 256, trained=_FROZEN), "int4", "int8", 64),
    "prepared": lambda: _prepared(_quantised(_layer(19, trained=_FROZEN), "int4", "nvfp4", 64)),
    "w4a8": lambda: _in_w4a8(_layer(300, 256, 256)),
    "adapters": lambda: _adapted(_layer(2100, trained=(*_ALL, "lora"))),
    "odd-widths": lambda: _adapted(_layer(70, 88, 176, biases=True, trained=(*_ALL, "lora"))),
    "odd-4-bits": lambda: _quantised(_layer(70, 96, 352, trained=_FROZEN), "int4", "mxfp4", 32),
    "odd-fp8": lambda: _quantised(_layer(70, 176, 96), "fp8_block", "fp8_channel", 32),
    "masters": lambda: _with_masters(_layer(70, trained=_ALL), "bfloat16"),
    "quantised-masters": lambda: _with_masters(_layer(70, layout="out_in", trained=_ALL), "int8"),
    "fp8-training": lambda: _with_masters(_layer(1100, 2048, 1024, trained=_ALL), "fp8_block"),
    "block": lambda: _block(9),
    "one-token-block": lambda: _block(1, "mxfp4"),
    "unlike-block": lambda: _block(2000, "int8", joins=False),
    "grouped": lambda: _matmul(masked=False),
    "masked": lambda: _matmul(masked=True),
    "fp8-rows": _fp8_rows,
    "alignment": _alignment,
}
