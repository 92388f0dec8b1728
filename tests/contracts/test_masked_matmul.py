"""`masked_matmul`, against NumPy, on each backend that has it."""

import functools
import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jmoe
from tests.layers import TOLERANCE, assert_close, assert_zero, normal
from tests.quantized import E4M3, EVERY_VARIANT, random_weight

GROUPS, ROWS, INPUTS, OUTPUTS = 4, 21, 192, 64
COUNTS = np.int32([21, 0, 5, 13])


def operands(dtype, seed=0):
    rng = np.random.default_rng(seed)
    lhs = normal(rng, (GROUPS, ROWS, INPUTS), dtype)
    return lhs, normal(rng, (GROUPS, INPUTS, OUTPUTS), dtype, INPUTS**-0.5)


def on_both(*values):
    return [("xla", *values), pytest.param("pallas", *values, marks=pytest.mark.gpu)]


def masked(array, counts, fill=0):
    live = np.arange(ROWS)[:, None] < counts[:, None, None]
    return np.where(live, array, np.asarray(fill, array.dtype))


@pytest.mark.parametrize(
    ("compiled_backend", "dtype", "layout"),
    [*on_both("bfloat16", "in_out"), *on_both("float16", "out_in"), ("xla", "float32", "in_out")],
)
def test_live_rows_for_any_counts(compiled_backend, dtype, layout):
    lhs, rhs = operands(dtype)
    stored = rhs if layout == "in_out" else rhs.mT
    multiply = functools.partial(jmoe.masked_matmul, layout=layout, backend=compiled_backend)
    count = st.integers(-1, ROWS + 1) | st.sampled_from([-(2**31), 2**31 - 1])

    @given(st.lists(count, min_size=GROUPS, max_size=GROUPS).map(np.int32))
    def check(counts):
        result = np.asarray(multiply(masked(lhs, counts, np.nan), stored, counts))
        assert result.dtype == lhs.dtype
        expected = np.float64(lhs) @ np.float64(rhs)
        assert_close(masked(result, counts), masked(expected, counts), TOLERANCE[dtype])

    check()


def test_padding_adds_nothing_to_the_gradients(compiled_backend):
    lhs, rhs = operands("bfloat16")
    cotangent = normal(np.random.default_rng(1), (GROUPS, ROWS, OUTPUTS), "bfloat16")
    multiply = functools.partial(jmoe.masked_matmul, backend=compiled_backend)

    @jax.jit
    def gradients(lhs, rhs, cotangent):
        return jax.vjp(lambda lhs, rhs: multiply(lhs, rhs, COUNTS), lhs, rhs)[1](cotangent)

    found = gradients(masked(lhs, COUNTS, np.nan), rhs, masked(cotangent, COUNTS, np.nan))
    lhs, cotangent = (np.float64(masked(array, COUNTS)) for array in (lhs, cotangent))
    assert_close(found, (cotangent @ np.float64(rhs).mT, lhs.mT @ cotangent), 2e-2)
    assert_zero([found[0][1], found[0][2, 5:], found[1][1]])


@pytest.mark.parametrize(
    ("compiled_backend", "variant", "scales"),
    [
        *on_both("fp8_block", (GROUPS, ROWS, 2)),
        *on_both("fp8_channel", (GROUPS, ROWS)),
        *on_both("fp8_block-64", (GROUPS, ROWS, 3)),
        *on_both("fp8_block-64", (GROUPS, ROWS, 6)),
        ("xla", "fp8_block", (GROUPS, ROWS, 6)),
        ("xla", None, ()),
    ],
)
def test_an_fp8_lhs_is_not_rounded_again(compiled_backend, variant, scales):
    lhs, rhs = operands("float16")
    lhs, plain = lhs.astype(E4M3), rhs
    if variant:
        rhs = random_weight((GROUPS, OUTPUTS, INPUTS), **EVERY_VARIANT[variant])
        plain = jmoe.dequantize(rhs)
    scales = np.float32(np.random.default_rng(1).uniform(0.5, 2, scales))
    multiply = functools.partial(jmoe.masked_matmul, lhs_scales=scales, backend=compiled_backend)
    result = np.asarray(multiply(masked(lhs, COUNTS, np.nan), rhs, COUNTS))
    assert result.dtype == ("bfloat16" if variant else "float16")
    spread = scales[..., None]
    if scales.ndim == 3:
        spread = scales.repeat({2: [128, 64], 3: 64, 6: 32}[scales.shape[2]], axis=2)
    expected = (np.float64(lhs) * spread) @ np.float64(plain)
    assert_close(masked(result, COUNTS), masked(expected, COUNTS), TOLERANCE[result.dtype.name])


@pytest.mark.parametrize("format", ["fp8_block", "fp8_channel"])
def test_hopper_leaves_an_lhs_to_xla_that_it_would_round_again(format):
    lhs, rhs = operands("float16")
    multiply = functools.partial(jmoe.masked_matmul, lhs_scales=np.ones((GROUPS, ROWS, 6), "f"))
    arrays = lhs.astype(E4M3), jmoe.quantize(rhs, format), COUNTS
    with jmoe.target("H100"), pytest.raises(ValueError, match="each 32 inputs needs fp8 blocks"):
        jax.eval_shape(functools.partial(multiply, backend="pallas"), *arrays)
    with jmoe.target("A10"):
        assert [choice.backend for choice in jmoe.explain(multiply, *arrays)] == ["pallas"]


@pytest.mark.parametrize("block", [128, 32])
def test_an_fp8_rhs_rounds_each_block_of_a_plain_lhs(block):
    lhs, _ = operands("float32")
    rhs = random_weight((GROUPS, OUTPUTS, INPUTS), "fp8_block", group=block)
    blocks = np.split(lhs, range(block, INPUTS, block), axis=2)
    scales = [abs(b).max(axis=2, keepdims=True) / 448 for b in blocks]
    rounded = [np.float32((b / s).astype(E4M3)) * s for b, s in zip(blocks, scales, strict=True)]
    expected = np.concatenate(rounded, axis=2) @ np.float64(jmoe.dequantize(rhs))
    result = np.asarray(jmoe.masked_matmul(lhs, rhs, COUNTS, backend="xla"))
    assert_close(masked(result, COUNTS), masked(expected, COUNTS), 1e-5)


def test_no_rows():
    lhs, rhs = operands("bfloat16")
    assert jmoe.masked_matmul(lhs[:, :0], rhs, COUNTS).shape == (GROUPS, 0, OUTPUTS)


LHS, RHS = operands("bfloat16")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"lhs": LHS[0]}, ValueError, "lhs must have shape [groups, rows, in]"),
        ({"lhs": LHS[:3]}, ValueError, "lhs has 3 groups, but rhs has 4"),
        ({"lhs": LHS.astype("float32")}, TypeError, "lhs is float32 but rhs is bfloat16"),
        ({"rhs": RHS.mT}, ValueError, 'fit layout="out_in"'),
        ({"counts": COUNTS[:3]}, ValueError, "counts must have shape (4,)"),
        ({"lhs": LHS.astype(E4M3)}, ValueError, "needs lhs_scales: float32 of shape (4, 21, 2)"),
        ({"lhs_scales": np.float32(1)}, TypeError, "belong to a float8_e4m3fn lhs"),
        (
            {"lhs": LHS.astype(E4M3), "lhs_scales": np.ones((4, 21, 4), np.float32)},
            ValueError,
            "lhs_scales must be float32 of shape (4, 21, 2)",
        ),
    ],
)
def test_mistakes(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jmoe.masked_matmul(**{"lhs": LHS, "rhs": RHS, "counts": COUNTS} | changes)
