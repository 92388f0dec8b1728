"""Prepared weights mean what the checkpoint's order means, wherever they go."""

import dataclasses
import functools

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jmoe
from jmoe.quant import prepared
from tests.layers import (
    assert_forward,
    assert_same_bits,
    assert_trained,
    call,
    make_case,
    oracle,
    train,
)
from tests.quantized import VARIANTS, random_weight, with_adapters, with_variants

GPU, SLOW = pytest.mark.gpu, pytest.mark.slow
NIBBLES = [name for name in VARIANTS if "4" in VARIANTS[name]["format"]]


def prepare(case):
    return case._replace(experts=case.experts.prepare())


@given(
    format=st.sampled_from(["int4", "mxfp4"]),
    run=st.binary(min_size=prepared.RUN, max_size=prepared.RUN),
)
def test_any_bytes_come_back(format, run):
    values = np.frombuffer(run, np.uint8)
    reordered = prepared.reordered(values, prepared.word_table(format))
    assert prepared.restored(reordered, prepared.code_table(format)).tobytes() == run


@pytest.mark.parametrize("variant", NIBBLES)
def test_the_same_weights_in_the_same_memory(variant):
    case = with_variants(make_case(hidden=96, gate="pair"), variant, variant)
    before, after = case.experts, case.experts.prepare()
    assert not np.array_equal(before.w2.values, after.w2.values)
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.tree.leaves(before), jax.tree.leaves(after))
    for old, new in zip((*before.w1, before.w2), (*after.w1, after.w2), strict=True):
        assert_same_bits(jmoe.dequantize(new), jmoe.dequantize(old))
    assert after.prepare().w2.values is after.w2.values


def test_the_oracle_and_xla_take_prepared_weights():
    case = with_variants(make_case(), "int4-64-zeros", "nvfp4")
    assert_same_bits(oracle(prepare(case)), oracle(case))
    assert_same_bits(train(prepare(case), "xla"), train(case, "xla"))


def test_what_has_no_faster_order_is_left_as_it_is():
    case = with_variants(make_case(hidden=48), "fp8_block", "nvfp4")
    for experts in case.experts, make_case().experts:
        assert jax.tree.structure(experts.prepare()) == jax.tree.structure(experts)
        assert_same_bits(experts.prepare(), experts)


def test_stacked_layers_are_prepared_together():
    layers = [with_variants(make_case(), "mxfp4", "int4").experts for _ in range(2)]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *layers).prepare()
    assert_same_bits(jax.tree.map(lambda array: array[1], stacked), layers[1].prepare())


def test_a_run_that_was_cut_is_refused():
    weight = jmoe.Experts(*[random_weight((2, 64, 64), "int4")] * 2).prepare().w2
    with pytest.raises(ValueError, match="Cut a weight before you prepare it"):
        jmoe.dequantize(dataclasses.replace(weight, values=weight.values[..., :8]))


@pytest.mark.parametrize(
    ("backend", "w1", "w2", "dtype"),
    [
        pytest.param("interpret", "int4-32", "mxfp4", "bfloat16", marks=SLOW),
        pytest.param("pallas", "int4-32", "mxfp4", "bfloat16", marks=[GPU, pytest.mark.memcheck]),
        pytest.param("pallas", "nvfp4-halves", "int4-64-zeros", "float16", marks=GPU),
        pytest.param("pallas", "mxfp4", "nvfp4", "float16", marks=GPU),
    ],
)
def test_the_kernels_give_the_same_result_and_gradients(backend, w1, w2, dtype):
    tokens = 19 if backend == "interpret" else 300
    case = with_variants(make_case(tokens, model=160, hidden=96, dtype=dtype), w1, w2)
    case = with_adapters(case, np.arange(tokens, dtype=np.int32) % 4 - 1)
    results = train(prepare(case), backend)
    assert_same_bits(results["y"], call(case, backend=backend))
    assert_trained(results, case)


def test_the_interpreter_decodes_them():
    case = with_variants(make_case(3, model=64, hidden=64), "nvfp4", "int4-32")
    assert_forward(jax.jit(functools.partial(call, backend="interpret"))(prepare(case)), case)


def test_a_table_serves_both_orders():
    case, layer = (
        with_variants(make_case(), "int4-32", "mxfp4"),
        functools.partial(call, backend="xla"),
    )
    with jmoe.use_tactics(jmoe.tune(layer, case), strict=True):
        assert [choice.source for choice in jmoe.explain(layer, prepare(case))] == ["table"]
