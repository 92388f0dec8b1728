"""4-bit weights that multiply fp8 activations."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jmoe
from jmoe.backends import BACKENDS
from jmoe.pallas.gemm.tactic import LayerTactic
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.quant import fp4, integer
from jmoe.pallas.simt import intrinsics
from jmoe.quant.weight import with_activations
from jmoe.tuning.key import key_of
from tests.layers import (
    assert_forward,
    assert_same_bits,
    assert_trained,
    call,
    make_case,
    train,
)
from tests.pallas.offline import compile_for
from tests.pallas.test_cards import STANDARD, real_case
from tests.pallas.test_intrinsics import interpret, run  # noqa: F401
from tests.pallas.test_quantized import check_gemm
from tests.quantized import E4M3, W4A8, problem_of, with_adapters, with_variants

GPU, SLOW = pytest.mark.gpu, pytest.mark.slow
IN_FP8 = [name for name in W4A8 if "zeros" not in name]
E2M1 = np.float64([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def with_16_bits(case):
    return case._replace(experts=with_activations(case.experts, None))


def test_every_code_is_converted_exactly_at_every_distance_between_scales(interpret):  # noqa: F811
    """Thread t has four words. Its two rows' later words lie t % 16 exponents below the first."""
    thread = np.arange(128)[:, None]
    codes = (thread[..., None] // 16 * 2 + np.arange(16).reshape(4, 4) * 5) % 16
    fours = np.int16((codes << 4 * np.arange(4)).sum(axis=2)).astype(np.int32)
    drops = thread % 16 * np.int32([0, 0, 1, 1])
    exponents = np.int32([130, 90, 130, 90] - drops)

    def body(inputs, outputs, _):
        place = intrinsics.thread_index()
        fours, exponents = (intrinsics.load(array, place, 0, width=4) for array in inputs)
        words, scales = fp4.to_e4m3(fours, [exponents])
        results = integer.to_e4m3(fours, [])[0], words, intrinsics.pack(2 * scales)
        for out_gmem, result in zip(outputs, results, strict=True):
            intrinsics.assign(out_gmem, place, 0, value=result, where=True)

    like = [fours, fours, np.float32(fours)]
    *words, scales = jax.device_get(run(body, [fours, exponents], like, interpret=interpret))
    integers, floats = (np.float64(each.view(E4M3)).reshape(codes.shape) for each in words)
    np.testing.assert_array_equal(integers, codes - 8)
    expected = E2M1[codes] * np.where(drops > 11, 0, 2.0 ** (exponents - 127))[..., None]
    np.testing.assert_array_equal(floats * scales[..., None], expected)


@pytest.mark.parametrize(
    ("variant", "tile", "widths"),
    [
        ("mxfp4-w4a8", Tile(16, 64, depth=128), (64, 160)),
        ("int4-128-w4a8", Tile(16, 128, depth=256), (128, 384)),
    ],
    ids=["part-of-a-step", "deep"],
)
def test_a_gemm_in_the_interpreter(variant, tile, widths):
    check_gemm(variant, tile, False, [5], widths, interpret=True)


@GPU
@pytest.mark.hopper
@pytest.mark.memcheck
@pytest.mark.parametrize("variant", IN_FP8)
@pytest.mark.parametrize(
    "tile", [Tile(16, 64, 256), Tile(64, 128, 128, consumers=2, turns=True)], ids=["deep", "turns"]
)
def test_a_gemm_on_ragged_groups(variant, tile):
    check_gemm(variant, tile, False, [1, 0, 33, 64, 65, 128, 300], (320, 640))


@pytest.mark.parametrize(
    ("backend", "w1", "w2", "gate"),
    [
        ("xla", "int4-128-w4a8", "mxfp4-w4a8", "first"),
        pytest.param("interpret", "mxfp4-w4a8", "int4-w4a8", "first", marks=SLOW),
        *(
            pytest.param("pallas", variant, variant, gate, marks=GPU)
            for variant, gate in zip(
                W4A8, ("first", "last", "pair", None, "interleaved"), strict=True
            )
        ),
    ],
)
def test_a_layer_with_adapters_and_its_gradients(backend, w1, w2, gate):
    tokens = 700 if backend == "pallas" else 33
    case = make_case(tokens, model=160, hidden=96, count=2, gate=gate, biases=True)
    case = with_adapters(with_variants(case, w1, w2), np.arange(tokens, dtype=np.int32) % 4 - 1)
    assert_trained(train(case, backend), case)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "backend", [pytest.param("interpret", marks=SLOW), pytest.param("pallas", marks=GPU)]
)
def test_two_consumers_with_a_gate_and_its_up_half_in_each_product(backend):
    case = make_case(70, model=256, hidden=128, count=1, router=jmoe.Router(1))
    case, tile = with_variants(case, "int4-128-w4a8", "mxfp4-w4a8"), Tile(96, 64, 128, consumers=2)
    assert_forward(call(case, backend=backend, tactic=LayerTactic(tile, tile)), case)


