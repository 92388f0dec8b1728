"""`grouped_matmul` means what `jax.lax.ragged_dot` means."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jmoe
from tests.layers import TOLERANCE, assert_close, assert_zero, normal, poisoned


def operands(rows, groups, inputs=64, outputs=128, dtype="bfloat16"):
    rng = np.random.default_rng(0)
    rhs = normal(rng, (groups, inputs, outputs), dtype, inputs**-0.5)
    return normal(rng, (rows, inputs), dtype), rhs, normal(rng, (rows, outputs), dtype)


@functools.partial(jax.jit, static_argnames=("backend", "layout"))
def train(lhs, rhs, cotangent, sizes, backend, layout="in_out"):
    multiply = functools.partial(jmoe.grouped_matmul, layout=layout, backend=backend)
    y, vjp = jax.vjp(lambda lhs, rhs: multiply(lhs, rhs, sizes), lhs, rhs)
    return y, *vjp(cotangent)


def oracle(lhs, rhs, cotangent, sizes):
    lhs, rhs, cotangent = (np.asarray(array, np.float64) for array in (lhs, rhs, cotangent))
    y, d_lhs, d_rhs = np.zeros_like(cotangent), np.zeros_like(lhs), np.zeros_like(rhs)
    start = 0
    for group, size in enumerate(sizes):
        rows = slice(start, start := start + max(int(size), 0))
        y[rows], d_lhs[rows] = lhs[rows] @ rhs[group], cotangent[rows] @ rhs[group].T
        d_rhs[group] = lhs[rows].T @ cotangent[rows]
    return y, d_lhs, d_rhs


def check(backend, lhs, rhs, cotangent, sizes, layout="in_out"):
    stored = (lambda w: w) if layout == "in_out" else (lambda w: w.swapaxes(1, 2))
    y, d_lhs, d_rhs = jax.device_get(train(lhs, stored(rhs), cotangent, sizes, backend, layout))
    expected, tolerance = oracle(lhs, rhs, cotangent, sizes), TOLERANCE[lhs.dtype.name]
    assert y.dtype == d_lhs.dtype == d_rhs.dtype == lhs.dtype
    assert_close(y, expected[0], tolerance)
    assert_close((d_lhs, stored(d_rhs)), expected[1:], 2 * tolerance)
    return y, d_lhs, d_rhs


def test_the_oracle_is_ragged_dot():
    lhs, rhs, cotangent = operands(20, 3, dtype="float32")
    sizes = np.int32([7, 0, 9])
    expected = jax.lax.ragged_dot(lhs, rhs, sizes, precision="highest")
    assert_close(oracle(lhs, rhs, cotangent, sizes)[0], expected, 1e-5)


@pytest.mark.memcheck
def test_rows_past_the_last_group_give_and_get_zero(backend):
    lhs, rhs, cotangent = operands(16, 2)
    lhs, cotangent = poisoned(lhs, slice(8, None)), poisoned(cotangent, slice(8, None))
    y, d_lhs, _ = check(backend, lhs, rhs, cotangent, np.int32([3, 5]))
    assert_zero((y[8:], d_lhs[8:]))


def test_torchs_layout_with_empty_groups(any_backend):
    lhs, rhs, cotangent = operands(77, 5, 128, 64, "float16")
    rhs = poisoned(rhs, [0, 2, 4])
    _, _, d_rhs = check(any_backend, lhs, rhs, cotangent, np.int32([0, 70, 0, 7, 0]), "out_in")
    assert_zero(d_rhs[[0, 2, 4]])


def test_any_sizes_stay_within_the_rows(compiled_backend):
    """A negative group is empty, and groups are cut off at the last row."""
    arrays = operands(333, 6, 192, 320)
    size = st.integers(-3, 150) | st.sampled_from([0, 64, 128, 2**31 - 1, -(2**31)])

    @given(st.lists(size, min_size=6, max_size=6))
    def run(sizes):
        check(compiled_backend, *arrays, np.int32(sizes))

    run()


@pytest.mark.parametrize("sizes", [np.uint8([200, 100, 9]), np.int64([5, 2**32 + 1, 3])], ids=str)
def test_sizes_of_any_dtype_do_not_wrap(compiled_backend, sizes):
    with jax.enable_x64(sizes.itemsize == 8):
        check(compiled_backend, *operands(320, 3), sizes)


def test_no_rows(backend):
    y, d_lhs, d_rhs = train(*operands(0, 2), np.int32([0, 0]), backend)
    assert (y.shape, d_lhs.shape, d_rhs.shape) == ((0, 128), (0, 64), (2, 64, 128))
    assert_zero(d_rhs)


def test_odd_widths_with_no_backend_named():
    lhs, rhs = np.ones((5, 24), "bfloat16"), np.ones((2, 24, 8), "bfloat16")
    y = jmoe.grouped_matmul(lhs, rhs, np.int32([3, 2]))
    np.testing.assert_array_equal(np.asarray(y, np.float32), np.full((5, 8), 24))


def test_float32():
    check("xla", *operands(50, 3, 24, 40, "float32"), np.int32([20, 1, 25]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "groups", "inputs", "outputs"), [(524416, 2, 4096, 64), (513, 513, 2048, 2048)]
)
def test_arrays_past_two_to_the_31_elements(rows, groups, inputs, outputs):
    def ones_then(last, *shape):
        first_axis = jax.lax.broadcasted_iota(jnp.int32, shape, 0)
        return jnp.where(first_axis == shape[0] - 1, last, 1).astype(jnp.bfloat16)

    build = jax.jit(ones_then, static_argnums=(1, 2, 3))
    lhs, rhs = build(2, rows, inputs), build(4, groups, inputs, outputs)
    sizes = np.full(groups, rows // groups, np.int32)
    y = np.asarray(jmoe.grouped_matmul(lhs, rhs, sizes, backend="pallas"), np.float32)
    expected = np.repeat(poisoned(np.full(groups, inputs), -1, 4 * inputs), sizes)
    expected[-1] *= 2
    assert (y == expected[:, None]).all()
