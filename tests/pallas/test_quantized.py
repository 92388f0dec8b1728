"""The GEMM on quantised weights: every code, every way of staging scales, and every schedule."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jmoe
from jmoe import device
from jmoe.backends import BACKENDS
from jmoe.pallas import projection
from jmoe.pallas.gemm.epilogue import Store
from jmoe.pallas.gemm.inputs import GemmInputs
from jmoe.pallas.gemm.rows import Rows
from jmoe.pallas.gemm.schedule import Groups
from jmoe.pallas.gemm.shape import Shape
from jmoe.pallas.gemm.tactic import LayerTactic
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.gemm.weights import Weights
from jmoe.pallas.lora.tactic import AdaptedTactic, LowRank
from jmoe.pallas.quant import fp4, fp8, integer
from jmoe.pallas.quant.codecs import NIBBLE_CODECS
from jmoe.pallas.quant.live_rows import LiveRows
from jmoe.pallas.quant.round_rows import round_rows
from jmoe.pallas.quant.scale_table import ScaleTable
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.launch import Target
from jmoe.pallas.sm90.candidates import illegal_tile
from jmoe.pallas.sm90.main_loop import gemm
from jmoe.quant.format import Scheme
from tests.layers import (
    assert_close,
    assert_forward,
    assert_same_bits,
    assert_trained,
    call,
    make_case,
    normal,
    on_cpu,
    poisoned,
    train,
)
from tests.pallas.launches import MOST_EXPERTS, assert_fits_its_card
from tests.pallas.test_intrinsics import run, target_for
from tests.quantized import (
    E4M3,
    EVERY_VARIANT,
    VARIANTS,
    problem_of,
    random_weight,
    with_adapters,
    with_variants,
)

GPU = pytest.mark.gpu
EVERYWHERE = pytest.mark.parametrize(
    "interpret", [True, pytest.param(False, marks=GPU)], ids=["twin", "gpu"]
)


def every_code(dtype):
    """Each codec's scheme, its tables' entries for each of 256 pairs, and what the pairs mean."""
    byte = np.arange(256, dtype=np.uint8)
    nibbles, both = np.stack([byte & 15, byte >> 4], 1), np.stack([byte, byte[::-1]], 1)
    one, e2m1 = np.ones(256, np.float32), np.float32(nibbles.view(ml_dtypes.float4_e2m1fn))
    exponents = np.int32(byte) % 24 + 116
    exponents[7] = 255
    powers = np.float32(np.uint8(exponents).view(ml_dtypes.float8_e8m0fnu))
    zeros, e4m3 = np.int32(byte * 7), np.float32(byte[::-1].view(E4M3))
    return [
        (integer, Scheme("int4"), [], np.float32(nibbles) - 8),
        (
            integer,
            Scheme("int4", group=32, scale_dtype=dtype, zeros=True),
            [zeros % 16, one / 4],
            (nibbles - zeros[:, None] % 16) / 4,
        ),
        (integer, Scheme("int8", signed=True), [], both.view(np.int8)),
        (integer, Scheme("int8", group=32), [one], np.float32(both) - 128),
        (integer, Scheme("int8", zeros=True), [zeros], both - zeros[:, None]),
        (fp4, Scheme("nvfp4"), [e4m3], e2m1 * e4m3[:, None] / 256),
        (fp4, Scheme("mxfp4"), [exponents], e2m1 * powers[:, None]),
        (fp8, Scheme("fp8_block"), [one], both.view(E4M3)),
    ]


@EVERYWHERE
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_code_is_decoded_exactly(interpret, dtype):
    codecs, schemes, entries, meanings = zip(*every_code(dtype), strict=True)
    expected = [np.float32(meaning).reshape(128, 4) for meaning in meanings]

    def body(entries, outputs, _):
        thread = intrinsics.thread_index()
        places = [2 * thread, 2 * thread + 1]
        for codec, scheme, tables, out_gmem in zip(codecs, schemes, entries, outputs, strict=True):
            wide = scheme.format in ("int8", "fp8_block")
            signed = [(p | (255 - p) << 8) << 16 >> 16 if wide else p << 24 >> 24 for p in places]
            vectors = [
                intrinsics.pack([intrinsics.load(table, p) for p in places for _ in range(2)])
                for table in tables
            ]
            coefficients = codec.coefficients(scheme, vectors, jnp.dtype(dtype))
            values = codec.decode(scheme, intrinsics.pack(signed), coefficients, jnp.dtype(dtype))
            values = values.astype(dtype)
            intrinsics.assign(out_gmem, thread, 0, value=values.astype("float32"), where=True)

    results = run(body, entries, expected, interpret=interpret)
    for scheme, result, wanted in zip(schemes, jax.device_get(results), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, str(scheme))


@EVERYWHERE
@pytest.mark.parametrize(("format", "largest"), [("int4", -2), ("mxfp4", 1)])
def test_the_shortcut_is_exact_up_to_its_limit_and_infinite_past_it(interpret, format, largest):
    """Every byte meets scales from 2^(largest - 59) to 2^(largest + 4)."""
    codec, byte = NIBBLE_CODECS[format], np.arange(256, dtype=np.uint8)
    codes, powers = np.stack([byte & 15, byte >> 4], 1), largest + 4 - np.int32(byte) * 5 % 64
    scheme = Scheme(format, group=32, scale_dtype="bfloat16")
    if format == "int4":
        values, scales = np.float32(codes) - 8, np.float32(2.0**powers * (-1.0) ** byte * 1.9921875)
    else:
        values, scales = np.float32(codes.view(ml_dtypes.float4_e2m1fn)), np.float32(2.0**powers)

    def body(table, outputs, _):
        places = [2 * intrinsics.thread_index() + i for i in (0, 1)]
        entries = intrinsics.pack([intrinsics.load(table, p) for p in places for _ in range(2)])
        shortcut = codec.shortcut(scheme, codec.coefficients(scheme, [entries], jnp.bfloat16))
        pairs = intrinsics.pack([place << 24 >> 24 for place in places])
        results = codec.decode_small(scheme, pairs, shortcut), shortcut[0]
        for out_gmem, result in zip(outputs, results, strict=True):
            value = result.astype("float32")
            intrinsics.assign(out_gmem, intrinsics.thread_index(), 0, value=value, where=True)

    table, like = scales if format == "int4" else powers + 127, [np.zeros((128, 4), "f4")] * 2
    found, gains = (a.reshape(256, 2) for a in run(body, table, like, interpret=interpret))
    small = powers <= largest
    np.testing.assert_array_equal(np.isfinite(gains[:, 0]), small)
    expected = np.float32((values * scales[:, None]).astype("bfloat16"))
    np.testing.assert_array_equal(found[small], expected[small])


@pytest.mark.hopper
@EVERYWHERE
@pytest.mark.parametrize("variant", ["int4-32", "mxfp4"])
def test_a_few_large_scales_among_small_ones(interpret, variant):
    """Each step has warps that take the shortcut, or warps that cannot, or both."""

    def enlarge(weight):
        weight.scales[:, 3, 0] = weight.scales[:, 37, 5] = 131 if variant == "mxfp4" else 3
        values = np.asarray(jmoe.Experts(weight, weight).prepare().w2.values)
        return dataclasses.replace(weight, values=values, prepared=True)

    check_gemm(variant, Tile(16, 64, 64), False, [5], (64, 192), interpret, enlarge)


def check_gemm(
    variant, tile, transposed, sizes, widths, interpret=False, edit=lambda weight: weight
):
    """The experts around the others, whose scales adjoin theirs, have no rows and hold NaN."""
    (outputs, inputs), sizes = widths, np.int32([0, *sizes, 0])
    weight = edit(random_weight((len(sizes), outputs, inputs), **EVERY_VARIANT[variant]))
    plain = np.float64(on_cpu(jmoe.dequantize)(weight))
    weight.scales[[0, -1]] = 255 if weight.format == "mxfp4" else np.nan
    rng, fp8_rows = np.random.default_rng(0), weight.scheme.rows and not transposed
    shape = sizes.sum(), outputs if transposed else inputs
    x = normal(rng, shape, E4M3 if fp8_rows else "bfloat16")
    scales = np.float32(rng.uniform(0.5, 2, (len(x), -(-inputs // 128))))
    exact = np.float64(x) * (scales.repeat(128, 1)[:, :inputs] if fp8_rows else 1)
    groups = zip(np.split(exact, np.cumsum(sizes)), plain.mT if transposed else plain, strict=False)
    expected = np.concatenate([rows @ matrix for rows, matrix in groups])

    @jax.jit
    def multiply(x, scales, weight, sizes):
        rows = Rows(x, scales=ScaleTable.by_row(scales, 128) if fp8_rows else None)
        weights = (Weights.transposed if transposed else Weights.of)([weight], "out_in")
        inputs = GemmInputs(rows, weights, Groups(sizes), Store("bfloat16"))
        return gemm(inputs, tile, Target(interpret, 1 if interpret else 8), "test")

    assert_close(multiply(x, scales, weight, sizes), expected, 5e-3)


@pytest.mark.parametrize(
    ("variant", "tile", "transposed", "widths"),
    [
        ("mxfp4", Tile(16, 64, depth=128), False, (64, 192)),
        ("fp8_block", Tile(16, 64, depth=128), False, (64, 17 * 128 + 64)),
        ("fp8_block", Tile(16, 64, depth=256), False, (64, 384)),
        ("int4-64-zeros", Tile(16, 64), True, (64, 128)),
        ("fp8_block-halves-static", Tile(16, 64, depth=128), True, (128, 64)),
    ],
    ids=["unaligned-scales", "fp8-round-the-ring", "fp8-deep", "transposed-zeros", "halves"],
)
def test_in_the_interpreter(variant, tile, transposed, widths):
    check_gemm(variant, tile, transposed, [5], widths, interpret=True)


SWAPPED = Tile(128, 128, 128, consumers=2, swapped=True)
FP8_SCHEDULES = {
    "deep": Tile(16, 64, 512),
    "deep-turns": Tile(32, 128, 256, consumers=2, turns=True),
    "swapped": SWAPPED,
    "swapped-cluster": dataclasses.replace(SWAPPED, cluster=2),
    "swapped-turns": dataclasses.replace(SWAPPED, turns=True),
}


@pytest.mark.hopper
@pytest.mark.parametrize(
    "interpret", [True, pytest.param(False, marks=[GPU, pytest.mark.memcheck])], ids=["cpu", "gpu"]
)
def test_a_swapped_tile_takes_the_row_scales_of_four_steps_at_once(interpret):
    """Each tile ends in part of a run, and three tiles go round the buffer of scales."""
    sizes = [3, 70, 1] * (1 if interpret else 20)
    check_gemm("fp8_block", SWAPPED, False, sizes, (256, 5 * 128), interpret)


@pytest.mark.hopper
@GPU
@pytest.mark.parametrize("schedule", ["swapped", "swapped-cluster"])
@pytest.mark.parametrize("inputs", [128, 9 * 128])
def test_two_consumers_split_a_swapped_tile_of_one_block(schedule, inputs):
    """Short and full tiles alternate. The last span has outputs for the first consumer alone."""
    sizes = [1, 128, 64, 65, 129, 192, 63, 257] * 4
    check_gemm("fp8_block", FP8_SCHEDULES[schedule], False, sizes, (5 * 128, inputs))


@pytest.mark.hopper
@pytest.mark.parametrize(
    "schedule", ["swapped", pytest.param("swapped-turns", marks=pytest.mark.slow)]
)
def test_a_layer_of_swapped_tiles_in_the_interpreter(schedule):
    """The second block of hidden columns is half empty, and so is the second wgmma."""
    case = make_case(70, model=256, hidden=192, count=1, router=jmoe.Router(1))
    case, tile = with_variants(case, "fp8_block", "fp8_block"), FP8_SCHEDULES[schedule]
    assert_forward(call(case, backend="interpret", tactic=LayerTactic(tile, tile)), case)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("backend", "tokens"),
    [("interpret", 64), pytest.param("pallas", 333, marks=[GPU, pytest.mark.memcheck])],
)
def test_wide_experts_get_their_tokens_sorted_by_the_rounding(backend, tokens, monkeypatch):
    """One choice is dropped, one is repeated, and a token with none holds NaN."""
    monkeypatch.setattr(projection, "_OUTPUTS_PER_COPY", 384)
    case = with_variants(make_case(tokens, model=256, hidden=128, count=2), *["fp8_block"] * 2)
    case = case.routed(np.resize([[1, 0], [-1, 1], [0, 0], [-1, -1]], (tokens, 2)))
    run = functools.partial(call, backend=backend, tactic=LayerTactic(SWAPPED, SWAPPED))
    assert f"f8_e4m3fn[{2 * tokens},256]" in str(jax.make_jaxpr(run)(case))
    assert_forward(run(case._replace(x=poisoned(case.x, 3))), case)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "backend",
    [pytest.param("interpret", marks=pytest.mark.slow), pytest.param("pallas", marks=GPU)],
)
def test_a_swapped_tile_adds_the_term_of_adapters_on_its_projection_alone(backend):
    case = make_case(9, model=256, hidden=128, count=1, router=jmoe.Router(1))
    case = with_adapters(with_variants(case, "fp8_block", "fp8_block"), None, ranks=(4, 0))
    tactic = AdaptedTactic(SWAPPED, SWAPPED, up_lora=LowRank(rows=8, warpgroups=1))
    assert_forward(call(case, backend=backend, tactic=tactic), case)


@pytest.mark.hopper
@GPU
@pytest.mark.memcheck
@pytest.mark.parametrize("schedule", FP8_SCHEDULES)
def test_every_block_fp8_schedule_on_ragged_groups(schedule):
    sizes = [1, 0, 33, 64, 65, 128, 300]
    check_gemm("fp8_block", FP8_SCHEDULES[schedule], False, sizes, (320, 640))


@pytest.mark.hopper
@GPU
@pytest.mark.parametrize(
    ("gate", "hidden"), [("last", 640), ("pair", 320), ("interleaved", 320), (None, 320)]
)
def test_no_block_fp8_schedule_changes_a_bit_of_the_layer(gate, hidden):
    """Whether the up GEMM rounds the hidden rows, or a kernel of their own."""
    case = make_case(300, model=640, hidden=hidden, count=3, gate=gate)
    case = with_variants(case, "fp8_block", "fp8_block")
    tiles = Tile(16, 64, 128), *FP8_SCHEDULES.values()
    tactics = [LayerTactic(tile, tile) for tile in tiles if tile.depth == 128 or hidden == 640]
    first, *others = (call(case, backend="pallas", tactic=tactic) for tactic in tactics)
    assert_forward(first, case)
    assert_same_bits(others, [first] * len(others))


@pytest.mark.hopper
@pytest.mark.parametrize(
    "backend",
    [pytest.param("interpret", marks=pytest.mark.slow), pytest.param("pallas", marks=GPU)],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_swapped_tile_rounds_the_hidden_rows_and_keeps_their_operands(backend, dtype):
    case = make_case(70, model=256, hidden=128, count=1, router=jmoe.Router(1), dtype=dtype)
    case, tactic = with_variants(case, "fp8_block", "fp8_block"), LayerTactic(SWAPPED, SWAPPED)
    results = train(case, backend, tactic=tactic)
    assert_trained(results, case)
    assert_same_bits(results["y"], call(case, backend=backend, tactic=tactic))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("variant", "options", "reason"),
    [
        ("fp8_tensor", {}, "is for products in block fp8"),
        ("fp8_block", {"biases": True}, "takes no bias"),
        ("fp8_block", {"weight_on_input": True}, "no weight on its input"),
    ],
)
def test_a_swapped_tile_is_refused_where_it_would_be_wrong(variant, options, reason):
    case = with_variants(make_case(model=256, hidden=256, **options), variant, variant)
    with pytest.raises(ValueError, match=reason):
        call(case, backend="interpret", tactic=LayerTactic(SWAPPED, SWAPPED))


UNALIGNED = "mxfp4", "int4-64-zeros", "fp8_block"  # Each overhangs its rows in its own way.
SCHEDULES = {
    "decoding": Tile(16, 64, depth=256, consumers=4),
    "shared": Tile(64, 128, depth=128, consumers=2, cluster=2),
    "turns": Tile(64, 64, consumers=2, turns=True),
}


@pytest.mark.hopper
@GPU
@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
@pytest.mark.parametrize(
    ("variant", "schedule"),
    [
        pytest.param(variant, schedule, marks=[pytest.mark.memcheck] * (variant in UNALIGNED))
        for variant, schedule in zip(VARIANTS, [*SCHEDULES] * 6, strict=False)
    ],
)
def test_every_variant_on_ragged_groups(variant, schedule, transposed):
    """Rows of 576 weights end in part of a step, and leave most scales unaligned."""
    widths, tile = (384, 576), SCHEDULES[schedule]
    scheme = random_weight((1, *widths), **VARIANTS[variant]).scheme
    shape = Shape(*widths, "in_out") if transposed else Shape(*widths[::-1], "out_in")
    nearby = [
        dataclasses.replace(tile, cols=cols, depth=depth, consumers=consumers)
        for consumers in (tile.consumers, 2)
        for cols in (tile.cols, 64)
        for depth in (tile.depth, 128)
    ]
    problem = problem_of(make_case(count=7))
    tile = next(t for t in nearby if not illegal_tile(problem, shape._replace(scheme=scheme), t))
    check_gemm(variant, tile, transposed, [1, 0, 33, 64, 300], widths)


@pytest.mark.hopper
@GPU
@pytest.mark.parametrize("variant", ["int4-64-zeros", "nvfp4-halves", "fp8_block-halves-static"])
def test_no_tile_changes_a_bit_of_the_layer(variant):
    case = make_case(70, model=256, hidden=320, count=3, biases=True, gate="last")
    case = with_variants(case, variant, variant)
    tiles = Tile(16, 64, 256, consumers=4), Tile(16, 64, 128), Tile(64, 128, 128, consumers=2)
    tactics = [LayerTactic(tile, tile) for tile in tiles[variant.startswith("fp8") :]]
    first, *others = (call(case, backend="pallas", tactic=tactic) for tactic in tactics)
    assert_forward(first, case)
    assert_same_bits(others, [first] * len(others))


@EVERYWHERE
@pytest.mark.parametrize(
    ("group", "width"), [(128, 320), (128, 176), (64, 176), (32, 48), (0, 336), (0, 8256)]
)
def test_rows_are_rounded_to_the_nearest_fp8(interpret, group, width):
    x = normal(np.random.default_rng(0), (3, width), "bfloat16")
    x *= np.arange(width).astype("bfloat16")
    x[1], x[2, -1] = 0, -9 * width
    runs = np.split(np.float32(x), range(group, width, group) if group else [], axis=1)
    scales = np.stack([abs(run).max(axis=1) for run in runs], axis=1) * np.float32(1 / 448)
    inverses = np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0)
    values = np.concatenate([run * inverses[:, [i]] for i, run in enumerate(runs)], axis=1)

    found = jax.jit(lambda x: round_rows(x, LiveRows(3), group, [], target_for(interpret)))(x)
    assert_same_bits(found, (values.astype(E4M3), scales))


@pytest.mark.hopper
def test_transposed_weights_take_no_stage_past_the_height_of_a_tma_box():
    shape = Shape(1024, 1024, "in_out", scheme=Scheme("int4"))
    assert "is for fp8" in illegal_tile(problem_of(make_case()), shape, Tile(16, 64, depth=512))


@functools.cache
def small_problem(variant, gate):
    case = make_case(1, model=320, hidden=320, count=1, router=jmoe.Router(1), gate=gate)
    return problem_of(with_variants(case, variant, variant), device=device.H100)


@pytest.mark.parametrize("card", ["H100", "A10"])
@given(
    variant=st.sampled_from(list(VARIANTS)),
    gate=st.sampled_from(["first", "pair", None]),
    experts=st.integers(1, 4096),
    tokens=st.integers(1, 100_000),
    widths=st.tuples(st.integers(1, 250), st.integers(1, 250)),
    direction=st.sampled_from(["forward", "backward"]),
)
def test_every_format_has_tactics_that_fit_the_card(
    card, variant, gate, experts, tokens, widths, direction
):
    experts = min(experts, MOST_EXPERTS[card])
    problem = dataclasses.replace(
        small_problem(variant, gate),
        device=device.CARDS[card],
        direction=direction,
        tokens=tokens,
        model=64 * widths[0],
        hidden=64 * widths[1],
        experts=experts,
        global_experts=experts,
    )
    backend = BACKENDS["pallas"]
    assert backend.unsupported(problem) is None
    tactics = backend.candidates(problem)
    for tactic in {tactics[0], tactics[tokens % len(tactics)]}:
        assert_fits_its_card(problem, tactic)
