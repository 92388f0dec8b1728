"""Adapters, against the oracle with merged weights. Only the XLA backend has them."""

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
from tests.quantized import with_adapters, with_variants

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


def test_adapters_that_no_token_chose_are_not_felt():
    without = jax.device_get(run(CASE._replace(lora=None)))
    spoiled = CASE._replace(lora=jax.tree.map(lambda array: poisoned(array, ...), CASE.lora))
    for ids in np.full(19, -1, np.int32), np.full(19, 3, np.int32), np.full(19, 2**32, np.int64):
        assert_close(run(spoiled._replace(adapter_ids=ids)), without, 1e-6)
    assert_same_bits(run(CASE._replace(lora=jmoe.LoRA(None, None, None, None))), without)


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
    with pytest.raises(ValueError, match="no kernels for LoRA"):
        call(with_adapters(make_case(), IDS), backend="pallas")
