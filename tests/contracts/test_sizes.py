"""The manual's limits: any token count, any expert count, and no capacity limit."""

import jax
import numpy as np
import pytest

import jmoe
from tests.layers import (
    assert_close,
    assert_forward,
    assert_trained,
    assert_zero,
    call,
    make_case,
    most_experts,
    train,
    train_optimized,
)


@pytest.mark.parametrize("tokens", [(0,), (3, 0)])
def test_no_tokens(backend, tokens):
    case = make_case(tokens, biases=True)
    results = train(case, backend)
    assert results["y"].shape == results["x"].shape == (*tokens, 128)
    assert results["experts"].w2.shape == case.experts.w2.shape
    assert_zero(results)
    weights, ids = jmoe.route(case.logits, case.router, backend=backend)
    assert weights.shape == ids.shape == (*tokens, 2)
    assert (weights.dtype, ids.dtype) == ("float32", "int32")


@pytest.mark.memcheck
def test_one_token_with_no_token_axis(any_backend):
    case = make_case((), model=64, hidden=128, count=3)
    assert_forward(call(case, backend=any_backend), case)


@pytest.mark.memcheck
@pytest.mark.parametrize("tokens", [1, 131])
def test_ragged_tails(compiled_backend, tokens):
    """Odd in every count, and neither width is a multiple of 128."""
    case = make_case(tokens, model=192, hidden=320, count=7, router=jmoe.Router(3), biases=True)
    assert_trained(train(case, compiled_backend), case)


def on_backends(small, large):
    """Each backend with the sizes that it can afford."""
    return [
        *(("xla", size) for size in small + large),
        *(pytest.param("interpret", size, marks=pytest.mark.slow) for size in small),
        *(pytest.param("pallas", size, marks=pytest.mark.gpu) for size in small + large),
    ]


@pytest.mark.parametrize(("name", "count"), on_backends([1, 3], [160, 384, 1024, 1025, 4096]))
def test_the_last_of_any_number_of_experts(name, count):
    count = min(count, most_experts(name))
    case = make_case(3, model=128, hidden=64, count=1, router=jmoe.Router(1))
    logits = np.tile(np.arange(count, dtype=np.float32) / count, (3, 1))
    routing = jmoe.route(logits, case.router, backend=name)
    assert np.asarray(routing.ids).tolist() == [[count - 1]] * 3

    experts = jax.tree.map(lambda w: np.pad(w, [(count - 1, 0), (0, 0), (0, 0)]), case.experts)
    y = call(case._replace(logits=logits, experts=experts), backend=name)
    assert_forward(y, case)


def test_many_experts_with_few_tokens_each(compiled_backend):
    case = make_case(150, model=128, hidden=64, count=300, router=jmoe.Router(6))
    assert_trained(train_optimized(case, compiled_backend), case)


def test_the_most_choices(compiled_backend):
    case = make_case(5, model=128, hidden=64, count=64, router=jmoe.Router(64, scale=8))
    assert_forward(call(case, backend=compiled_backend), case)


@pytest.mark.parametrize(("name", "tokens"), on_backends([1], [129, 4096]))
def test_one_expert_takes_every_token(name, tokens):
    case = make_case(tokens, count=8).routed(
        np.full((tokens, 1), 7, np.int32), np.ones((tokens, 1))
    )
    x, w1, w2 = (np.float32(a) for a in (case.x, case.experts.w1[7], case.experts.w2[7]))
    gate, up = np.split(x @ w1, 2, axis=1)
    dense = (gate / (1 + np.exp(-gate)) * up) @ w2
    assert_close(call(case, backend=name), dense, 1e-2)


def test_long_skewed_batches(compiled_backend):
    case = make_case(5003, model=128, hidden=64, count=40, router=jmoe.Router(4))
    case = case._replace(logits=case.logits + np.linspace(-6, 2, 40, dtype=np.float32))
    assert_trained(train(case, compiled_backend), case)


def test_widths_that_pallas_refuses_run_with_no_backend_named():
    case = make_case(model=24, hidden=7)
    assert_forward(call(case), case)
