"""A whole block in the kernels: the router's product, and shared experts among the routed ones."""

import functools

import jax
import numpy as np
import pytest

import jmoe
from bench.models import STANDARD
from jmoe import device
from jmoe.backends import BACKENDS
from jmoe.operands import LogitsOperands
from jmoe.pallas import block as kernels
from tests.blocks import block_oracle, changed, make_block
from tests.contracts import draws
from tests.contracts.test_draws import on_poisoned_memory
from tests.layers import assert_close, assert_same_bits, assert_zero, normal, poisoned
from tests.pallas.launches import recorded
from tests.pallas.offline import compile_for
from tests.pallas.test_compile import real_case, stages
from tests.quantized import EVERY_VARIANT

GPU, SLOW, MEMCHECK = pytest.mark.gpu, pytest.mark.slow, pytest.mark.memcheck
ON_GPU = pytest.param("pallas", marks=(GPU, MEMCHECK))
LAYER = ["route_and_plan", "up", "down", "combine"]


def run(layer, x, backend="pallas", **options):
    return layer(x, backend=backend, **options)


def launches_of(layer, x, **options):
    with recorded() as launches:
        jax.eval_shape(functools.partial(run, **options), layer, x)
    return [launch.name for launch in launches]


def product(backend, *arrays, **options):
    return jax.jit(BACKENDS[backend].logits)(LogitsOperands(*arrays, **options))


@pytest.mark.parametrize("backend", ["interpret", ON_GPU])
@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "layout"),
    [
        ("bfloat16", "bfloat16", "out_in"),
        ("float16", "float32", "in_out"),
        pytest.param("float16", "float16", "in_out", marks=SLOW),
        pytest.param("float16", "bfloat16", "out_in", marks=SLOW),
        pytest.param("bfloat16", "float32", "out_in", marks=SLOW),
    ],
)
def test_logits_have_the_precision_of_float32(backend, dtype, weight_dtype, layout):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, (11, 1048), dtype), normal(rng, (5, 1048), weight_dtype, 0.03)
    bias, stored = normal(rng, 5), weight if layout == "out_in" else weight.T
    found = product(
        backend, poisoned(x, slice(9, None)), stored, bias, np.int32([9]), layout=layout
    )
    assert_close(found[:9], np.float64(x[:9]) @ np.float64(weight).T + bias, 2e-6)


@pytest.mark.parametrize(
    ("backend", "tokens", "model"),
    [pytest.param("interpret", 33, 8, marks=SLOW), pytest.param("pallas", 9001, 7168, marks=GPU)],
)
def test_logits_are_batch_invariant_across_tiles(backend, tokens, model):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, (tokens, model), "bfloat16"), normal(rng, (12, model), "bfloat16")
    whole, few = (product(backend, rows, weight, batch_invariant=True) for rows in (x, x[-3:]))
    assert_close(whole, np.float64(x) @ np.float64(weight).T, 2e-6)
    assert_same_bits(few, whole[-3:])


@pytest.mark.parametrize("backend", [pytest.param("interpret", marks=SLOW), ON_GPU])
@pytest.mark.parametrize(("experts", "layout"), [(8, "out_in"), (64, "in_out")])
def test_a_large_router_takes_the_gemm(backend, experts, layout, monkeypatch):
    monkeypatch.setattr(kernels, "_LARGE_ROUTER", 1)
    rng = np.random.default_rng(0)
    x, weight = normal(rng, (21, 192), "bfloat16"), normal(rng, (experts, 192), "bfloat16")
    operands = LogitsOperands(
        x, weight if layout == "out_in" else weight.T, None, np.int32([20]), layout
    )
    assert kernels.as_matmul(operands)
    found = jax.jit(lambda operands: BACKENDS[backend].logits(operands))(operands)
    assert_close(found[:20], np.float64(x[:20]) @ np.float64(weight).T, 2e-6)


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (changed(make_block(5), shared=None), ["logits", *LAYER]),
        (make_block(5, slices=2, experts=2), ["logits", *LAYER]),
        (make_block(1, "int4-32", slices=2), ["logits", "up_gemv", "down_gemv"]),
        (make_block(5, "mxfp4", shared=None), ["logits", *LAYER, *LAYER]),
    ],
    ids=["no-shared", "joined", "one-token", "unlike"],
)
def test_a_block_is_kernels_alone(block, expected):
    layer, x, _ = block
    found = stages(lambda layer, x, mask: layer(x, mask=mask), layer, x, np.ones(len(x), bool))
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize(
    ("joins", "options"),
    [
        (True, {"hidden": 72}),
        (True, {"variant": "fp8_block", "slices": 3}),
        (True, {"weight_on_input": True, "gated": False}),
        (True, {"tokens": 64}),
        (False, {"tokens": 65}),
        (False, {"weight_on_input": True}),
        (False, {"slices": 1.5}),
        (False, {"slices": 2, "hidden": 64}),
        (False, {"slices": 31}),
        (False, {"biases": True}),
        (False, {"variant": "fp8_tensor-halves-static"}),
        (False, {"variant": "mxfp4", "hidden": 96}),
    ],
    ids=str,
)
def test_which_shared_experts_join_the_routed_ones(joins, options):
    layer, x, _ = make_block(**{"tokens": 5} | options)
    assert launches_of(layer, x).count("up") == 2 - joins


