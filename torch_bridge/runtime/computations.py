"""What each op computes, as traced JAX functions."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jmoe import arguments, backends, device
from jmoe.activations import ActivationSpec, SwiGLU
from jmoe.experts import Experts, Weight
from jmoe.gates import ClampedAfterSiLU, SoftCapped
from jmoe.lora import LoRA
from jmoe.masters import needs_copies
from jmoe.operands import (
    BatchedOperands,
    Block,
    Gradients,
    LayerOperands,
    LogitsOperands,
    MatmulOperands,
    RouteOperands,
)
from jmoe.quant.fp8 import E4M3
from jmoe.quant.weight import QuantizedWeight
from jmoe.routing import FiniteRouter, Router, Routing
from jmoe.transforms import passes
from jmoe.transforms.passes import Direction, Options, Pass
from torch_bridge.runtime import align

_PARTS = "scales", "zeros", "global_scale", "input_scale"
# The arguments that the shared experts have too, under names that start with "shared_".
_OF_EXPERTS = (
    "halves",
    "layout",
    *(f"{n}{i}" for n in ("w", "bias", "format", *_PARTS) for i in (1, 2)),
)


class Call(SimpleNamespace):
    """An op's arguments by name, with arrays in place of tensors, and `live_tokens`."""

    def __getattr__(self, name: str) -> Any:
        """Gives None for a tensor that is absent, and for an argument that this op lacks."""
        return None

    def with_(self, **changes: Any) -> "Call":
        return Call(**vars(self) | changes)


@dataclasses.dataclass(frozen=True)
class Computation:
    operands: Callable[[Call], Any]  # Checks the call, and arranges it for a backend.
    saves: bool = True  # Whether the backward pass needs more than the operands.
    overruns: bool = False  # Whether the kernels write results for the whole bucket.

    def choose(self, call: Call, operands: Any, directions: Sequence[Direction]) -> list[Pass]:
        """Picks the backend and tactics, on the targeted device and under the current scope."""
        options = Options.capture(call.backend, batch_invariant=call.batch_invariant)
        return passes.choose(options, operands, *directions)

    def forward(self, call: Call, chosen: Pass, keep: bool) -> tuple[list[Array], Any]:
        """Returns the results, and with `keep` a pytree for `backward`."""
        results, saved = passes.forward(chosen, self.operands(call), keep)
        return jax.tree.leaves(results), saved

    def backward(
        self, call: Call, chosen: Pass, saved: Any, cotangent: Array, wanted: frozenset[str]
    ) -> Gradients:
        return passes.backward(chosen, self.operands(call), saved, cotangent, wanted)


class _Alignment(Computation):
    def choose(self, call: Call, operands: Any, directions: Sequence[Direction]) -> list[Pass]:
        card = device.current()
        return [Pass(backends.select_for_routing(call.backend, card).name, card)]

    def forward(self, call: Call, chosen: Pass, keep: bool) -> tuple[list[Array], Any]:
        return list(align.align_blocks(call, chosen.backend)), None


class _Logits(_Alignment):
    def forward(self, call: Call, chosen: Pass, keep: bool) -> tuple[list[Array], Any]:
        return [backends.BACKENDS[chosen.backend].logits(self.operands(call))], None


class _Outer(Computation):
    """The gradient of a grouped matmul's weights, for which `rhs` is the cotangent."""

    def choose(self, call: Call, operands: Any, directions: Sequence[Direction]) -> list[Pass]:
        return super().choose(call, operands, ["backward"])

    def forward(self, call: Call, chosen: Pass, keep: bool) -> tuple[list[Array], Any]:
        return [self.backward(call, chosen, None, call.rhs, frozenset({"rhs"}))["rhs"]], None


