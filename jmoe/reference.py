"""Plain float32 oracles for the layer.

They are differentiable and slow: every expert sees every token. Scores, named activations and
weight formats are spelled out here again on purpose, so that a fault in a backend's formula cannot
hide in both. Activations are never rounded to fp8.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jmoe.activations import SwiGLU
from jmoe.experts import Experts
from jmoe.lora import LoRA
from jmoe.quant.weight import QuantizedWeight
from jmoe.routing import Router, Routing

__all__ = ["fused_experts", "fused_moe", "route"]


def route(logits: ArrayLike, router: Router, *, mask: ArrayLike | None = None) -> Routing:
    """What `jmoe.route` computes."""
    logits = jnp.asarray(logits, jnp.float32)
    live = jnp.asarray(True if mask is None else mask, bool)[..., None]
    logits = jnp.where(live, logits, 0)
    ids = _select(jax.lax.stop_gradient(logits), router)

    chosen = jnp.take_along_axis(logits, ids, axis=-1)
    if router.score == "none":
        weights = chosen
    elif router.renormalize:
        weights = jax.nn.softmax(_LOG_SCORES[router.score](chosen))
    elif router.score == "softmax":
        weights = jnp.take_along_axis(jax.nn.softmax(logits), ids, axis=-1)
    else:
        weights = jnp.exp(_LOG_SCORES[router.score](chosen))
    return Routing(jnp.where(live, weights * router.scale, 0), jnp.where(live, ids, -1))


def fused_experts(
    x: ArrayLike,
    routing: Routing,
    experts: Experts,
    *,
    expert_map: ArrayLike | None = None,
    lora: LoRA | None = None,
    adapter_ids: ArrayLike | None = None,
    preactivation_dtype: DTypeLike = jnp.float32,
) -> Array:
    """What `jmoe.fused_experts` computes, in float32 whatever the operands' dtype.

    `preactivation_dtype` rounds the activation's input, as saving it for the backward pass does.
    Rounding can carry a value across a clamp, so give x's dtype to check a clamped gradient.
    """
    x, weights = jnp.asarray(x, jnp.float32), jnp.asarray(routing[0], jnp.float32)
    ids = _local_ids(routing[1], expert_map)
    w1, w2 = _weights(experts)
    if lora is None or not jax.tree.leaves(lora):
        return _layer(x, weights, ids, w1, w2, experts, preactivation_dtype)

    # Each adapter is merged into the weights in turn. An extra adapter of zeros serves the tokens
    # that have none.
    count = len(jax.tree.leaves(lora)[0])
    slots = jnp.asarray(0 if adapter_ids is None else adapter_ids, jnp.float32)[..., None]
    slots = jnp.where((slots >= 0) & (slots < count), slots, count)
    padding = [(0, 1), (0, 0), (0, 0), (0, 0)]
    padded = jax.tree.map(lambda array: jnp.pad(jnp.asarray(array, jnp.float32), padding), lora)

    def add_adapter(total: Array, indexed: tuple[Array, LoRA]) -> tuple[Array, None]:
        slot, one = indexed
        merged = w1 + _update(one.a1, one.b1, experts.gate), w2 + _update(one.a2, one.b2, None)
        chosen = jnp.where(slots == slot, ids, -1)
        return total + _layer(x, weights, chosen, *merged, experts, preactivation_dtype), None

    return jax.lax.scan(add_adapter, jnp.zeros_like(x), (jnp.arange(count + 1), padded))[0]


def fused_moe(
    x: ArrayLike,
    logits: ArrayLike,
    experts: Experts,
    router: Router,
    *,
    mask: ArrayLike | None = None,
    expert_map: ArrayLike | None = None,
    lora: LoRA | None = None,
    adapter_ids: ArrayLike | None = None,
    preactivation_dtype: DTypeLike = jnp.float32,
) -> Array:
    """What `jmoe.fused_moe` computes, in float32 whatever the operands' dtype."""
    routing = route(logits, router, mask=mask)
    return fused_experts(
        x,
        routing,
        experts,
        expert_map=expert_map,
        lora=lora,
        adapter_ids=adapter_ids,
        preactivation_dtype=preactivation_dtype,
    )


def _layer(
    x: Array,
    weights: Array,
    ids: Array,
    w1: Array,
    w2: Array,
    experts: Experts,
    preactivation_dtype: DTypeLike,
) -> Array:
    x, weights, ids = x[..., None, :], weights[..., None], ids[..., None]

    @jax.checkpoint
    def add_expert(total: Array, indexed: tuple[Array, tuple]) -> tuple[Array, None]:
        index, arrays = indexed
        # Selecting, not multiplying by zero, keeps one token's or expert's NaN from the others.
        hit = ids == index
        weight = jnp.where(hit, weights, 0)
        if experts.weight_on_input:
            y = _expert(jnp.where(hit, x, 0) * weight, arrays, experts, preactivation_dtype)
        else:
            chosen = jnp.where(hit.any(-2, keepdims=True), x, 0)
            y = _expert(chosen, arrays, experts, preactivation_dtype)
            weight, hit = weight.sum(-2, keepdims=True), hit.any(-2, keepdims=True)
            y = y * weight
        return total + jnp.where(hit, y, 0).sum(-2), None

    arrays = w1, experts.bias1, w2, experts.bias2
    return jax.lax.scan(add_expert, jnp.zeros_like(x[..., 0, :]), (jnp.arange(len(w2)), arrays))[0]


