"""The backward pass of masters in `fp8_block`, whose GEMMs multiply in fp8."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jmoe
from bench.models import STANDARD, sized
from jmoe import device, problem
from jmoe.backends import BACKENDS
from jmoe.pallas.gemm.inputs import Columns
from jmoe.pallas.gemm.rows import Rows
from jmoe.pallas.gemm.schedule import Groups
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.masters.round_columns import round_columns
from jmoe.pallas.masters.transpose_blocks import transpose_blocks
from jmoe.pallas.simt.launch import Target
from jmoe.pallas.sm90.weight_gradient import weight_gradient
from jmoe.tuning import workload
from jmoe.tuning.key import key_of
from tests.layers import (
    assert_close,
    assert_same_bits,
    assert_zero,
    call,
    make_case,
    normal,
    poisoned,
    pull_back,
    train,
)
from tests.masters import assert_trained_masters, rounded, with_masters
from tests.pallas.launches import assert_fits_its_card, recorded
from tests.pallas.offline import compile_for
from tests.pallas.test_compile import real_case
from tests.quantized import with_adapters

SLOW = pytest.mark.slow
HOPPER = pytest.mark.gpu, pytest.mark.hopper
ON_GPU = pytest.param(False, marks=(*HOPPER, pytest.mark.memcheck), id="gpu")
MIXTRAL = STANDARD[5]
step = functools.partial(pull_back, functools.partial(call, backend="pallas"))


def real_masters(model, tokens=8192, dtype="bfloat16", compute="fp8_block"):
    return real_case(model, tokens, dtype).with_weights(compute=compute)


@pytest.mark.parametrize("interpret", [True, ON_GPU])
def test_transposing_a_pair_of_weights_changes_no_value(interpret):
    rng = np.random.default_rng(0)
    sizes = np.kron(2.0 ** rng.integers(-9, 9, (2, 1, 2, 1)), np.ones((128, 128), "f4"))
    pair = [jmoe.quantize(w, "fp8_block") for w in np.float32(normal(rng, sizes.shape) * sizes)]
    joined = jax.jit(lambda pair: transpose_blocks(pair, Target(interpret, 2)))(pair)
    expected = np.concatenate([*map(jmoe.dequantize, pair)], axis=2)
    assert_same_bits(jmoe.dequantize(joined, layout="out_in"), expected)


SWAPPED = Tile(128, 128, 128, consumers=2, swapped=True)
TURNS = dataclasses.replace(SWAPPED, turns=True)


@pytest.mark.parametrize(
    ("interpret", "tile", "sizes", "widths"),
    [
        pytest.param(True, SWAPPED, [130, 0, 3], (128, 256), marks=SLOW),
        pytest.param(True, TURNS.unswapped(), [130, 0, 3], (128, 128), marks=SLOW),
        *(
            pytest.param(False, tile, [1, 0, 127, 128, 129, 900], (384, 640), marks=ON_GPU.marks)
            for swapped in (SWAPPED, TURNS)
            for tile in (swapped, swapped.unswapped())
        ),
    ],
)
def test_a_weight_gradient_has_scales_along_the_columns_of_each_chunk(
    interpret, tile, sizes, widths
):
    """The columns span 2^40, and the groups 2^30, which no wider scale could hold.

    The cotangent, on the tile's M side, varies by column, and the other factor by 32 columns.
    """
    rng, ends = np.random.default_rng(0), np.cumsum(sizes)
    by_row = np.repeat(2.0 ** rng.integers(-15, 15, len(sizes)), sizes)[:, None]
    runs = (1, 32) if tile.swapped else (32, 1)
    by_col = [
        np.repeat(2.0 ** rng.integers(-20, 20, width // run), run)
        for width, run in zip(widths, runs, strict=True)
    ]
    left, right = (
        (normal(rng, (ends[-1], len(gains))) * by_row * gains).astype("bfloat16")
        for gains in by_col
    )
    order = rng.permutation(ends[-1] + 5).astype(np.int32)
    scattered = np.full((len(order), widths[0]), np.nan, left.dtype)
    scattered[order[: ends[-1]]] = left

    @jax.jit
    def multiply(left, right, groups):
        target = Target(interpret, 2)
        factors = (
            Columns.of(round_columns(rows, groups, target, shared=run > 1))
            for rows, run in zip((left, right), runs, strict=True)
        )
        return weight_gradient(*factors, groups, tile, target, "float32")

    padded = np.pad(right, ((0, 5), (0, 0)), constant_values=np.nan)
    found = multiply(Rows(scattered, order), Rows(padded), Groups(np.int32(sizes)))
    for gradient, end, size in zip(np.float64(found), ends, sizes, strict=True):
        a, b = (np.float64(rows[end - size : end]) for rows in (left, right))
        assert_close(gradient / np.outer(*by_col), a.T @ b / np.outer(*by_col), 5e-2)


FORMS = {
    "halves": ("float32", {"biases": True}),
    "pair": ("bfloat16", {"layout": "out_in", "gate": "pair", "weight_on_input": True}),
    "interleaved": ("float32", {"gate": "interleaved", "layout": "out_in"}),
    "ungated": ("float16", {"gate": None}),
}


def assert_trains_in_fp8(form, backend, tokens, adapted=False, **sizes):
    """The last expert gets no token, and the first token is masked and NaN."""
    dtype, options = FORMS[form]
    case = with_masters(make_case(tokens, dtype="float32", **sizes, **options), "fp8_block", dtype)
    case = case._replace(logits=poisoned(case.logits, (..., -1), -99), mask=np.arange(tokens) > 0)
    if adapted:
        case = with_adapters(case, np.arange(tokens, dtype=np.int32) % 4 - 1)
    bad = case._replace(x=poisoned(case.x, 0), cotangent=poisoned(case.cotangent, 0))
    results, decoded = (
        train(bad, backend),
        train(bad._replace(experts=rounded(bad.experts)), backend),
    )
    assert_trained_masters(results, case)
    assert_zero((results["x"][0], jax.tree.map(lambda w: w[-1], results["experts"])))
    assert_same_bits(results["y"], decoded["y"])
    assert np.any(results["x"] != decoded["x"])
    return bad, results


@SLOW
@pytest.mark.parametrize("form", ["halves", "pair"])
def test_a_step_in_the_interpreter(form, monkeypatch):
    monkeypatch.setattr(problem, "FP8_BACKWARD_SIZES", (128, 128, 1))
    assert_trains_in_fp8(form, "interpret", 7, model=128, hidden=128, count=3)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(("form", "adapted"), [(f, i > 1) for i, f in enumerate(FORMS)])
def test_a_step_is_right_and_has_the_same_bits_each_time(form, adapted):
    case, results = assert_trains_in_fp8(
        form, "pallas", 1100, adapted, model=2048, hidden=1152, count=3
    )
    assert_same_bits(train(case, "pallas"), results)


@pytest.mark.parametrize(
    ("card", "case", "options", "in_fp8"),
    [
        ("H100", real_masters(MIXTRAL, 2049), {}, True),
        ("H100", real_masters(MIXTRAL, 2048), {}, False),
        ("H100", real_masters(MIXTRAL, 3), {"batch_invariant": True}, True),
        ("H100", real_masters(sized(8, 2, 4096, 896)), {}, False),
        ("H100", real_masters(sized(8, 2, 1920, 4096)), {}, False),
        ("H100", real_masters(sized(8, 2, 2880, 2880)), {}, False),
        ("H100", real_masters(MIXTRAL, compute="fp8_channel"), {}, False),
        ("H100", real_case(MIXTRAL._replace(format="fp8_block"), 8192), {}, False),
        ("L40S", real_masters(MIXTRAL), {}, False),
    ],
)
def test_which_backward_passes_run_in_fp8(card, case, options, in_fp8):
    with recorded(device.CARDS[card]) as launches:
        layer = functools.partial(call, backend="pallas", **options)
        jax.eval_shape(functools.partial(pull_back, layer), case)
    names = [launch.name for launch in launches]
    assert [names.count("transpose_blocks"), names.count("round_columns")] == [
        2 * in_fp8,
        4 * in_fp8,
    ]


def test_the_tuner_has_a_key_of_its_own_for_it_and_times_its_weight_gradients():
    with recorded():
        forward, backward = jmoe.explain(step, real_masters(MIXTRAL))
    keys = [key_of(choice.problem, "pallas") for choice in (forward, backward)]
    assert [key.get("fp8_backward") for key in keys] == [None, True]
    tuned = dataclasses.replace(backward.problem, device=device.H100)
    for tactic in BACKENDS["pallas"].candidates(tuned):
        assert_fits_its_card(tuned, tactic)
    for backend in BACKENDS["pallas"], BACKENDS["xla"]:
        run = functools.partial(
            workload.call, backward.problem, backend, backend.candidates(tuned)[0]
        )
        with recorded():
            shapes = [gradient.shape for gradient in jax.eval_shape(run, workload.specs(tuned))]
        assert {(8, 28672, 4096), (8, 4096, 14336)} < {*shapes}


@pytest.mark.parametrize(
    ("model", "dtype", "gate"),
    [
        (MIXTRAL, "bfloat16", "first"),
        pytest.param(sized(32, 8, 7168, 2048), "bfloat16", "interleaved", marks=SLOW),
        pytest.param(STANDARD[2], "float16", "first", marks=SLOW),
    ],
)
def test_a_real_step_compiles_to_fp8_products_alone_with_no_spill(model, dtype, gate):
    compiled = compile_for("H100", step, real_masters(model, dtype=dtype).with_weights(gate=gate))
    assert "e4m3.e4m3" in compiled.text and "k16.f32" not in compiled.text
    assert set(compiled.spills.values()) == {0} and "serialized" not in compiled.text