class _Layer(Computation):
    def backward(
        self, call: Call, chosen: Pass, saved: Any, cotangent: Array, wanted: frozenset[str]
    ) -> Gradients:
        """The op has two tensors where jmoe has a (gate, up) pair."""
        for name, format in ("w1", call.format1), ("w2", call.format2):
            if format and name in wanted:
                raise ValueError(f'{name} is in "{format}", which takes no gradient. Detach it.')
        whole = frozenset(name.removesuffix("_up") for name in wanted)
        found = super().backward(call, chosen, saved, cotangent, whole)
        for name in whole & {"a1", "b1"}:
            if isinstance(found[name], tuple):
                found[name], found[f"{name}_up"] = found[name]
        return found


class _OnMasters(_Layer):
    """Rounds the masters first, and keeps their copies for the backward pass."""

    def forward(self, call: Call, chosen: Pass, keep: bool) -> tuple[list[Array], Any]:
        experts = self.operands(call).experts
        copies = passes.round_masters(chosen, experts) if needs_copies(experts) else None
        results, saved = super().forward(call.with_(copies=copies), chosen, keep)
        return results, (copies, saved) if keep else None

    def backward(
        self, call: Call, chosen: Pass, saved: Any, cotangent: Array, wanted: frozenset[str]
    ) -> Gradients:
        copies, saved = saved
        return super().backward(call.with_(copies=copies), chosen, saved, cotangent, wanted)


def _layer(call: Call) -> LayerOperands:
    routed = call.logits is None
    if (call.weights is not None, call.ids is not None) != (routed, routed):
        raise ValueError("The layer takes either weights and ids, or logits and top_k.")
    routing: Routing | RouteOperands = Routing(call.weights, call.ids)
    if not routed:
        routing = RouteOperands(call.logits, _router(call, Router), call.mask)
    elif call.mask is not None or call.selection_bias is not None:
        raise ValueError("A mask or a selection bias needs logits. Give padding an id of -1.")
    operands = arguments.layer_operands(
        call.x,
        routing,
        _experts(call),
        call.expert_map,
        _lora(call),
        call.adapter_ids,
        call.x_scales,
        _result_dtype(call),
    )
    return operands._replace(live_tokens=call.live_tokens, copies=call.copies)


def _block(call: Call) -> LayerOperands:
    _result_dtype(call)
    shared = None
    if call.shared_w1 is not None:
        own = {name: getattr(call, f"shared_{name}") for name in _OF_EXPERTS}
        shared = _experts(call.with_(**own, weight_on_input=False))
    block = Block(call.router_weight, call.router_bias, shared, call.shared_gate)
    operands = arguments.block_operands(
        call.x, block, _router(call, Router), call.mask, _experts(call), expert_map=call.expert_map
    )
    return operands._replace(live_tokens=call.live_tokens)


def _logits(call: Call) -> LogitsOperands:
    operands = arguments.logits_operands(call.x, call.router_weight, call.router_bias)
    options = {"live_tokens": call.live_tokens, "batch_invariant": call.batch_invariant}
    return dataclasses.replace(operands, **options)


def _batched(call: Call) -> BatchedOperands:
    experts = _experts(call)
    return arguments.batched_operands(
        call.x, experts, call.counts, call.x_scales, _result_dtype(call)
    )


def _result_dtype(call: Call) -> str:
    """Checks `out`. It decides the dtype only for tokens that come in fp8."""
    dtype = call.x.dtype.name
    if call.x_scales is None and dtype == E4M3:
        raise TypeError(f"Tokens in {E4M3} need their x_scales.")
    if call.out is None:
        return dtype
    if call.out.shape != call.x.shape:
        raise ValueError(
            f"out must have the shape of x, but they have shapes {call.out.shape} and "
            f"{call.x.shape}, with any token count rounded up to its bucket."
        )
    if call.x_scales is None and call.out.dtype != dtype:
        raise TypeError(f"out must have the result's dtype, {dtype}, got {call.out.dtype}.")
    return call.out.dtype


def _experts(call: Call) -> Experts:
    return Experts(
        _weight(call, 1, call.halves),
        _weight(call, 2, False if call.format2 == "fp8_block" else None),
        bias1=call.bias1,
        bias2=call.bias2,
        activation=_activation(call),
        gate=call.gate,
        layout=call.layout,
        weight_on_input=call.weight_on_input,
        compute=call.compute,
    )


