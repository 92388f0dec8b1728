"""The contract on errors: they come while tracing, and say what was wrong and what to do."""

import dataclasses
import functools
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from jmoe import Experts, Router, Routing, SwiGLU, backends, device
from jmoe.xla.backend import XlaTactic
from tests.layers import call, make_case

CASE = make_case(7, model=64, hidden=192)
X, LOGITS, EXPERTS, ROUTER = CASE.x, CASE.logits, CASE.experts, CASE.router
W1, W2 = EXPERTS.w1, EXPERTS.w2
WEIGHTS, IDS = np.ones((7, 2), np.float32), np.zeros((7, 2), np.int32)
SIZES = np.int32([1, 1, 1, 1, 1])


def layer(x=X, logits=LOGITS, experts=EXPERTS, router=ROUTER, **options):
    return jmoe.fused_moe(x, logits, experts, router, **options)


def altered(**fields):
    return layer(experts=dataclasses.replace(EXPERTS, **fields))


def routed(weights=WEIGHTS, ids=IDS):
    return jmoe.fused_experts(X, Routing(weights, ids), EXPERTS)


class QArray(NamedTuple):
    """As qwix's quantised arrays do, it looks like an array from outside."""

    qvalue: np.ndarray
    scale: np.ndarray
    shape, dtype, ndim = W2.shape, W2.dtype, 3


def too_many_rows():
    logits = jnp.broadcast_to(jnp.zeros(8), (2**28, 8))
    return jmoe.route(logits, Router(8))


# What goes wrong, and the words that its message must hold.
VALUE_ERRORS = {
    "torch_layout": (
        lambda: altered(w1=W1.swapaxes(1, 2), w2=W2.swapaxes(1, 2)),
        ["(5, 384, 64)", 'layout="out_in"', "torch"],
    ),
    "jax_layout": (lambda: altered(layout="out_in"), ["(5, 64, 384)", 'fit layout="in_out"']),
    "w2_shape": (lambda: altered(w2=W2[:, :64]), ["w2", "(5, 64, 64)", "(5, 192, 64)"]),
    "w2_count": (lambda: altered(w2=W2[:4]), ["w2", "(4, 192, 64)", "(5, 192, 64)"]),
    "no_gate": (lambda: altered(w1=W1[..., :192]), ["w2", "gate='first'"]),
    "uneven_pair": (lambda: altered(w1=(W1[..., :192], W1[..., :64])), ["w1", "(5, 64, 192)"]),
    "pair_order": (lambda: altered(w1=(W1, W1), gate="last"), ["(gate, up)", "'last'"]),
    "one_expert": (lambda: altered(w1=W1[0]), ["w1", "three axes", "(64, 384)"]),
    "bias1": (lambda: altered(bias1=X[:5]), ["bias1", "(5, 384)", "(5, 64)"]),
    "bias2": (lambda: altered(bias2=X[0]), ["bias2", "(5, 64)", "(64,)"]),
    "gate": (lambda: altered(gate="left"), ["gate", "'interleaved'", "'left'"]),
    "layout": (lambda: altered(layout="torch"), ["layout", "'out_in'", "'torch'"]),
    "activation": (lambda: altered(activation="swish"), ["'silu'", "'swish'"]),
    "swiglu_gate": (lambda: altered(activation=SwiGLU(), gate=None), ["needs a gate"]),
    "mixing": (lambda: altered(activation=lambda g, u: g.cumsum(0) * u), ["elementwise", "cumsum"]),
    "x_width": (lambda: layer(x=X[:, :32]), ["width 32"]),
    "token_counts": (lambda: layer(logits=LOGITS[:6]), ["(6, 5)", "(7, 64)"]),
    "expert_counts": (lambda: layer(logits=LOGITS[:, :4]), ["4 experts", "5", "expert_map"]),
    "map_length": (
        lambda: layer(expert_map=np.int32([0, 1])),
        ["5 experts", "expert_map covers 2"],
    ),
    "mask_shape": (lambda: layer(mask=np.ones(6, bool)), ["mask", "(7,)", "(6,)"]),
    "routing_shapes": (lambda: routed(weights=WEIGHTS[:, :1]), ["weights", "(7, 2)", "(7, 1)"]),
    "top_k": (lambda: layer(router=Router(6)), ["top_k=6", "5 experts"]),
    "no_top_k": (lambda: Router(0), ["top_k", "at least 1"]),
    "top_k_limit": (lambda: Router(65), ["64", "65"]),
    "choice_limit": (lambda: routed(np.ones((7, 65)), np.ones((7, 65), int)), ["64", "65"]),
    "expert_limit": (lambda: jmoe.route(np.zeros((1, 4097)), ROUTER), ["4096", "4097"]),
    "row_limit": (too_many_rows, ["2^31", "Split"]),
    "score": (lambda: Router(2, score="tanh"), ["'sigmoid'", "'tanh'"]),
    "raw_scores": (lambda: Router(2, score="none"), ["renormalize=False"]),
    "groups": (lambda: layer(router=Router(1, groups=2)), ["groups=2", "5 experts"]),
    "top_groups": (lambda: layer(router=Router(2, groups=5)), ["top_k=2", "top_groups"]),
    "bias_shape": (
        lambda: layer(router=Router(2, selection_bias=np.zeros(4))),
        ["selection_bias", "(5,)", "(4,)"],
    ),
    "backend": (lambda: layer(backend="triton"), ["'pallas'", "'triton'"]),
    "backend_of_nothing": (lambda: layer(X[:0], LOGITS[:0], backend="triton"), ["'triton'"]),
    "tile": (lambda: layer(backend="xla", tactic=XlaTactic(0)), ["1 to 1024", "not 0"]),
    "group_sizes": (lambda: jmoe.grouped_matmul(X, W1, SIZES[:4]), ["group_sizes", "(5,)", "(4,)"]),
    "rhs_layout": (lambda: jmoe.grouped_matmul(X, W2, SIZES), ["192", 'fit layout="out_in"']),
}
TYPE_ERRORS = {
    "x_dtype": (lambda: layer(x=X.astype(np.float32)), ["float32", "x.astype(jnp.bfloat16)"]),
    "master_weights": (
        lambda: altered(w1=np.float32(W1), w2=np.float32(W2)),
        ["Cast the weights", "w1.astype(jnp.bfloat16)"],
    ),
    "foreign_weight": (lambda: altered(w2=QArray(W2, W2[0])), ["QArray", "jmoe.QuantizedWeight"]),
    "w2_dtype": (lambda: altered(w2=W2.astype(np.float16)), ["w2", "float16", "bfloat16"]),
    "lhs_dtype": (lambda: jmoe.grouped_matmul(np.float16(X), W1, SIZES), ["lhs.astype"]),
    "swapped_routing": (lambda: routed(IDS, WEIGHTS), ["routing.ids", "integer", "float32"]),
    "logits_as_routing": (lambda: jmoe.fused_experts(X, LOGITS, EXPERTS), ["Routing", "fused_moe"]),
    "swapped_arguments": (lambda: layer(X, LOGITS, ROUTER, EXPERTS), ["Experts", "Router"]),
    "bare_top_k": (lambda: layer(router=2), ["jmoe.Router", "int"]),
    "traced_top_k": (lambda: Router(jnp.int32(2)), ["top_k", "Python integer"]),
    "list": (lambda: layer(logits=LOGITS.tolist()), ["logits", "list", "jnp.asarray"]),
    "mask_dtype": (lambda: layer(mask=np.ones(7, np.float32)), ["mask", "boolean", "float32"]),
    "arity": (lambda: altered(activation=jnp.tanh), ["(gate, up)"]),
    "tactic": (lambda: layer(tactic={"rows": 8}), ["tactic", "{'rows': 8}", "jmoe.explain"]),
}


