"""Each intrinsic and its interpreter twin give the same bits: those that NumPy says they should."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe import device
from jmoe.pallas.mma.ptx import from_quad, load_staged, store_transposed
from jmoe.pallas.simt import intrinsics, warp
from jmoe.pallas.simt.launch import Target, launch, warpgroup_index
from jmoe.pallas.sm90 import ptx
from tests.layers import assert_close, assert_same_bits, normal

THREAD = np.arange(128, dtype=np.int32)


@pytest.fixture(params=[True, pytest.param(False, marks=pytest.mark.gpu)], ids=["twin", "gpu"])
def interpret(request):
    return request.param


def target_for(interpret, card=None):
    """One core of that card, or else of this machine's, or else of an H100."""
    card = card or device.current()
    return Target(interpret, 1, card=card if card.capability else device.H100)


def run(body, inputs, like, scratch=(), *, interpret, warpgroups=1, card=None):
    def kernel(*refs):
        intrinsics.follow_previous_kernel()
        body(*refs)

    types = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), like)
    options = {"target": target_for(interpret, card), "blocks": 1, "warpgroups": warpgroups}
    call = functools.partial(launch, kernel, outputs=types, scratch=scratch, name="test", **options)
    return jax.jit(call)(inputs)


def per_warp(function, values):
    return np.concatenate([function(row) for row in values.reshape(4, 32)]).astype(np.int32)


def test_exchanges_within_a_warp(interpret):
    values = np.random.default_rng(0).integers(-4, 5, 128, np.int32) + THREAD // 32
    expected = [
        per_warp(lambda row: row[(3 * np.arange(32) - 5) % 32], values),
        per_warp(lambda row: np.full(32, row.min()), values),
        per_warp(lambda row: np.full(32, row.max()), values),
        per_warp(lambda row: [(row[:i] == row[i]).sum() for i in range(32)], values),
        per_warp(lambda row: (row[:, None] == row).sum(1), values),
        per_warp(lambda row: row.reshape(4, 8).sum(1).repeat(8), values),
    ]

    def body(values_gmem, outputs, _):
        thread = intrinsics.thread_index()
        value = intrinsics.load(values_gmem, thread)
        results = (
            intrinsics.shuffle(value, 3 * thread - 5),
            intrinsics.warp_reduce("min", value),
            intrinsics.warp_reduce("max", value),
            *intrinsics.match(value),
            warp.warp_sum([value], lanes=8),
        )
        for ref, result in zip(outputs, results, strict=True):
            intrinsics.store(ref, thread, value=result, run=128)

    assert_same_bits(run(body, values, expected, interpret=interpret), expected)


def test_integers_saturate_and_never_wrap(interpret):
    names = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64".split()  # noqa: SIM905
    rng = np.random.default_rng(0)
    inputs = [np.frombuffer(rng.bytes(1024), name)[:128].copy() for name in names]
    inputs[0] = THREAD % 3 == 0
    inputs[-2][:3], inputs[-1][:2] = (-1, 7, 2**32 + 1), (7, 2**32 + 1)
    expected = [np.int32([min(max(int(v), -(2**31)), 2**31 - 1) for v in x]) for x in inputs]

    def body(inputs, outputs, _):
        thread = intrinsics.thread_index()
        for source, target in zip(inputs, outputs, strict=True):
            intrinsics.store(target, thread, value=intrinsics.load(source, thread), run=128)

    with jax.enable_x64(True):
        assert_same_bits(run(body, inputs, expected, interpret=interpret), expected)


@pytest.mark.parametrize(
    ("dtype", "width"), [("bfloat16", 16), ("float16", 4), ("float32", 8), ("float64", 8)]
)
def test_vectors_are_gathered_masked_and_rounded(interpret, dtype, width):
    source = normal(np.random.default_rng(0), (128, width), dtype)
    picked = np.where(THREAD[:, None] % 5 > 0, source[::-1], 0).astype(np.float32)
    expected = np.where(picked > 0, 3 * picked, np.float32(-1))[:, ::-1].astype(source.dtype)

    def body(source_gmem, out_gmem, _):
        thread = intrinsics.thread_index()
        where = warp.divide(thread, 5)[1] > 0
        row = jnp.where(where, 127 - thread, 2**30)  # A masked thread's index may be anything.
        values = intrinsics.load(source_gmem, row, 0, where=where, width=width)
        values = intrinsics.select(values > 0, 3 * values, -1.0)
        intrinsics.store(
            out_gmem, thread, 0, value=intrinsics.pack(intrinsics.unpack(values)[::-1])
        )

    with jax.enable_x64(dtype == "float64"):
        assert_same_bits(run(body, source, expected, interpret=interpret), expected)


def test_reciprocals_and_powers_of_two(interpret):
    values = normal(np.random.default_rng(0), (128, 4), scale=25)
    expected = [1 / values, np.float32(2 ** np.float64(values))]

    def body(values_gmem, outputs, _):
        thread = intrinsics.thread_index()
        intrinsics.prefetch(values_gmem, thread, 0, where=True)
        own = intrinsics.load(values_gmem, thread, 0, width=4)
        for op, out_gmem in zip(("rcp", "ex2"), outputs, strict=True):
            intrinsics.store(out_gmem, thread, 0, value=intrinsics.approximate(op, own))

    inverses, powers = run(body, values, expected, interpret=interpret)
    np.testing.assert_array_max_ulp(inverses, expected[0], 1)
    np.testing.assert_array_max_ulp(powers, expected[1], 2)


