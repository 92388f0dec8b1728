"""`vmap`: one larger call over tokens, and a loop over anything else."""

import functools

import jax
import numpy as np
import pytest

import jmoe
from tests.layers import (
    assert_close,
    assert_forward,
    assert_trained,
    call,
    make_case,
    normal,
    oracle_train,
    pull_back,
    train,
)

pytestmark = pytest.mark.parametrize(
    "backend", ["xla", pytest.param("pallas", marks=pytest.mark.gpu)]
)


def stacked(trees):
    return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)


def token_by_token(case, backend):
    def one(x, logits, mask):
        routing = jmoe.route(logits, case.router, mask=mask, backend=backend)
        return jmoe.fused_experts(x, routing, case.experts, backend=backend)

    return jax.vmap(jax.vmap(jax.jit(one)), in_axes=1, out_axes=1)(case.x, case.logits, case.mask)


@pytest.mark.slow
def test_nested_maps_over_tokens(backend):
    case = make_case((3, 7))._replace(mask=np.arange(21).reshape(3, 7) % 5 > 0)
    layer = functools.partial(token_by_token, backend=backend)
    assert_trained(jax.jit(functools.partial(pull_back, layer))(case), case)


def test_mapped_tokens_share_one_call_and_one_weight_gradient(backend):
    case = make_case((37, 7))._replace(mask=np.ones((37, 7), bool))
    run = functools.partial(pull_back, functools.partial(token_by_token, backend=backend))
    choices = jmoe.explain(run, case)
    assert [c.problem.tokens for c in choices if c.problem.direction == "backward"] == [37 * 7]
    assert "x5x128x384x" not in jax.jit(run).lower(case).as_text()


def test_an_unmapped_routing_serves_every_example(backend):
    case = make_case((3, 7))
    layer = jax.vmap(lambda x: call(case._replace(x=x, logits=case.logits[0]), backend=backend))
    assert_forward(layer(case.x), case._replace(logits=case.logits[[0, 0, 0]]))


def test_a_map_over_nothing(backend):
    case = make_case((0, 7))._replace(mask=np.ones((0, 7), bool))
    assert token_by_token(case, backend).shape == (0, 7, 128)


def test_an_ensemble_of_experts(backend):
    cases = [make_case(seed=seed) for seed in range(2)]
    case = cases[0]._replace(
        experts=stacked([c.experts for c in cases]), cotangent=stacked([c.cotangent for c in cases])
    )

    def ensemble(case):
        return jax.vmap(lambda experts: call(case._replace(experts=experts), backend=backend))(
            case.experts
        )

    each = [cases[0]._replace(experts=c.experts, cotangent=c.cotangent) for c in cases]
    expected = stacked(map(oracle_train, each))
    expected |= {name: expected[name].sum(axis=0) for name in ("x", "logits")}
    assert_close(jax.jit(functools.partial(pull_back, ensemble))(case), expected, 2e-2)


def test_a_gradient_for_each_example(backend):
    case = make_case((2, 19))

    def one(x, logits, cotangent):
        return train(case._replace(x=x, logits=logits, cotangent=cotangent), backend)

    results = jax.device_get(jax.vmap(one)(case.x, case.logits, case.cotangent))
    for example in range(2):
        assert_trained(jax.tree.map(lambda a, i=example: a[i], results), case.take(example))


def test_grouped_matmul(backend):
    rng = np.random.default_rng(0)
    lhs, rhs = normal(rng, (2, 9, 64), "bfloat16"), normal(rng, (2, 64, 128), "bfloat16", 1 / 8)
    sizes = np.int32([[4, 5], [7, 0]])
    multiply = functools.partial(jmoe.grouped_matmul, backend=backend)
    expected = np.zeros((2, 9, 128))
    for example, rows, group in (0, slice(4), 0), (0, slice(4, 9), 1), (1, slice(7), 0):
        expected[example, rows] = np.float32(lhs[example, rows]) @ np.float32(rhs[group])
    assert_close(jax.vmap(multiply, (0, None, 0))(lhs, rhs, sizes), expected, 1e-2)