def _log_sqrtsoftplus(logits: Array) -> Array:
    # Below -20, softplus(x) equals exp(x) in float32, and further down it underflows.
    softplus = jax.nn.softplus(jnp.maximum(logits, -21))
    return 0.5 * jnp.where(logits < -20, logits, jnp.log(softplus))


_SCORES: dict[str, Callable[[Array], Array]] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": lambda logits: jnp.sqrt(jax.nn.softplus(logits)),
    "none": lambda logits: logits,
}

# These logarithms are right up to a constant for each token, which renormalising removes.
_LOG_SCORES: dict[str, Callable[[Array], Array]] = {
    "softmax": lambda logits: logits,
    "sigmoid": jax.nn.log_sigmoid,
    "sqrtsoftplus": _log_sqrtsoftplus,
}


def _best_first(keys: Array) -> Array:
    """Indices by falling key. NaN counts as -inf, and ties keep their order."""
    return jnp.argsort(jnp.where(jnp.isnan(keys), jnp.inf, -keys), axis=-1, stable=True)


def _select(logits: Array, router: Router) -> Array:
    # Every score rises with its logit, and logits still differ where float32 scores saturate.
    keys, counted = logits, 1
    if router.selection_bias is not None:
        bias = jnp.asarray(router.selection_bias, jnp.float32)
        keys, counted = _SCORES[router.score](logits) + bias, 2
    order = _best_first(keys)

    group_size = logits.shape[-1] // router.groups
    grouped = keys.reshape(*keys.shape[:-1], router.groups, group_size)
    best = jnp.take_along_axis(grouped, _best_first(grouped)[..., :counted], axis=-1)
    place_of_group = jnp.argsort(_best_first(best.sum(-1)), axis=-1)
    lost = jnp.take_along_axis(place_of_group, order // group_size, axis=-1) >= router.top_groups
    order = jnp.take_along_axis(order, jnp.argsort(lost, axis=-1, stable=True), axis=-1)
    return order[..., : router.top_k].astype(jnp.int32)


def _local_ids(ids: ArrayLike, expert_map: ArrayLike | None) -> Array:
    """Ids as float32, where no integer wraps. Only a valid one equals an expert's index."""
    exact = jnp.asarray(ids, jnp.float32)
    if expert_map is None:
        return exact
    local = jnp.asarray(expert_map, jnp.float32)
    known = (exact >= 0) & (exact < len(local))
    found = exact[..., None] == jnp.arange(len(local))  # A gather would not keep the ids' sharding.
    return jnp.where(known, jnp.where(found, local, 0).sum(-1), -1)


def _weights(experts: Experts) -> list[Array]:
    """w1 and w2. Masters take their rounded values, and keep their own gradients."""
    given = [_matrices(weight, experts) for weight in (experts.w1, experts.w2)]
    if experts.compute is None:
        return given
    frozen = jax.lax.stop_gradient(experts)
    if experts.compute in ("bfloat16", "float16"):
        cast = jax.tree.map(lambda array: array.astype(experts.compute), frozen)
        frozen = jax.lax.optimization_barrier(cast)
    else:
        frozen = frozen.quantize(experts.compute)
    return [
        _matrices(rounded, experts).astype(jnp.float32) + (master - jax.lax.stop_gradient(master))
        for rounded, master in zip((frozen.w1, frozen.w2), given, strict=True)
    ]


def _matrices(weight: Any, experts: Experts) -> Array:
    """Any weight as one array [E, in, out]."""
    if isinstance(weight, tuple):
        return jnp.concatenate([_matrices(part, experts) for part in weight], axis=2)
    if isinstance(weight, QuantizedWeight):
        return jax.lax.stop_gradient(_dequantized(weight)).mT
    return jnp.asarray(weight if experts.layout == "in_out" else weight.mT)


def _update(a: Any, b: Any, gate: str | None) -> Array | float:
    """What one adapter adds to a weight: [E or 1, in, out]."""
    if a is None:
        return 0.0
    if not isinstance(a, tuple) and not isinstance(b, tuple):
        return jnp.matmul(b, a, precision="highest").mT
    width = b[0].shape[1] if isinstance(b, tuple) else b.shape[1] // 2
    order = np.arange(2 * width).reshape(2, width, order="F" if gate == "interleaved" else "C")
    # The columns of the gate, then of the up half.
    outputs = order[::-1] if gate == "last" else order
    a_pair = a if isinstance(a, tuple) else (a, a)
    b_pair = b if isinstance(b, tuple) else (b[:, outputs[0]], b[:, outputs[1]])
    halves = jnp.broadcast_arrays(*map(_update, a_pair, b_pair, (None, None)))
    return jnp.concatenate(halves, axis=2)[:, :, np.argsort(outputs.ravel())]


_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def _prepared_code(bits: Array, pair: np.ndarray, format: str) -> Array:
    """One of the four codes in 16 bits of a prepared weight (see `jmoe.quant.prepared`)."""
    if format == "int4":
        return (bits >> 4 * pair & 15).astype(jnp.float32)
    bfloat16 = jnp.where(pair < 3, bits << 3 * pair, (bits >> 10 & 0b11011) * 2208)
    return (bfloat16 >> 12 & 8 | bfloat16 >> 6 & 7).astype(jnp.float32)


def _dequantized(weight: QuantizedWeight) -> Array:
    """The weight as float32 [E, out, in], by looking up each code, zero point and scale."""
    scheme, (count, outputs, inputs) = weight.scheme, weight.shape
    row, column = np.arange(outputs)[:, None], np.arange(inputs)[None]
    group = column // (scheme.group or inputs)
    half, row_in_half = np.divmod(row, outputs // 2 if scheme.halves else outputs)

    def look_up(array: Any, rows: np.ndarray, columns: np.ndarray | int = 0) -> Array:
        table = jnp.asarray(array, jnp.float32)
        return table.reshape(count, table.shape[1] if table.ndim > 1 else 1, -1)[:, rows, columns]

    def nibble(byte: Array, index: np.ndarray) -> Array:
        return jnp.where(index % 2, byte // 16, byte % 16)

    if scheme.prepared:
        # Half a word has the codes of four inputs that are eight apart.
        first = column // 32 * 16 + column % 8 * 2
        low, high = (look_up(weight.values, row, first + i).astype(jnp.int32) for i in (0, 1))
        codes = _prepared_code(high * 256 + low, column % 32 // 8, scheme.format)
    elif scheme.format.endswith("4"):
        codes = nibble(look_up(weight.values, row, column // 2), column)
    else:
        codes = jnp.asarray(weight.values, jnp.float32)
    if scheme.format == "fp8_tensor":
        return codes * look_up(weight.scales, half)
    if scheme.format == "fp8_block":
        block = half * (weight.scales.shape[1] // 2) + row_in_half // scheme.group
        return codes * look_up(weight.scales, block, group)

    scales = look_up(weight.scales, row, group)
    if scheme.format.endswith("fp4"):
        codes = jnp.array(_E2M1, jnp.float32)[codes.astype(jnp.int32)]
    if scheme.format == "mxfp4":
        return jnp.where(scales == 255, jnp.nan, jnp.ldexp(codes, scales.astype(jnp.int32) - 127))
    if scheme.format == "nvfp4":
        return codes * scales * look_up(weight.global_scale, half)
    if scheme.format == "int4":
        codes -= nibble(look_up(weight.zeros, row // 2, group), row) if scheme.zeros else 8
    if scheme.format == "int8" and not scheme.signed:
        codes -= look_up(weight.zeros, row, group) if scheme.zeros else 128
    return codes * scales


def _expert(x: Array, arrays: tuple, experts: Experts, preactivation_dtype: DTypeLike) -> Array:
    """One expert's feed-forward network."""
    w1, bias1, w2, bias2 = jax.tree.map(lambda array: array.astype(jnp.float32), arrays)

    def linear(x: Array, w: Array, bias: Array | None) -> Array:
        y = jnp.matmul(x, w, precision="highest")
        return y if bias is None else y + bias

    pre = linear(x, w1, bias1)
    precision = jnp.finfo(preactivation_dtype)
    rounded = jax.lax.reduce_precision(pre, precision.nexp, precision.nmant)
    pre = jax.lax.stop_gradient(rounded) + (pre - jax.lax.stop_gradient(pre))

    if experts.gate is None:
        parts = [pre]
    elif experts.gate == "interleaved":
        parts = [pre[..., 0::2], pre[..., 1::2]]
    else:
        parts = jnp.split(pre, 2, axis=-1)[:: 1 if experts.gate == "first" else -1]
    return linear(_activate(experts.activation, *parts), w2, bias2)


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": lambda x: x * jax.nn.sigmoid(x),
    "gelu": lambda x: x * (1 + jax.lax.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
}


def _activate(activation: str | Callable[..., Array], gate: Array, *up: Array) -> Array:
    if activation == "swiglu_oai":
        activation = SwiGLU(alpha=1.702, beta=1.0, limit=7.0)
    if isinstance(activation, str):
        return math.prod(up, start=_ACTIVATIONS[activation](gate))
    if type(activation) is not SwiGLU:
        return activation(gate, *up)
    [linear] = up
    if activation.limit is not None:
        gate = jnp.minimum(gate, activation.limit)
        linear = jnp.clip(linear, -activation.limit, activation.limit)
    return gate * jax.nn.sigmoid(activation.alpha * gate) * (linear + activation.beta)
