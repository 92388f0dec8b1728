"""What the backward pass computes and keeps, and how it composes with JAX's control flow."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from jmoe import device
from jmoe.xla.backend import XlaTactic
from tests.layers import (
    assert_close,
    assert_trained,
    assert_zero,
    call,
    make_case,
    on_cpu,
    oracle_train,
    pull_back,
    train,
)

BACKENDS = ["xla", pytest.param("pallas", marks=pytest.mark.gpu)]
T, D, F, E, K = 512, 320, 64, 6, 4
LARGE = make_case(T, model=D, hidden=F, count=E, router=jmoe.Router(K))


def of_arrays(case, names, **options):
    """The layer as a function of a dictionary of the named arrays, and that dictionary."""

    def layer(arrays):
        mine = {name: arrays[name] for name in arrays.keys() & {"x", "logits"}}
        theirs = {name: arrays[name] for name in arrays.keys() - mine.keys()}
        experts = dataclasses.replace(case.experts, **theirs)
        return call(case._replace(experts=experts, **mine), **options)

    return layer, {
        name: getattr(case if name in case._fields else case.experts, name) for name in names
    }


def gradients(layer, arrays, cotangent):
    return jax.vjp(layer, arrays)[1](cotangent)[0]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("names", [["x"], ["logits"], ["w1", "bias2"], ["w2", "bias1"]], ids=str)
def test_some_gradients_alone(backend, names):
    case = make_case(biases=True)
    layer, arrays = of_arrays(case, names, backend=backend)
    expected = oracle_train(case)
    expected |= vars(expected["experts"])
    actual = jax.jit(functools.partial(gradients, layer))(arrays, case.cotangent)
    assert_close(actual, {name: expected[name] for name in names}, 2e-2)


def backward_pass(layer, arrays):
    return jax.eval_shape(lambda arrays: jax.vjp(layer, arrays)[1], arrays)


def backward_products(layer, arrays):
    trace = jax.make_jaxpr(lambda vjp, cotangent: vjp(cotangent))
    return str(trace(backward_pass(layer, arrays), LARGE.cotangent)).count("dot_general")


@pytest.mark.parametrize(
    ("names", "products"),
    [(["logits"], 1), (["x", "logits"], 2), (["w2"], 1), (["x", "logits", "w1", "w2"], 4)],
)
def test_frozen_arrays_cost_no_products(names, products):
    layer, arrays = of_arrays(LARGE, names, backend="xla")
    assert backward_products(layer, arrays) == products


def residuals(layer, arrays):
    """The sizes of the arrays that are kept, besides the inputs."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(backward_pass(layer, arrays))]
    for array in arrays.values():
        shapes.remove(array.shape)
    return sorted(map(math.prod, shapes))


def policy(*names):
    return jax.checkpoint_policies.save_only_these_names(*names)


@pytest.mark.parametrize("backend", ["xla", "pallas"])
def test_only_the_inputs_the_pre_activation_and_the_routing_are_kept(backend):
    layer, arrays = of_arrays(LARGE, ["x", "logits", "w1", "w2"], backend=backend)
    with device.target(device.H100):
        kept = residuals(layer, arrays)
        named = policy("jmoe_pre_activation", "jmoe_routing")
        assert residuals(jax.checkpoint(layer, policy=named), arrays) == kept
        assert residuals(jax.checkpoint(layer, policy=policy("jmoe_routing")), arrays) == kept[:-1]
        assert residuals(jax.checkpoint(layer), arrays) == []
    *routing, pre_activation = kept
    assert T * K * 2 * F <= pre_activation <= 1.1 * T * K * 2 * F
    assert sum(routing) <= 8 * T * K