def assert_block(block, backend, **options):
    """The last of several tokens is masked, and NaN."""
    layer, x, tolerance = block
    mask = np.arange(len(x)) != max(len(x) - 1, 1)
    y = jax.jit(functools.partial(run, backend=backend))(
        layer, poisoned(x, ~mask), mask=mask, **options
    )
    assert_close(y, block_oracle(layer, x, options | {"mask": mask}), tolerance)
    assert_zero(y[~mask])


ONE = jmoe.Router(1)
CASES = {
    "slices": lambda: make_block(3, slices=2, model=64, count=2),
    "in-out": lambda: make_block(3, slices=2, experts=2, model=64, layout="in_out"),
    "interleaved": lambda: make_block(3, "int8-32-zeros", slices=2, gate="interleaved"),
    "blocks": lambda: make_block(3, "fp8_block", slices=2, count=2, gate="pair", gated=False),
    "outer-scales": lambda: make_block(3, "nvfp4-halves", slices=2, model=64, count=2, gate="last"),
    "one-token": lambda: make_block(1, "int4-32", slices=2, model=64, gate=None, router=ONE),
    "one-token-blocks": lambda: make_block(1, "fp8_block", slices=2, model=32, router=ONE),
    "one-token-gemm": lambda: make_block(1, model=64, hidden=64, layout="in_out"),
    "unlike": lambda: changed(make_block(3, biases=True, model=64, hidden=64), shared_scale=0.5),
    "one-token-unlike": lambda: make_block(1, slices=1.5, model=32, hidden=16, gated=False),
}


@pytest.mark.parametrize(
    ("name", "backend", "card"),
    [
        *((name, "xla", "H100") for name in ("in-out", "unlike", "one-token-unlike")),
        ("slices", "interpret", "H100"),
        *(pytest.param(name, "interpret", "H100", marks=SLOW) for name in [*CASES][1:]),
        *(pytest.param(name, "interpret", "A100", marks=SLOW) for name in ("in-out", "blocks")),
        *(pytest.param(name, "pallas", None, marks=(GPU, MEMCHECK)) for name in CASES),
    ],
)
def test_against_the_oracle(name, backend, card):
    with jmoe.target(device.CARDS[card] if card else device.current()):
        assert_block(CASES[name](), backend)
    ups = [kernel for kernel in launches_of(*CASES[name]()[:2]) if kernel.startswith("up")]
    assert len(ups) == 1 + ("unlike" in name)


@GPU
@pytest.mark.parametrize("seed", range(2 * len(EVERY_VARIANT) + 8))
def test_every_format_on_poisoned_memory(seed):
    rng, variants = np.random.default_rng(seed), [*EVERY_VARIANT] * 2 + [None] * 8
    layer, x, tolerance = make_block(
        draws.pick(rng, 1, 1, 2, 16, 17, 100, 700),
        variants[seed],
        slices=draws.pick(rng, 1, 1, 2, 4),
        experts=draws.pick(rng, 1, 1, 2),
        gated=draws.pick(rng, False, True),
        model=draws.pick(rng, 512, 1024),
        hidden=draws.pick(rng, 256, 384, 512),
        count=24,
        dtype=draws.pick(rng, "bfloat16", "float16"),
        gate=draws.pick(rng, "first", "last", "interleaved", "pair", None),
        layout=draws.pick(rng, "in_out", "out_in"),
    )
    compiled = jax.jit(lambda pair: run(*pair)).lower((layer, x)).compile()
    assert_close(on_poisoned_memory(compiled, (layer, x)), block_oracle(layer, x), tolerance)


def real_block(model, tokens, router_dtype="bfloat16"):
    case = real_case(model, tokens)
    wide = model._replace(experts=1, top_k=1, expert_width=2 * model.expert_width)
    return jmoe.Layer(
        router_weight=jax.ShapeDtypeStruct((model.experts, model.width), router_dtype),
        router=case.router,
        experts=jax.eval_shape(jmoe.Experts.prepare, case.experts),
        shared=jax.eval_shape(jmoe.Experts.prepare, real_case(wide, 1).experts),
        shared_gate=jax.ShapeDtypeStruct((1, model.width), "bfloat16"),
    ), case.x


@pytest.mark.parametrize(
    ("card", "format", "counts", "router_dtype"),
    [
        ("H100", "fp8_block", (1, 16), "bfloat16"),
        pytest.param("H100", "bf16", (1, 128, 512, 8192), "bfloat16", marks=SLOW),
        pytest.param("H100", "int4", (1, 16, 128, 1024), "float32", marks=SLOW),
        pytest.param("H100", "nvfp4", (1, 128), "float16", marks=SLOW),
        pytest.param("A10", "bf16", (1, 128, 8192), "bfloat16", marks=SLOW),
        pytest.param("A100", "mxfp4", (1, 16, 512), "float32", marks=SLOW),
    ],
)
def test_a_real_block_compiles_with_no_spill(card, format, counts, router_dtype):
    blocks = [real_block(STANDARD[4]._replace(format=format), n, router_dtype) for n in counts]
    compiled = compile_for(card, lambda blocks: [layer(x) for layer, x in blocks], blocks)
    assert not {kernel: size for kernel, size in compiled.spills.items() if size}
    assert "serialized" not in compiled.text