def test_the_xla_backend_rounds_the_activations():
    case = with_variants(make_case(), "mxfp4-w4a8", "mxfp4-w4a8")
    rounded, exact = (np.float64(call(c, backend="xla")) for c in (case, with_16_bits(case)))
    assert 1e-2 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 6e-2


@pytest.mark.parametrize(
    ("card", "variant", "tokens", "options", "rounds"),
    [
        ("H100", "mxfp4-w4a8", 129, {}, True),
        ("H100", "mxfp4-w4a8", 128, {}, False),
        ("H100", "int4-128-w4a8", 1, {"batch_invariant": True}, True),
        ("H100", "int4-32-zeros-w4a8", 129, {}, False),
        ("A100", "mxfp4-w4a8", 129, {}, False),
    ],
)
def test_a_call_that_does_not_round_is_the_call_without_fp8(card, variant, tokens, options, rounds):
    case = with_variants(make_case(tokens, model=256, hidden=128, count=8), variant, variant)
    layer = functools.partial(call, backend="pallas", **options)
    with jmoe.target(card):
        own, plain = (jax.make_jaxpr(layer)(each) for each in (case, with_16_bits(case)))
        [(first,), (second,)] = (jmoe.explain(layer, each) for each in (case, with_16_bits(case)))
    assert ["f8_e4m3" in str(jaxpr) for jaxpr in (own, plain)] == [rounds, False]
    assert rounds or first.tactic == second.tactic


@GPU
def test_batch_invariance():
    case = with_variants(make_case(700, model=256, hidden=128), "mxfp4-w4a8", "int4-128-w4a8")
    few = case._replace(x=case.x[:3], logits=case.logits[:3])
    whole, part = (call(c, backend="pallas", batch_invariant=True) for c in (case, few))
    assert_forward(whole, case)
    assert_same_bits(part, whole[:3])


@pytest.mark.parametrize(
    ("format", "model"),
    [
        ("mxfp4", STANDARD[1]),
        *(pytest.param("int4", model, marks=SLOW) for model in STANDARD[1::4]),
    ],
)
def test_a_real_layer_compiles_to_fp8_products_with_no_spill(format, model):
    case = real_case(model._replace(format=format), 8192)
    compiled = compile_for(
        "H100", call, case._replace(experts=with_activations(case.experts, "fp8"))
    )
    assert "e4m3.e4m3" in compiled.text and ".bf16.bf16" not in compiled.text
    assert set(compiled.spills.values()) == {0} and "serialized" not in compiled.text


def test_the_option_reaches_both_weights_and_their_key_and_stops_the_reordering():
    case = make_case(model=128, hidden=64)
    experts = case.experts.quantize("int4", activations="fp8")
    assert_same_bits(jax.tree.leaves(experts), jax.tree.leaves(case.experts.quantize("int4")))
    key = key_of(problem_of(case._replace(experts=experts.prepare())), BACKENDS["pallas"].name)
    assert [str(dict(key)[f"w{i}_format"]).split("/")[-1] for i in (1, 2)] == ["w4a8"] * 2
    assert not experts.prepare().w2.prepared


@pytest.mark.parametrize(
    ("format", "activations", "message"),
    [("nvfp4", "fp8", 'Only "int4" and "mxfp4"'), ("int4", "int8", "activations must be one of")],
)
def test_other_formats_and_activations_are_refused(format, activations, message):
    weight = jmoe.quantize(make_case().experts.w2, format)
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(weight, activations=activations)
