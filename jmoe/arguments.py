"""Checks each public call's arguments, and arranges them as a backend's operands."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmoe.checks import (
    LAYOUTS,
    check_array,
    check_choice,
    check_dtype,
    check_fixed_shape,
    check_type,
)
from jmoe.experts import (
    Experts,
    Weight,
    check_experts,
    check_weight,
    in_out,
    layout_hint,
    other_layout,
)
from jmoe.lora import LoRA, check_lora
from jmoe.masters import schemes_of
from jmoe.operands import (
    BatchedOperands,
    Block,
    LayerOperands,
    LogitsOperands,
    MaskedOperands,
    MatmulOperands,
    Rounded,
    RouteOperands,
)
from jmoe.quant import fp8
from jmoe.quant.format import check_part, group_count
from jmoe.quant.weight import QuantizedWeight
from jmoe.routing import MAX_TOP_K, Router, Routing, check_expert_count, check_router

MAX_ROWS = 2**31 - 1


def route_operands(logits: Array, router: Router, mask: Array | None = None) -> RouteOperands:
    """Checks the arguments of `route`."""
    check_type("router", router, Router)
    _check_tokens("logits", logits, "floating")
    check_router(router, logits.shape[-1])
    try:
        _check_rows(math.prod(logits.shape[:-1]) * router.top_k)
    # XLA can route a symbolic count if it has a bound.
    except jax.errors.InconclusiveDimensionOperation:
        check_fixed_shape("logits", logits)
    if mask is not None:
        check_array("mask", mask, "boolean", logits.shape[:-1])
    return RouteOperands(logits, router, mask)


def layer_operands(
    x: Array,
    routing: Routing | RouteOperands,
    experts: Experts,
    expert_map: Array | None = None,
    lora: LoRA | None = None,
    adapter_ids: Array | None = None,
    x_scales: Array | None = None,
    dtype: str = "bfloat16",
) -> LayerOperands:
    """Checks the arguments of `fused_experts` or `fused_moe`.

    With `x_scales`, x is in e4m3 already, and `dtype` is that of the result.
    """
    rounded = _checked_experts(x, experts, x_scales, dtype)
    choices, owner = experts.w2.shape[0], "the weights hold"
    if expert_map is not None:
        check_array("expert_map", expert_map, "integer")
        if expert_map.ndim != 1:
            raise ValueError(f"expert_map must have one axis, got shape {expert_map.shape}.")
        choices, owner = expert_map.shape[0], "expert_map covers"
        check_expert_count("expert_map", choices)
    if isinstance(routing, RouteOperands):
        _check_tokens("logits", routing.logits, "floating", x)
        if routing.logits.shape[-1] != choices:
            raise ValueError(
                f"logits cover {routing.logits.shape[-1]} experts, but {owner} {choices}. To run "
                "a share of the experts, pass an expert_map with an entry for each logit."
            )
        routing = route_operands(routing.logits, routing.router, routing.mask)
    else:
        routing = _checked_routing(routing, x)
    if lora is not None:
        check_lora(lora, experts)
        if rounded and lora.a1 is not None:
            raise ValueError(
                "The adapters of w1 need tokens in 16 bits, but x came in fp8 with x_scales. Pass "
                "the tokens unrounded."
            )
    if adapter_ids is not None:
        if lora is None:
            raise ValueError("adapter_ids came without lora. Pass both, or neither.")
        check_array("adapter_ids", adapter_ids, "integer", x.shape[:-1])
    return LayerOperands(x, experts, routing, expert_map, None, lora, adapter_ids, rounded)


def block_operands(
    x: Array, block: Block, router: Router, mask: Array | None, experts: Experts, **options: Any
) -> LayerOperands:
    """Checks a whole block. `options` are those of `layer_operands`."""
    count = logits_operands(x, block.router_weight, block.router_bias, block.layout).outputs
    logits: Any = jax.ShapeDtypeStruct((*x.shape[:-1], count), jnp.float32)
    operands = layer_operands(x, RouteOperands(logits, router, mask), experts, **options)
    if block.shared is not None:
        try:
            _checked_experts(x, block.shared, None, x.dtype.name)
        except (TypeError, ValueError) as error:
            raise type(error)(f"In the shared experts: {error}") from None
        if block.shared_gate is not None:
            shape = block.shared.w2.shape[0], x.shape[-1]
            check_array("shared_gate", block.shared_gate, "floating", shape)
    return operands.routed_part(None)._replace(block=block)


def logits_operands(
    x: Array, weight: Array, bias: Array | None, layout: str = "out_in"
) -> LogitsOperands:
    """Checks a router's weight and bias against the tokens."""
    _check_tokens("x", x, "floating")
    check_array("router_weight", weight, "floating")
    if weight.ndim != 2 or weight.shape[layout == "out_in"] != x.shape[-1]:
        raise ValueError(
            f"x must have shape [..., D] and router_weight [E, D], got {x.shape} and "
            f"{weight.shape}."
        )
    operands = LogitsOperands(x, weight, bias, layout=layout)
    check_expert_count("router_weight", operands.outputs)
    if bias is not None:
        check_array("router_bias", bias, "floating", (operands.outputs,))
    return operands


