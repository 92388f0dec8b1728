"""A batch of one token, which every kernel routes for itself."""

import functools

import jax
import numpy as np
import pytest

import jmoe
from tests.layers import assert_forward, assert_same_bits, assert_zero, call, make_case, poisoned
from tests.quantized import with_adapters, with_variants

GPU = pytest.mark.gpu
SIZES = {"model": 128, "hidden": 128}
MAP = np.int32([2, -1, 0, -1, 1, 7])


def grouped():
    bias = np.float32(np.random.default_rng(0).normal(0, 0.1, 96))
    router = jmoe.Router(5, score="sigmoid", selection_bias=bias, groups=8, top_groups=3, scale=2)
    return make_case(3, count=96, router=router, biases=True, **SIZES)


def mapped():
    case = make_case(3, count=3, choices=6, router=jmoe.Router(4), **SIZES)
    return case._replace(expert_map=MAP)


def routed():
    """A repeated id, and dropped ones whose weights are NaN."""
    ids = np.int16([[-1, 3, 3, 5, 0], [4, 2, 9, -7, 1], [5, 5, 5, 5, 2]])
    weights = poisoned(np.full(ids.shape, 0.5), (ids < 0) | (ids > 4))
    return make_case(3, **SIZES).routed(ids, weights)


def adapted():
    case = with_variants(mapped(), "fp8_block", "fp8_channel")
    return with_adapters(case, np.int32([2, -1, 0]), pairs=["a1", "b1"])


def widest():
    case = make_case(3, count=512, router=jmoe.Router(32, scale=4), model=64, hidden=64)
    return with_variants(case, "int4-32", "mxfp4")


@GPU
@pytest.mark.parametrize(
    "make", [grouped, mapped, routed, widest, pytest.param(adapted, marks=pytest.mark.memcheck)]
)
def test_a_token_alone_has_the_bits_that_it_has_in_a_batch(make):
    case, layer = make(), jax.jit(functools.partial(call, backend="pallas", batch_invariant=True))
    together = layer(case)
    assert_forward(together, case)
    assert_same_bits(np.concatenate([layer(case.take([i])) for i in range(3)]), together)


@pytest.mark.parametrize("backend", ["interpret", pytest.param("pallas", marks=GPU)])
def test_choices_that_are_dropped_or_masked(backend):
    case = with_adapters(mapped().take([0]), np.int32([1]), ranks=(0, 4))
    layer = jax.jit(functools.partial(call, backend=backend))
    case = case._replace(logits=np.float32([[1, 3, 2, 0, -1, 1.5]]), mask=np.array([True]))
    assert_forward(layer(case), case)
    assert_zero(layer(case._replace(x=poisoned(case.x, ...), mask=np.array([False]))))