def test_a_policy_that_saves_both_names_repeats_no_product():
    layer, arrays = of_arrays(LARGE, ["x"], backend="xla")
    named = policy("jmoe_pre_activation", "jmoe_routing")
    assert backward_products(jax.checkpoint(layer, policy=named), arrays) == 2
    assert backward_products(jax.checkpoint(layer), arrays) > 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_route_then_experts_under_checkpoint(backend):
    @jax.checkpoint
    def layer(case):
        routing = jmoe.route(case.logits, case.router, backend=backend)
        return jmoe.fused_experts(case.x, routing, case.experts, backend=backend)

    case = make_case()
    assert_trained(jax.jit(functools.partial(pull_back, layer))(case), case)


@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [("xla", "float32", 2e-5), pytest.param("pallas", "float16", 4e-3, marks=pytest.mark.gpu)],
)
def test_a_scan_over_checkpointed_layers(backend, dtype, tolerance):
    layers = [make_case(dtype=dtype, seed=seed, gain=0.5) for seed in range(2)]
    experts = jax.tree.map(lambda *arrays: np.stack(arrays), *(case.experts for case in layers))
    experts = dataclasses.replace(experts, w2=experts.w2 / 8)

    def model(case, module, **options):
        def block(x, experts):
            return x + module.fused_moe(x, case.logits, experts, case.router, **options), None

        block = jax.checkpoint(block, policy=policy("jmoe_pre_activation", "jmoe_routing"))
        return jax.lax.scan(block, case.x, case.experts)[0]

    case = layers[0]._replace(experts=experts)
    ours = functools.partial(model, module=jmoe, backend=backend)
    theirs = functools.partial(model, module=jmoe.reference)
    expected = on_cpu(functools.partial(pull_back, theirs))(jax.tree.map(np.float32, case))
    assert_close(jax.jit(functools.partial(pull_back, ours))(case), expected, tolerance)


def test_eager_gradients():
    case = make_case(model=24, hidden=40)
    assert_trained(pull_back(functools.partial(call, backend="xla"), case), case)


@pytest.mark.parametrize("backend", ["xla", "pallas"])
def test_tracing_under_jaxs_strictest_settings(backend):
    router = jmoe.Router(2, score="sigmoid", selection_bias=np.zeros(6, np.float32), groups=2)
    case = make_case(count=6, router=router, biases=True)._replace(mask=np.ones(19, bool))
    with (
        device.target(device.H100),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        results = jax.eval_shape(functools.partial(train, backend=backend), case)
    assert results["x"].shape == case.x.shape


def test_a_loss_that_uses_only_the_ids_has_zero_gradient():
    def loss(logits):
        return jmoe.route(logits, jmoe.Router(2), backend="xla").ids.astype(jnp.float32).sum()

    assert_zero(jax.grad(loss)(make_case().logits))


def test_a_second_derivative_is_refused():
    layer, arrays = of_arrays(LARGE, ["x"], backend="xla")
    first = jax.grad(lambda arrays: layer(arrays).astype(jnp.float32).sum())
    second = jax.grad(lambda arrays: first(arrays)["x"].astype(jnp.float32).sum())
    with pytest.raises(TypeError, match="first derivatives only"):
        jax.eval_shape(second, arrays)


def test_the_backward_pass_has_its_own_choice():
    layer, arrays = of_arrays(LARGE, ["x"], backend="xla", tactic=XlaTactic(8))
    choices = jmoe.explain(functools.partial(gradients, layer), arrays, LARGE.cotangent)
    assert {(choice.problem.direction, choice.source) for choice in choices} == {
        ("forward", "explicit"),
        ("backward", "heuristic"),
    }
    assert [choice.problem.direction for choice in jmoe.explain(layer, arrays)] == ["forward"]


def test_a_with_block_governs_rules_that_run_after_it_has_ended():
    layer, arrays = of_arrays(LARGE, ["x"], backend="xla", tactic=XlaTactic(8))

    @jax.jit
    def strict(arrays):
        with jmoe.use_tactics(jmoe.Table(), strict=True):
            return layer(arrays)

    jax.eval_shape(strict, arrays)
    with pytest.raises(ValueError, match=r"strict=True.*backward"):
        jax.eval_shape(lambda arrays: jax.vjp(strict, arrays)[0], arrays)
