"""`quantize`, `Experts.quantize` and the rounding of activations."""

import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jmoe
from jmoe.quant import fp8
from tests.layers import assert_close, assert_same_bits, assert_zero, make_case, normal, on_cpu
from tests.quantized import E4M3, FORMATS

# A little above the relative error of each format's steps on normal values.
ERRORS = dict.fromkeys(FORMATS[:3], 0.03) | {
    "int8": 0.008,
    "int4": 0.12,
    "mxfp4": 0.125,
    "nvfp4": 0.1,
}


def round_trip(format):
    @on_cpu
    def run(experts):
        quantized = experts.quantize(format)
        return jmoe.dequantize(quantized.w1), jmoe.dequantize(quantized.w2)

    return run


@pytest.mark.parametrize("format", FORMATS)
def test_weights_of_any_size_come_back_within_the_formats_step(format):
    """The gate is far larger than the up half, and the last blocks and groups are short."""
    run = round_trip(format)

    @given(st.integers(0, 2**16), st.integers(-40, 40))
    def check(seed, exponent):
        experts = make_case(model=138, hidden=100, count=3, dtype="float32", seed=seed).experts
        w1 = experts.w1 * np.float32(2.0**exponent) * np.repeat(np.float32([2**16, 1]), 100)
        w2 = experts.w2.copy()
        w2[1], w2[2, 5, 7] = 0, np.nan
        decoded_w1, decoded_w2 = run(jmoe.Experts(w1, w2))
        assert_close(np.split(decoded_w1, 2, axis=2), np.split(w1, 2, axis=2), ERRORS[format])
        assert_close(decoded_w2[0], w2[0], ERRORS[format])
        assert_zero(decoded_w2[1])
        assert np.isnan(decoded_w2[2, 5, 7])

    check()


def test_e2m1_rounds_to_nearest_with_ties_to_even():
    sizes = np.arange(0, 8, 1 / 16, dtype=np.float32)
    rows = np.stack([sizes, -sizes, np.full(128, 6), np.zeros(128)], axis=1, dtype=np.float32)
    weight = jmoe.quantize(rows[None], "mxfp4", layout="out_in")
    expected = rows.astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
    assert_same_bits(jmoe.dequantize(weight, layout="out_in")[0], expected)


def test_both_layouts_give_the_same_weight():
    w = normal(np.random.default_rng(0), (2, 96, 24), "bfloat16")
    weight = jmoe.quantize(w, "int4", group=32)
    assert weight.shape == (2, 24, 96)
    assert_same_bits(jmoe.quantize(w.mT, "int4", group=32, layout="out_in"), weight)


@pytest.mark.parametrize(
    ("format", "group", "scheme", "scales"),
    [
        ("int8", None, "int8/float32/signed", (5, 384)),
        ("int8", 64, "int8/g64/bfloat16", (5, 384, 5)),
        ("int4", None, "int4/g128/bfloat16", (5, 384, 3)),
        ("int4", 320, "int4/float32", (5, 384)),
        ("fp8_tensor", None, "fp8_tensor/float32/halves", (5, 2)),
        ("fp8_block", 128, "fp8_block/g128/float32/halves", (5, 4, 3)),
        ("nvfp4", None, "nvfp4/g16/float8_e4m3fn/halves", (5, 384, 20)),
    ],
)
def test_the_scheme_that_is_chosen(format, group, scheme, scales):
    experts = make_case(model=320, hidden=192).experts
    w1 = jax.eval_shape(lambda experts: experts.quantize(format, group=group), experts).w1
    assert (str(w1.scheme), w1.scales.shape) == (scheme, scales)


quantize_rows = jax.jit(fp8.quantize_rows, static_argnums=1)


def test_activations_saturate():
    rows = np.float32([[448, 464, 465, 1000, -1000, np.inf, np.nan]])
    values, _ = quantize_rows(rows, 0, np.float32(1))
    np.testing.assert_array_equal(np.float32(values), [[448, 448, 448, 448, -448, 448, np.nan]])


@given(st.integers(0, 2**16), st.sampled_from([0, 128]))
def test_each_token_and_block_has_its_own_scale(seed, group):
    rng = np.random.default_rng(seed)
    rows = normal(rng, (5, 200)) * np.float32(2) ** rng.integers(-30, 30, (5, 1), np.int8)
    values, scales = jax.device_get(quantize_rows(rows, group))
    for index, block in enumerate([slice(128), slice(128, None)] if group else [slice(None)]):
        scale = scales[:, index, None]
        np.testing.assert_allclose(scale[:, 0], abs(rows[:, block]).max(axis=1) / 448, rtol=1e-6)
        assert_close(values[:, block], (rows[:, block] / scale).astype(E4M3), 2e-3)