def assert_raises_while_tracing(kind, function, words):
    with pytest.raises(kind) as caught:
        jax.eval_shape(function)
    for word in words:
        assert word in str(caught.value)


@pytest.mark.parametrize("name", VALUE_ERRORS)
def test_value_errors(name):
    assert_raises_while_tracing(ValueError, *VALUE_ERRORS[name])


@pytest.mark.parametrize("name", TYPE_ERRORS)
def test_type_errors(name):
    assert_raises_while_tracing(TypeError, *TYPE_ERRORS[name])


@pytest.mark.parametrize(
    ("function", "widths"),
    [
        (layer, (64, 5)),
        (lambda logits: jmoe.route(logits, ROUTER), (5,)),
        (lambda lhs: jmoe.grouped_matmul(lhs, W1, SIZES), (64,)),
    ],
)
def test_a_symbolic_token_count_is_named(function, widths):
    [tokens] = jax.export.symbolic_shape("T")
    specs = [jax.ShapeDtypeStruct((tokens, width), "bfloat16") for width in widths]
    with pytest.raises(ValueError, match=r"symbolic shape \(T, .*fixed shapes"):
        jax.export.export(jax.jit(function))(*specs)


@pytest.mark.parametrize("name", ["pallas", "interpret"])
@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"dtype": "float32"}, "float32"),
        ({"model": 100}, "multiples of 8"),
        ({"hidden": 36}, "multiples of 8"),
    ],
)
def test_a_named_backend_never_falls_back(name, options, word):
    run = functools.partial(call, make_case(**options), backend=name)
    with device.target(device.H100):
        assert_raises_while_tracing(ValueError, run, [name, word, 'backend="xla"'])


@pytest.mark.parametrize(
    ("card", "dtype", "reason"),
    [
        (device.H100, "float32", "float32"),
        (device.Device("cuda", "T4", "7.5"), "float16", "T4"),
    ],
)
def test_falling_back_on_a_gpu_warns_once_and_says_why(card, dtype, reason):
    backends._warn_once.cache_clear()
    with device.target(card), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tokens in 3, 4:
            jax.eval_shape(call, make_case(tokens, dtype=dtype))
    [warning] = caught
    assert reason in str(warning.message)


def test_a_cpu_gets_xla_in_silence():
    with device.target(device.Device("cpu", "cpu")), warnings.catch_warnings(action="error"):
        [choice] = jmoe.explain(call, CASE)
    assert choice.backend == "xla"


def test_experts_and_routers_are_frozen_pytrees():
    bias = np.zeros(5)
    experts = Experts(W1, W2, bias2=bias, activation=SwiGLU(limit=7.0))
    assert list(map(id, jax.tree.leaves((experts, Router(2, selection_bias=bias))))) == list(
        map(id, (W1, W2, bias, bias))
    )
    again = Experts(W1, W2, bias2=bias, activation=SwiGLU(limit=7.0))
    assert jax.tree.structure(experts) == jax.tree.structure(again)
    with pytest.raises(dataclasses.FrozenInstanceError):
        experts.gate = None
