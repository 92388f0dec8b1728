"""The largest sizes, and the contract on cost. test_errors.py has the errors just past them."""

import functools
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from tests.layers import (
    assert_close,
    assert_forward,
    assert_trained,
    call,
    make_case,
    most_experts,
    oracle_train,
    train,
)
from tests.pallas.offline import lower_for_h100
from tests.quantized import with_adapters, with_variants

PER_TOKEN = "x", "logits", "cotangent"


@pytest.mark.slow
def test_the_most_experts_and_choices(compiled_backend):
    count = most_experts(compiled_backend)
    case = make_case(5, model=64, hidden=64, count=count, router=jmoe.Router(64, scale=8))
    assert_trained(train(case, compiled_backend), case)


@pytest.mark.slow
def test_the_highest_rank(compiled_backend):
    case = with_adapters(make_case(), np.arange(19, dtype=np.int32) % 4 - 1, ranks=(512, 512))
    assert_trained(train(case, compiled_backend), case)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["xla", "pallas"])
def test_the_most_rows_are_lowered(name):
    """No GPU holds them, but a count that passed 32 bits would raise on the way."""
    case = make_case(1, model=64, hidden=64, count=2, router=jmoe.Router(1))
    like = {field: getattr(case, field) for field in PER_TOKEN}
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct((2**31 - 1, a.shape[1]), a.dtype), like)
    lowered = lower_for_h100(functools.partial(train, backend=name), case._replace(**shapes))
    assert lowered.out_info["x"].shape == (2**31 - 1, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", [None, "fp8_block", "int4-32"])
def test_weights_past_two_to_the_31_elements(variant):
    last = make_case(model=1024, hidden=704, count=2, router=jmoe.Router(1))
    last = with_variants(last, variant, variant).routed(np.arange(19)[:, None] % 2)
    pad = jax.jit(functools.partial(jnp.pad, pad_width=[(3070, 0), (0, 0), (0, 0)]))
    case = last._replace(experts=jax.tree.map(pad, last.experts))
    assert_forward(call(case.routed(last.routing.ids + 3070), backend="pallas"), last)


@pytest.mark.gpu
def test_time_and_memory_grow_in_proportion_to_81920_tokens():
    """The same 64 tokens over and over. The rows of the second projection pass 2^31 elements."""
    base = make_case(64, model=4096, hidden=128, count=16, router=jmoe.Router(8, scale=2))
    expected = oracle_train(base)

    def measure(tokens):
        copies = tokens // 64
        repeated = {field: jnp.tile(getattr(base, field), (copies, 1)) for field in PER_TOKEN}
        case = jax.device_put(base._replace(**repeated))
        step = train.lower(case, "pallas").compile()
        results = step(case)
        assert_close(results["y"][-64:], expected["y"], 1e-2)
        for name in "x", "logits":
            assert_close(results[name][-64:], expected[name], 2e-2)
        total = jax.tree.map(lambda gradient: copies * gradient, expected["experts"])
        assert_close(results["experts"], total, 2e-2)
        # The least of many, since other tests share the GPU.
        times = timeit.repeat(lambda: jax.block_until_ready(step(case)), number=1, repeat=30)
        return min(times), step.memory_analysis().temp_size_in_bytes

    (time, scratch), (long_time, long_scratch) = measure(8192), measure(81920)
    print(f"{long_time / time:.2f} times the time, and {long_scratch / scratch:.2f} the scratch")
    assert long_scratch <= 10.1 * scratch
    assert long_time <= 13 * time