def _lora(call: Call) -> LoRA | None:
    a1 = call.a1 if call.a1_up is None else (call.a1, call.a1_up)
    b1 = call.b1 if call.b1_up is None else (call.b1, call.b1_up)
    factors = a1, b1, call.a2, call.b2
    return LoRA(*factors) if jax.tree.leaves(factors) else None


def _weight(call: Call, number: int, halves: bool | None) -> Weight:
    parts = {name: getattr(call, f"{name}{number}") for name in _PARTS}
    values, format = getattr(call, f"w{number}"), getattr(call, f"format{number}")
    if format is not None:
        format, activations = format.removesuffix("/w4a8"), "fp8" if "/w4a8" in format else None
        format, prepared = format.removesuffix("/prepared"), format.endswith("/prepared")
        parts |= {"halves": halves, "activations": activations, "prepared": prepared}
        return QuantizedWeight(format, values, **parts)
    if jax.tree.leaves(parts):
        raise ValueError(f"w{number} has scales or zero points, but format{number} is None.")
    return values


def _grouped_matmul(call: Call, out_dtype: str | None = None) -> MatmulOperands:
    operands = arguments.matmul_operands(
        call.lhs, call.rhs, call.ends, call.layout, cumulative=True, out_dtype=out_dtype
    )
    return dataclasses.replace(operands, live_tokens=call.live_tokens)


def _grouped_outer(call: Call) -> MatmulOperands:
    # No kernel reads these weights, so they are never made.
    unread = jnp.zeros((call.ends.size, call.lhs.shape[1], call.rhs.shape[1]), call.lhs.dtype)
    return _grouped_matmul(call.with_(rhs=unread, layout="in_out"))


def _route(call: Call) -> RouteOperands:
    operands = arguments.route_operands(call.logits, _router(call, FiniteRouter), call.mask)
    return operands._replace(live_tokens=call.live_tokens)


def _router(call: Call, kind: type[Router]) -> Router:
    given = {field.name: getattr(call, field.name) for field in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in given.items() if value is not None})


COMPUTATIONS = {
    "fused_experts": _Layer(_layer),
    "fused_moe": _Layer(_layer),
    "layer": _Layer(_layer),
    "master_layer": _OnMasters(_layer),
    "layer_out": _Layer(_layer),
    "block_out": Computation(_block),
    "router_logits": _Logits(_logits),
    "batched_out": Computation(_batched),
    "grouped_matmul": Computation(_grouped_matmul, saves=False),
    "grouped_matmul_float32": Computation(functools.partial(_grouped_matmul, out_dtype="float32")),
    "grouped_outer": _Outer(_grouped_outer),
    "route": Computation(_route),
    "align_blocks": _Alignment(align.check, overruns=True),
}


def _activation(call: Call) -> ActivationSpec:
    if call.activation == "swiglu":
        return SwiGLU(call.alpha, call.beta, call.limit)
    if call.activation == "situ":
        if not (call.alpha > 0 and call.beta >= 0 and call.limit is None):
            raise ValueError(
                '"situ" takes a positive alpha, a beta of at least 0 and no limit, got '
                f"{call.alpha}, {call.beta} and {call.limit}."
            )
        return SoftCapped(call.alpha, call.beta)
    if (call.alpha, call.beta) != (1, 0):
        raise ValueError(f'alpha and beta belong to "swiglu" and "situ", not {call.activation!r}.')
    if call.activation == "swiglu_step":
        if call.limit is None or not call.limit > 0:
            raise ValueError(f'"swiglu_step" needs a positive limit, got {call.limit}.')
        return ClampedAfterSiLU(call.limit)
    if call.limit is not None:
        raise ValueError(f'Only "swiglu" and "swiglu_step" take a limit, not {call.activation!r}.')
    return str(call.activation)