def test_exchanges_within_a_quad(interpret):
    values = normal(np.random.default_rng(0), (128, 4), "bfloat16").astype(np.float32)
    picks, quads = [(3, 2), (0, None), (1, 0), (2, 2)], values.reshape(32, 4, 4)
    picked = [values[:, i] if lane is None else quads[:, lane, i].repeat(4) for i, lane in picks]
    expected = [np.stack(picked, axis=1)] * 2

    def body(values_gmem, outputs, _):
        thread = intrinsics.thread_index()
        own = intrinsics.load(values_gmem, thread, 0, width=4)
        for dtype, out_gmem in zip(("float32", "bfloat16"), outputs, strict=True):
            value = from_quad(own.astype(dtype), picks).astype("float32")
            intrinsics.store(out_gmem, thread, 0, value=value)

    assert_same_bits(run(body, values, expected, interpret=interpret), expected)


@pytest.mark.parametrize("count", [1, 33, 600])
def test_counting_and_scanning_in_shared_memory(interpret, count):
    ids = np.random.default_rng(0).integers(-1, count, 128, np.int32)
    expected = np.int32([(ids[ids >= 0] < i).sum() for i in range(count + 1)])

    def body(ids_gmem, out_gmem, scratch):
        (counts_smem, starts_smem), thread = scratch, intrinsics.thread_index()
        for first in range(0, count, 128):
            intrinsics.assign(counts_smem, first + thread, value=0, where=first + thread < count)
        intrinsics.sync_threads()
        own = intrinsics.load(ids_gmem, thread)
        intrinsics.increment(counts_smem, own, where=own >= 0)
        intrinsics.sync_threads()
        warp.scan_into(starts_smem, lambda i, where: intrinsics.load(counts_smem, i, where=where))
        for i in (first + thread for first in range(0, count + 1, 128)):
            start = intrinsics.load(starts_smem, i, where=i <= count)
            intrinsics.store(out_gmem, i, value=start, where=i <= count)

    scratch = [plgpu.SMEM((size,), jnp.int32) for size in (count, count + 1)]
    assert_same_bits(run(body, ids, expected, scratch, interpret=interpret), expected)


@pytest.mark.hopper
def test_rows_are_gathered_multiplied_and_transposed(interpret):
    rng = np.random.default_rng(0)
    x, w = normal(rng, (50, 192), "bfloat16"), normal(rng, (64, 128), "bfloat16", 0.1)
    rows = np.where(np.arange(32) % 7 == 3, -1, rng.integers(0, 50, 32)).astype(np.int32)
    # The tile starts at column 128, so its second half lies past the end and must be zeros.
    expected = np.where(rows[:, None] < 0, 0, np.float32(x[rows, 128:]) @ np.float32(w[:, :64].T))

    def body(inputs, out_gmem, scratch):
        (x_gmem, w_gmem, rows_gmem), (x_smem, w_smem, staging_smem, full) = inputs, scratch
        row, piece = warp.divide(intrinsics.thread_index(), 8)
        zero, one = jnp.int32(0), jnp.int32(1)
        plgpu.copy_gmem_to_smem(w_gmem, w_smem, full.at[1])
        ptx.mark_last_copy_streamed(True)
        sources = [intrinsics.load(rows_gmem, row + first) for first in (0, 16)]
        ptx.gather_rows(x_gmem, sources, zero + 128, x_smem, one, zero_fill=True)
        ptx.arrive_when_gathered(full, one)
        plgpu.barrier_wait(full.at[1])
        ptx.fence_async()

        def multiply(acc):
            plgpu.wgmma(acc, w_smem, x_smem.at[1].T)
            return acc[...].astype(jnp.bfloat16)

        store_transposed(staging_smem, one, 64, pl.run_scoped(multiply, plgpu.ACC((64, 32))))
        intrinsics.sync_threads()
        for place in row, row + 16:
            value = load_staged(staging_smem, one, place, 64 + 8 * piece, width=8)
            intrinsics.store(out_gmem, place, 8 * piece, value=value, run=8)

    scratch = (
        plgpu.SMEM((2, 32, 128), jnp.bfloat16, transforms=ptx.SWIZZLED),
        plgpu.SMEM((64, 128), jnp.bfloat16, transforms=ptx.SWIZZLED),
        plgpu.SMEM((2, 32, 128), jnp.bfloat16),
        plgpu.Barrier(num_arrivals=2, num_barriers=2),
    )
    result = run(body, (x, w, rows), expected, scratch, interpret=interpret)
    assert_close(result, expected, 2**-8)
    assert not np.asarray(result)[rows < 0].any()


@pytest.mark.parametrize(
    ("stride", "message"),
    [(0, "data race|RACE DETECTED"), (200, "outside its array")],  # JAX 0.12 raises on a race.
)
def test_the_interpreter_reports_a_faulty_kernel(stride, message):
    """In a process of its own, since a failure leaves JAX's interpreter unusable."""
    code = f"from tests.pallas.test_intrinsics import faulty_kernel; faulty_kernel({stride})"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, timeout=300)
    assert done.returncode
    assert re.search(message, done.stderr.decode())


def faulty_kernel(stride):
    def body(_, out_gmem, __):
        index = intrinsics.thread_index() + stride * warpgroup_index()
        intrinsics.store(out_gmem, index, value=index)

    run(body, THREAD, np.zeros(256, np.int32), interpret=True, warpgroups=2).block_until_ready()
