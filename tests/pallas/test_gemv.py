"""The kernels for a lone token, whose warps split the contraction."""

import functools

import jax
import numpy as np
import pytest

import jmoe
from bench.models import STANDARD
from jmoe.backends import BACKENDS
from jmoe.pallas.gemm.tactic import LayerTactic
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.gemv.lines import stretch_inputs
from tests.contracts import draws
from tests.contracts.test_draws import on_poisoned_memory
from tests.layers import (
    assert_close,
    assert_forward,
    assert_trained,
    assert_zero,
    call,
    make_case,
    oracle,
    poisoned,
    train,
)
from tests.pallas.launches import recorded
from tests.pallas.offline import compile_for
from tests.pallas.test_compile import real_case
from tests.quantized import EVERY_VARIANT, problem_of, width_for, with_adapters, with_variants

GPU, SLOW = pytest.mark.gpu, pytest.mark.slow
VARIANTS = [None, *(v for v in EVERY_VARIANT if "static" not in v and "block-32" not in v)]
GATES = "first", "last", "interleaved", "pair", None


def lone(variant=None, model=96, hidden=40, **options):
    sizes = {"model": width_for(variant, model), "hidden": width_for(variant, hidden)}
    return with_variants(make_case(1, layout="out_in", **sizes, **options), variant, variant)


def launches_of(case, **options):
    with recorded() as launches:
        jax.eval_shape(functools.partial(call, backend="pallas", **options), case)
    return [launch.name for launch in launches]


def drawn(seed):
    """A variant in turn, crossed at random with all else that the kernels depend on."""
    rng, variant = np.random.default_rng(seed), VARIANTS[seed % len(VARIANTS)]
    case = lone(
        variant,
        model=draws.pick(rng, 72, 256, 1160, 2880),
        hidden=draws.pick(rng, 40, 232, 1088),
        router=jmoe.Router(draws.pick(rng, 1, 3, 5)),
        dtype=draws.pick(rng, "bfloat16", "float16"),
        gate=draws.pick(rng, *GATES),
        biases=draws.pick(rng, False, True),
        activation=draws.pick(rng, "silu", "gelu", draws.own),
    )
    if rng.random() < 0.5:
        case = case._replace(experts=jax.device_get(case.experts.prepare()))
    if rng.random() < 0.5:  # A repeated id, and two that are dropped.
        case = case.routed([[3, -1, 0, 3, 5]])
    tiles = [
        Tile(1, 16, stretches * stretch_inputs(problem_of(case).w1_format), consumers)
        for stretches in (2, 4, 8)
        for consumers in (1, 2)
    ]
    refusal = functools.partial(BACKENDS["pallas"].unsupported, problem_of(case))
    legal = [tile for tile in tiles if not refusal(LayerTactic(tile, tile))]
    return case, LayerTactic(draws.pick(rng, *legal), draws.pick(rng, *legal))


@GPU
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(n, marks=[pytest.mark.memcheck] * (n % 9 == 0))
        for n in range(len(VARIANTS) + 2)
    ],
)
def test_every_format_on_poisoned_memory(seed):
    """The token is not rounded to fp8, so every format keeps to the bound of its dtype."""
    case, tactic = drawn(seed)
    compiled = (
        jax.jit(functools.partial(call, backend="pallas", tactic=tactic)).lower(case).compile()
    )
    y = on_poisoned_memory(compiled, draws.with_unused_poisoned(case))
    assert_close(y, oracle(case), 1e-2 if case.x.dtype == "bfloat16" else 2e-3)


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        (None, {"biases": True}),
        pytest.param("int4-64-zeros", {"gate": "interleaved", "dtype": "float16"}, marks=SLOW),
        pytest.param("nvfp4", {"gate": None}, marks=SLOW),
        pytest.param("fp8_block", {"gate": "pair"}, marks=SLOW),
    ],
)
def test_in_the_interpreter(variant, options):
    case = lone(variant, **options).routed([[3, -1, 0]])
    assert launches_of(case) == ["up_gemv", "down_gemv"]
    assert_forward(call(draws.with_unused_poisoned(case), backend="interpret"), case)


@GPU
@pytest.mark.parametrize("size", [2.0**-60, 2.0**40])
def test_a_token_beyond_float16_meets_fp8_weights(size):
    case = lone("fp8_channel", gate=None, activation="relu")
    case = case._replace(x=(case.x * size).astype(case.x.dtype))
    assert_close(call(case, backend="pallas") / size, oracle(case) / size, 1e-2)


@GPU
@pytest.mark.parametrize("gemv", ["up", "down"])
def test_either_projection_may_be_a_gemm(gemv):
    case = lone("fp8_block", 256, 256, biases=True)
    tiles = {"up": Tile(16, 128, 128), "down": Tile(16, 64, 128), gemv: Tile(1, 16, 128)}
    assert_forward(call(case, backend="pallas", tactic=LayerTactic(**tiles)), case)


@GPU
def test_a_masked_token_gives_zeros():
    case = lone(biases=True)._replace(mask=np.array([False]))
    assert_zero(call(case._replace(x=poisoned(case.x, ...)), backend="pallas"))


@GPU
def test_a_lone_token_is_trained_by_the_gemms():
    case = lone(model=128, hidden=64, biases=True)
    assert_trained(train(case, "pallas"), case)


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (lone, {"batch_invariant": True}, "splits the contraction"),
        (lambda: lone().take([0, 0]), {}, "on one token"),
        (lambda: make_case(1), {}, 'only with layout="out_in"'),
        (lambda: lone("fp8_tensor-halves-static"), {}, "no input_scale"),
        (lambda: with_adapters(lone(), np.int32([0])), {}, "no adapters"),
    ],
)
def test_what_the_gemv_cannot_run_gets_a_gemm(make, options, reason):
    case, tile = make(), Tile(1, 16, 128)
    assert not any("gemv" in name for name in launches_of(case, **options))
    [choice] = jmoe.explain(functools.partial(call, backend="pallas", **options), case)
    tactic = type(choice.tactic)(**vars(choice.tactic) | {"up": tile})
    with pytest.raises(ValueError, match=reason):
        launches_of(case, tactic=tactic, **options)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_unprepared_weights_run_the_tactic_of_prepared_ones_without_spilling(format):
    """A table has one entry for both."""
    case = real_case(STANDARD[5]._replace(format=format), 1)
    tactic = LayerTactic(Tile(1, 16, 512), Tile(1, 16, 512))
    compiled = compile_for("H100", functools.partial(call, tactic=tactic), case)
    assert set(compiled.spills.values()) == {0} and max(compiled.registers) <= 128


@pytest.mark.parametrize("format", ["bf16", "fp8_block", "mxfp4"])
def test_four_warpgroups_fit_an_sm(format):
    """The grid is sized for that, so a block with more registers would leave a second wave."""
    untuned = STANDARD[1]._replace(format=format, experts=120)  # A table may prefer a GEMM.
    case = real_case(untuned, 1)
    prepared = case._replace(experts=jax.eval_shape(jmoe.Experts.prepare, case.experts))
    compiled = compile_for("H100", lambda *cases: [*map(call, cases)], case, prepared)
    assert all("gemv" in kernel for kernel in compiled.spills)
    assert set(compiled.spills.values()) == {0} and max(compiled.registers) <= 128
