"""Adapters, against the oracle with merged weights."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jmoe
from jmoe import device
from jmoe.backends import BACKENDS
from jmoe.pallas.lora.tactic import LowRank
from tests.layers import (
    assert_close,
    assert_forward,
    assert_same_bits,
    assert_trained,
    assert_zero,
    call,
    make_case,
    oracle,
    poisoned,
    train,
)
from tests.quantized import problem_of, with_adapters, with_variants

SMALL = {"model": 24, "hidden": 40, "count": 4, "dtype": "float32"}
IDS = np.arange(19, dtype=np.int32) % 4 - 1  # More adapters than K, every one in use, and none.
CASE = with_adapters(make_case(**SMALL, biases=True), IDS)

run = functools.partial(call, backend="xla")


def test_each_token_gets_its_own_adapter():
    @given(st.integers(0, 2**16))
    def check(seed):
        ids = np.random.default_rng(seed).integers(-2, 5, 19, np.int32)
        case = with_adapters(make_case(**SMALL, biases=True, seed=seed), ids)
        assert_trained(train(case, "xla"), case)

    assert_trained(train(CASE, "xla"), CASE)
    check()


KERNELS = [
    pytest.param("interpret", marks=pytest.mark.slow),
    pytest.param("pallas", marks=pytest.mark.gpu),
]
# The options of `make_case`, then those of `with_adapters`.
FORMS = {
    "whole": ({"biases": True}, {"ranks": (4, 4)}),
    "halves": (
        {"gate": "last", "weight_on_input": True, "choices": 4},
        {"ranks": (4, 0), "pairs": ["a1"], "shared": ["b1"], "dtype": "float32"},
    ),
    "interleaved": (
        {"gate": "interleaved", "dtype": "float16"},
        {"ranks": (3, 0), "pairs": ["a1", "b1"], "dtype": "bfloat16"},
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kernels", KERNELS)
def test_the_kernels_train_adapters_and_feel_no_unused_one(kernels, form):
    options, adapters = FORMS[form]
    tokens = 7  # The interpreter affords only these, and ranks of one chunk.
    if kernels == "pallas":
        tokens, adapters = 700, adapters | {"ranks": [9 * rank for rank in adapters["ranks"]]}
    ids = np.arange(tokens, dtype=np.int32) % 6 - 1
    case = make_case(tokens, model=64, hidden=64, count=2, **options)
    clean = with_adapters(case, np.where(ids == 1, 2, ids), count=4, **adapters)
    if "choices" in options:
        clean = clean._replace(expert_map=np.int32([1, -1, 0, -1]))
    case = clean._replace(lora=jax.tree.map(lambda array: poisoned(array, 1), clean.lora))
    results = train(case, kernels)
    assert_trained(results, clean)
    assert_zero(jax.tree.map(lambda array: array[1], results["lora"]))
    if kernels == "pallas":
        assert_same_bits(train(case, kernels), results)


@pytest.mark.gpu
def test_a_tokens_bits_depend_on_no_tactic_and_no_neighbour():
    ids = np.arange(300, dtype=np.int32) % 4 - 1
    case = with_adapters(make_case(300, model=2240, hidden=320), ids, ranks=(16, 40))
    y = jax.device_get(call(case, backend="pallas", batch_invariant=True))
    assert_forward(y, case)
    alone = call(case.take([6]), backend="pallas", batch_invariant=True)
    assert_same_bits(alone, y[6:7])
    shapes = {"up_lora": LowRank(32, 1, 2), "down_lora": LowRank(8, 4, 4, True)}
    tactic = dataclasses.replace(BACKENDS["pallas"].candidates(problem_of(case))[0], **shapes)
    spoiled = case._replace(x=poisoned(case.x, slice(0, None, 3)))
    assert_same_bits(call(spoiled, backend="pallas", tactic=tactic)[1::3], y[1::3])


def test_the_oracle_merges_as_the_formula_says():
    a1, b1, a2, b2 = (array[1] for array in jax.tree.leaves(CASE.lora))
    merged = CASE._replace(lora=None, adapter_ids=None).with_weights(
        w1=CASE.experts.w1 + (b1 @ a1).mT, w2=CASE.experts.w2 + (b2 @ a2).mT
    )
    assert_close(oracle(CASE)[IDS == 1], oracle(merged)[IDS == 1], 1e-5)


@pytest.mark.slow
def test_pairs_and_shared_matrices_with_an_expert_map():
    case = make_case(**SMALL, choices=6, gate="last", weight_on_input=True, layout="out_in")
    case = with_adapters(case, IDS, pairs=["a1"], shared=["a1", "b2"])
    case = case._replace(expert_map=np.int32([3, -1, 0, 2, -1, 1]))
    assert_trained(train(case, "xla"), case)


@pytest.mark.parametrize("gate", ["last", "interleaved"])
def test_the_first_of_a_pair_is_the_gates(gate):
    case = with_adapters(make_case(**SMALL, gate=gate), None, pairs=["b1"], ranks=(4, 0))
    gate_rows, up_rows = case.lora.b1
    if gate == "last":
        whole = np.concatenate([up_rows, gate_rows], axis=2)
    else:
        whole = np.stack([gate_rows, up_rows], axis=3).reshape(3, 4, 80, 4)
    assert_forward(run(case), case._replace(lora=dataclasses.replace(case.lora, b1=whole)))


def test_float32_adapters_train_on_quantised_experts():
    case = with_variants(make_case(model=64, hidden=96, gate="pair"), "int4-32", "nvfp4")
    case = with_adapters(case, IDS, pairs=["a1", "b1"], dtype="float32")
    assert_trained(train(case, "xla"), case)


def test_one_projection_of_fp8_experts_with_no_gate():
    case = with_variants(make_case(model=64, hidden=96, gate=None), "fp8_block", "fp8_block")
    case = with_adapters(case, None, ranks=(0, 5))
    assert_forward(run(case), case)


def test_adapters_that_no_token_chose_are_not_felt(any_backend):
    run, case = functools.partial(call, backend=any_backend), CASE
    if any_backend != "xla":
        case = with_adapters(make_case(model=64, hidden=64, count=2, biases=True), IDS)
    without = jax.device_get(run(case._replace(lora=None)))
    spoiled = case._replace(lora=jax.tree.map(lambda array: poisoned(array, ...), case.lora))
    for ids in np.full(19, -1, np.int32), np.full(19, 3, np.int32), np.full(19, 2**32, np.int64):
        assert_close(run(spoiled._replace(adapter_ids=ids)), without, 1e-6)
    assert_same_bits(run(case._replace(lora=jmoe.LoRA(None, None, None, None))), without)


def test_a_gpus_spare_steps_leave_an_unused_adapters_gradient_zero():
    clean = CASE._replace(adapter_ids=np.minimum(IDS, 1))
    case = clean._replace(lora=jax.tree.map(lambda array: poisoned(array, 2), CASE.lora))
    with device.target(device.Device("cuda", "NVIDIA A100")):
        results = train(case, "xla")
    assert_trained(results, clean)
    assert_zero(jax.tree.map(lambda array: array[2], results["lora"]))


def test_batch_invariance_and_vmap():
    invariant = functools.partial(run, batch_invariant=True)

    def one_token(x, logits, adapter_ids):
        return invariant(CASE._replace(x=x, logits=logits, adapter_ids=adapter_ids))

    y = jax.device_get(jax.vmap(one_token)(CASE.x, CASE.logits, IDS))
    assert_forward(y, CASE)
    assert_same_bits(invariant(CASE.take([6])), y[6:7])


def test_training_adapters_needs_no_memory_of_the_weights_size():
    case = make_case(4, model=128, hidden=128, count=64, dtype="float32")
    case = with_adapters(case, IDS[:4], count=2, ranks=(1, 1))
    step = jax.jit(jax.grad(lambda lora, case: run(case._replace(lora=lora)).sum()))
    scratch = step.lower(case.lora, case).compile().memory_analysis().temp_size_in_bytes
    assert scratch < case.experts.w2.nbytes / 4


A1, B1, A2, B2 = jax.tree.leaves(CASE.lora)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a1": A1.mT}, ValueError, "lora.a1 must have shape (3, 4, 24, 24)"),
        ({"b1": B1[:, :, :40]}, ValueError, "lora.b1 must have shape (3, 4, 80, 4)"),
        ({"b2": B2[:2]}, ValueError, "lora.b2 must have shape (3, 4, 24, 3)"),
        ({"a2": A2[:, :2]}, ValueError, "or 1 in place of the 4 experts"),
        ({"a1": (A1, A1[:, :, :2])}, ValueError, "lora.a1[1] must have shape (3, 4, 4, 24)"),
        ({"a1": A1[0]}, ValueError, "For one adapter, add an axis"),
        ({"b2": None}, ValueError, "must both be given"),
        ({"a2": (A2, A2)}, ValueError, "only a1 and b1 of gated experts"),
        ({"a2": A2.astype(np.int32)}, TypeError, "lora.a2 must have a dtype that is floating"),
        ({"a2": A2.repeat(171, 2), "b2": B2.repeat(171, 3)}, ValueError, "at most 512, got 513"),
    ],
)
def test_adapters_that_do_not_fit(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        run(CASE._replace(lora=dataclasses.replace(CASE.lora, **changes)))


def test_other_mistakes():
    with pytest.raises(ValueError, match=r"adapter_ids must have shape \(19,\)"):
        run(CASE._replace(adapter_ids=IDS[:, None]))
    with pytest.raises(ValueError, match="adapter_ids came without lora"):
        run(CASE._replace(lora=None), adapter_ids=IDS)
    with pytest.raises(TypeError, match=r"lora must be a jmoe\.LoRA"):
        run(CASE._replace(lora=(A1, B1, A2, B2)))