def batched_operands(
    x: Array,
    experts: Experts,
    counts: Array,
    x_scales: Array | None = None,
    dtype: str = "bfloat16",
) -> BatchedOperands:
    """Checks the arguments of `batched_experts`. The last two are as in `layer_operands`."""
    rounded = _checked_experts(x, experts, x_scales, dtype)
    count = experts.w2.shape[0]
    if x.ndim != 3 or x.shape[0] != count:
        raise ValueError(f"x must have shape [{count} experts, rows, width], got {x.shape}.")
    if experts.weight_on_input:
        raise ValueError("Batched rows have no routing weights. Weight them before the dispatch.")
    _check_rows(count * x.shape[1])
    check_array("counts", counts, "integer", (count,))
    return BatchedOperands(x, experts, counts, rounded)


def _checked_experts(
    x: Array, experts: Experts, x_scales: Array | None, dtype: str
) -> Rounded | None:
    """Checks the experts against their tokens, which are in e4m3 if there are `x_scales`."""
    check_type("experts", experts, Experts)
    _check_tokens("x", x, "floating" if x_scales is None else None)
    check_fixed_shape("x", x)
    if x_scales is None:
        check_experts(experts, x)
        return None
    rounded = Rounded(_checked_scales("x", x, x_scales), jnp.dtype(dtype).name)
    check_experts(experts, jax.ShapeDtypeStruct(x.shape, dtype))
    scheme, _ = schemes_of(experts)
    if scheme is None or scheme.rows is None:
        found = f'"{scheme.format}"' if scheme else "a plain array"
        raise ValueError(f"Tokens in fp8 need w1 in an fp8 format, got {found}. Dequantise them.")
    return rounded


def matmul_operands(
    lhs: Array,
    rhs: Weight,
    groups: Array,
    layout: str,
    cumulative: bool = False,
    out_dtype: Any = None,
) -> MatmulOperands:
    """Checks the arguments of `grouped_matmul`."""
    check_choice("layout", layout, LAYOUTS)
    check_array("lhs", lhs, "floating")
    if lhs.ndim != 2:
        raise ValueError(f"lhs must have shape [rows, in], got {lhs.shape}.")
    check_fixed_shape("lhs", lhs)
    _check_rows(lhs.shape[0])
    check_weight("rhs", rhs, "lhs", lhs)
    check_array("group_sizes", groups, "integer", rhs.shape[:1])
    _check_inputs(lhs.shape[1], rhs, layout)
    result = jax.ShapeDtypeStruct((), lhs.dtype if out_dtype is None else out_dtype)
    check_dtype("The result's dtype", result)
    other = None if result.dtype == lhs.dtype else result.dtype.name
    return MatmulOperands(lhs, rhs, groups, layout=layout, cumulative=cumulative, out_dtype=other)


