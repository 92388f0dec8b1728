"""The oracle itself, against worked examples and a float64 loop over tokens."""

import math

import jax
import numpy as np
import pytest

from jmoe import Router, reference
from tests.layers import assert_close, make_case, oracle, oracle_train

LOGITS = np.log([1.0, 4.0, 2.0, 3.0])  # Softmax .1 .4 .2 .3; sigmoid 1/2 4/5 2/3 3/4.
ROOTS = np.sqrt(np.log([5, 4]))


@pytest.mark.parametrize(
    ("router", "ids", "weights"),
    [
        (Router(2, renormalize=False), [1, 3], [0.4, 0.3]),
        (Router(2, scale=7), [1, 3], [4, 3]),
        (Router(2, score="sigmoid", renormalize=False), [1, 3], [4 / 5, 3 / 4]),
        (Router(2, score="sigmoid"), [1, 3], [16 / 31, 15 / 31]),
        (Router(2, score="sqrtsoftplus", renormalize=False), [1, 3], ROOTS),
        (Router(2, score="sqrtsoftplus"), [1, 3], ROOTS / ROOTS.sum()),
        (Router(1, score="none", renormalize=False), [1], [math.log(4)]),
        (Router(2, selection_bias=np.array([0.25, 0, 0, 0])), [1, 0], [0.8, 0.2]),
        (Router(2, groups=2), [1, 0], [0.8, 0.2]),
        (
            Router(2, score="sigmoid", groups=2, selection_bias=np.zeros(4)),
            [3, 2],
            [9 / 17, 8 / 17],
        ),
    ],
)
def test_worked_routings(router, ids, weights):
    routing = jax.jit(reference.route)(LOGITS, router)
    assert routing.ids.tolist() == ids
    np.testing.assert_allclose(routing.weights, weights, rtol=1e-6)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gpt_oss(pre):
    gate, up = np.minimum(pre[0::2], 7), np.clip(pre[1::2], -7, 7)
    return gate * sigmoid(1.702 * gate) * (up + 1)


def by_loop(case, activate):
    experts, (weights, ids) = case.experts, case.routing
    stored = np.transpose if experts.layout == "out_in" else np.asarray
    y = np.zeros(case.x.shape)
    for (token, choice), expert in np.ndenumerate(ids):
        if 0 <= expert < len(experts.w2):
            weight = np.float64(weights[token, choice])
            before, after = (weight, 1) if experts.weight_on_input else (1, weight)
            pre = before * np.float64(case.x[token]) @ stored(experts.w1[expert])
            hidden = activate(pre + experts.bias1[expert])
            y[token] += after * (hidden @ stored(experts.w2[expert]) + experts.bias2[expert])
    return y


@pytest.mark.parametrize(
    ("options", "activate"),
    [
        ({}, lambda pre: pre[:6] * sigmoid(pre[:6]) * pre[6:]),
        ({"activation": "swiglu_oai", "gate": "interleaved", "gain": 6}, gpt_oss),
        (
            {"activation": "gelu", "gate": "last", "layout": "out_in"},
            lambda pre: pre[:6] * [v * (1 + math.erf(v / 2**0.5)) / 2 for v in pre[6:]],
        ),
        (
            {"activation": "relu2", "gate": None, "weight_on_input": True},
            lambda pre: np.maximum(pre, 0) ** 2,
        ),
    ],
)
def test_experts_and_their_gradient_against_a_loop(options, activate):
    case = make_case(4, model=10, hidden=6, count=3, dtype="float32", biases=True, **options)
    case = case.routed([[0, 2], [1, 1], [-1, 2], [3, 0]])
    assert_close(oracle(case), by_loop(case, activate), 1e-6)

    step = 1e-6 * np.random.default_rng(0).standard_normal(case.x.shape)
    ahead, behind = (by_loop(case._replace(x=case.x + s), activate) for s in (step, -step))
    slope = np.vdot(ahead - behind, case.cotangent) / 2
    assert np.vdot(oracle_train(case)["x"], step) == pytest.approx(slope, rel=1e-4)