def masked_operands(
    lhs: Array, rhs: Weight, counts: Array, lhs_scales: Array | None, layout: str
) -> MaskedOperands:
    """Checks the arguments of `masked_matmul`."""
    check_choice("layout", layout, LAYOUTS)
    check_array("lhs", lhs)
    check_array("rhs", rhs.values if isinstance(rhs, QuantizedWeight) else rhs)
    if lhs.ndim != 3:
        raise ValueError(f"lhs must have shape [groups, rows, in], got {lhs.shape}.")
    check_fixed_shape("lhs", lhs)
    _check_rows(lhs.shape[0] * lhs.shape[1])
    if lhs_scales is not None or jnp.dtype(lhs.dtype).name == fp8.E4M3:
        lhs_scales = _checked_scales("lhs", lhs, lhs_scales)
        lhs = lax.stop_gradient(lhs)
    operands = MaskedOperands(lhs, rhs, counts, lhs_scales, layout)
    check_weight("rhs", rhs, "lhs", jax.ShapeDtypeStruct(lhs.shape, operands.dtype))
    if rhs.shape[0] != lhs.shape[0]:
        raise ValueError(f"lhs has {lhs.shape[0]} groups, but rhs has {rhs.shape[0]} matrices.")
    check_array("counts", counts, "integer", lhs.shape[:1])
    _check_inputs(lhs.shape[2], rhs, layout)
    return operands


def _checked_scales(name: str, array: Array, scales: Array | None) -> Array:
    """The scales of the fp8 rows in `array`, as [..., 1] or [..., blocks]."""
    if jnp.dtype(array.dtype).name != fp8.E4M3:
        raise TypeError(
            f"{name}_scales belong to a {fp8.E4M3} {name}, got {array.dtype}. Leave them out."
        )
    rows, width = array.shape[:-1], array.shape[-1]
    if scales is not None:
        check_array(f"{name}_scales", scales)
    shapes = [*((*rows, group_count(width, n)) for n in (*fp8.BLOCKS, 0)), rows, (), (1,)]
    check_part("fp8", f"{name}_scales", scales, ["float32"], shapes)
    assert scales is not None
    if scales.shape == rows:
        return scales.reshape(*rows, 1)
    return scales if scales.ndim == array.ndim else jnp.broadcast_to(scales, (*rows, 1))


def _check_inputs(width: int, rhs: Weight, layout: str) -> None:
    inputs, outputs = in_out(rhs, layout)
    if inputs == width:
        return
    rule, hint = f'with layout="{layout}"', f" {layout_hint(other_layout(layout))}"
    if isinstance(rhs, QuantizedWeight):
        rule, hint = "is stored [G, out, in] and", ""
    raise ValueError(
        f"rhs has shape {rhs.shape}, which {rule} takes {inputs} inputs, but lhs has {width}."
        + (hint if outputs == width else "")
    )


def _checked_routing(routing: Routing, x: Array) -> Routing:
    if not isinstance(routing, tuple) or len(routing) != 2:
        raise TypeError(
            f"routing must be a jmoe.Routing(weights, ids), got {type(routing).__name__}. "
            "To route from logits, call fused_moe."
        )
    weights, ids = routing
    _check_tokens("routing.ids", ids, "integer", x)
    check_array("routing.weights", weights, "floating", ids.shape)
    if not 1 <= ids.shape[-1] <= MAX_TOP_K:
        raise ValueError(
            f"routing must give 1 to {MAX_TOP_K} experts a token, got {ids.shape[-1]}."
        )
    _check_rows(math.prod(ids.shape))
    return Routing(weights, ids)


def _check_tokens(name: str, array: Array, kind: str | None, x: Array | None = None) -> None:
    check_array(name, array, kind)
    if array.ndim == 0:
        raise ValueError(f"{name} must have at least one axis, got a scalar.")
    if x is not None and array.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"{name} has shape {array.shape} and x has shape {x.shape}, but all axes before the "
            "last must agree."
        )


def _check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise ValueError(f"tokens * top_k must be below 2^31, got {rows}. Split the batch.")
