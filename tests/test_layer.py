"""A `Layer` that is put together by hand."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jmoe
from jmoe import device
from jmoe.backends import BACKENDS
from jmoe.tuning.key import key_of
from tests.blocks import block_oracle, block_reference, make_block
from tests.layers import assert_close, assert_same_bits, make_case, normal
from tests.pallas.launches import recorded
from tests.parallel.meshes import collectives, compiled, mesh_of
from tests.quantized import with_adapters

T, D, E = 6, 200, 6
CASE = make_case(T, model=D, hidden=8, count=E, dtype="float32")
ROUTER_WEIGHT = normal(np.random.default_rng(1), (E, D), scale=D**-0.5)
LAYER = jmoe.Layer(router_weight=ROUTER_WEIGHT, router=CASE.router, experts=CASE.experts)


@pytest.mark.parametrize(
    ("changes", "x", "message"),
    [
        ({}, CASE.x[:, :64], r"got \(6, 64\) and \(6, 200\)"),
        ({}, [[1.0]], "x must be an array"),
        ({"router_weight": ROUTER_WEIGHT.T}, CASE.x, r"router_weight \[E, D\], .* \(200, 6\)"),
        ({"expert_scales": np.ones(E + 1)}, CASE.x, r"expert_scales must have shape \(6,\)"),
        ({"latent_in": ROUTER_WEIGHT}, CASE.x, "latent_out must be an array"),
        ({"token_experts": np.zeros((9, CASE.router.top_k), int)}, CASE.x, "Pass token_ids="),
        # With as many tokens as experts, this one would be added along the tokens.
        ({"router_bias": np.ones((E, 1), "f4")}, CASE.x, r"router_bias must have shape \(6,\)"),
    ],
)
def test_parts_that_do_not_fit_are_named(changes, x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dataclasses.replace(LAYER, **changes)(x, mask=np.ones(T, bool))


def test_a_bias_of_one_row_and_a_gate_whose_expert_was_taken_out_are_accepted():
    bias = np.arange(E, dtype="f4")
    loose = dataclasses.replace(LAYER, router_bias=bias[None], shared_gate=ROUTER_WEIGHT[:1])
    assert_same_bits(loose(CASE.x), dataclasses.replace(LAYER, router_bias=bias)(CASE.x))


@pytest.mark.parametrize("leading", [(1,), (1, 1)])
def test_a_bias_with_leading_axes_keeps_the_router_in_the_kernels(leading):
    layer, x, _ = make_block(40)
    bias = np.ones((*leading, len(layer.router_weight)), "f4")
    with jmoe.target("H100"):
        program = jax.make_jaxpr(dataclasses.replace(layer, router_bias=bias).__call__)(x[None])
    assert "jmoe_logits" in str(program)


@jax.jit
def invariant(layer, x):
    return layer(x, batch_invariant=True)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float32", 1e-5), pytest.param("bfloat16", 1e-2, marks=pytest.mark.gpu)],
)
def test_batch_invariance_covers_the_router_and_the_shared_gate(dtype, tolerance):
    case = make_case(300, model=1024, hidden=64, count=32, dtype=dtype)
    rows = normal(np.random.default_rng(1), (33, 1024), dtype, 1 / 32)
    layer = jmoe.Layer(
        router_weight=rows[1:],
        router=case.router,
        experts=case.experts,
        shared=jax.tree.map(lambda w: w[:1], case.experts),
        shared_gate=rows[:1],
    )
    y = invariant(layer, case.x)
    assert_close(y, jax.jit(jmoe.Layer.__call__)(layer, case.x), tolerance)
    for tokens in 1, 7:
        assert_same_bits(invariant(layer, case.x[-tokens:]), y[-tokens:])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_batch_invariant_layer_trains_and_gathers_no_tokens(kind):
    def gradients(layer, x, batch_invariant=True):
        return jax.grad(
            lambda *a: (a[0](a[1], batch_invariant=batch_invariant) ** 2).sum(), (0, 1)
        )(layer, x)

    with jax.default_device(jax.devices("cpu")[0]):
        x = jax.device_put(CASE.x, jax.NamedSharding(mesh_of(kind, data=2), jax.P("data")))
        step = compiled(gradients, LAYER, x)
        assert {name for name, _ in collectives(step)} == {"all-reduce"}
        assert_close(
            step(LAYER, x), jax.jit(gradients, static_argnums=2)(LAYER, CASE.x, False), 2e-5
        )


BLOCK = make_block(T, model=32, hidden=8, slices=2, experts=2, dtype="float32")[:2]


def test_a_gradient_of_the_one_call_is_that_of_its_steps():
    @jax.jit
    def call(layer, x):
        return layer(x, mask=np.arange(T) > 0)

    def gradients(function):
        return jax.grad(lambda *args: (function(*args) ** 2).sum(), (0, 1))(*BLOCK)

    expected = gradients(lambda *args: block_reference(*args, {"mask": np.arange(T) > 0}))
    assert_close(gradients(call), expected, 2e-5)


def test_the_steps_keep_the_card_that_the_one_call_was_traced_for_and_skip_frozen_weights():
    layer, x, _ = make_block(40)

    def call(x):
        with jmoe.target(card):
            return layer(x).astype("float32").sum()

    with recorded() as launches:
        card = device.current()
        with jmoe.target(jax.devices("cpu")[0]):
            jax.eval_shape(jax.grad(jax.jit(call)), x)
    names = [launch.name for launch in launches]
    assert names.count("input_gradient") == 2 and "weight_gradient" not in names


@pytest.mark.parametrize("backend", ["xla", "pallas"])
def test_shared_experts_that_run_alone_take_their_tactic_from_a_table(backend):
    layer, x, _ = make_block(40, slices=1.5)

    def kernels():
        return str(jax.make_jaxpr(lambda: layer(x, backend=backend))())

    with jmoe.target("H100"):
        _, shared = jmoe.explain(lambda: layer(x, backend=backend))
        other = BACKENDS[backend].candidates(shared.problem)[1]
        untuned = kernels()
        entry = {"key": key_of(shared.problem, backend), "tactic": dataclasses.asdict(other)}
        with jmoe.use_tactics(jmoe.Table([entry])):
            assert jmoe.explain(lambda: layer(x, backend=backend))[1].tactic == other
            assert kernels() != untuned
        assert kernels() == untuned


def test_the_one_call_under_vmap_and_in_a_scan_over_stacked_layers():
    layer, x = BLOCK
    stacked = jax.tree.map(lambda w: np.stack([w, w[::-1]]), layer)
    expected = block_oracle(jax.tree.map(lambda w: w[1], stacked), block_oracle(layer, x))
    assert_close(jax.lax.scan(lambda x, one: (one(x), None), x, stacked)[0], expected, 2e-5)
    assert_close(jax.vmap(layer)(x), block_oracle(layer, x), 1e-5)
    assert_close(jax.vmap(lambda one: one(x))(stacked)[0], block_oracle(layer, x), 1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_one_call_splits_the_tokens_and_gathers_a_sharded_router(kind):
    (layer, x), mesh = BLOCK, mesh_of(kind, data=2)
    split = functools.partial(jax.NamedSharding, mesh)
    with jax.default_device(jax.devices("cpu")[0]), jax.set_mesh(mesh):
        weight = jax.device_put(layer.router_weight, split(jax.P(None, "data")))
        placed = dataclasses.replace(layer, router_weight=weight)
        tokens = jax.device_put(x, split(jax.P("data")))
        call = compiled(jmoe.Layer.__call__, placed, tokens)
        y, eager = call(placed, tokens), placed(tokens)
    assert [name for name, _ in collectives(call)] == ["all-gather"]
    assert y.sharding.is_equivalent_to(tokens.sharding, 2)
    assert_close((y, eager), (block_oracle(layer, x),) * 2, 1e-5)


def test_the_one_call_takes_adapters_and_an_expert_map_and_names_the_shared_experts():
    layer, x = BLOCK
    case = with_adapters(
        CASE._replace(x=x, experts=layer.experts), np.int64([0, 1, -1, 2**32, 2, 0])
    )
    options = {"lora": case.lora, "expert_map": np.int32([2, -1, 0])}
    y = layer(x, adapter_ids=case.adapter_ids, **options)
    assert_close(
        y, block_oracle(layer, x, options | {"adapter_ids": case.adapter_ids.clip(max=9)}), 1e-5
    )
    with pytest.raises(ValueError, match="In the shared experts: w1 has shape"):
        dataclasses.replace(layer, shared=CASE.experts)(x)


def every_part():
    """A layer with every optional part, its input, and its output from NumPy."""
    rng, width, top_k = np.random.default_rng(2), 24, CASE.router.top_k
    layer = jmoe.Layer(
        router_weight=normal(rng, (E, width), scale=0.3),
        router=jmoe.Router(top_k),
        experts=CASE.experts,
        expert_scales=rng.random(E, np.float32) + 0.5,
        token_experts=rng.integers(E, size=(9, top_k), dtype=np.int32),
        router_norm=normal(rng, (width,)),
        experts_norm=normal(rng, (width,)),
        norm_epsilon=0.5,
        latent_in=normal(rng, (D, width), scale=0.2),
        latent_out=normal(rng, (width, D), scale=0.1),
    )
    x, token_ids = np.asarray(normal(rng, (T, width))), np.array([8, 0, 3, 3, 9, -1])
    unit = x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 0.5)
    ids = layer.token_experts[token_ids % 9]
    scores = np.exp(np.take_along_axis(unit * layer.router_norm @ layer.router_weight.T, ids, 1))
    weights = scores / scores.sum(axis=1, keepdims=True) * layer.expert_scales[ids]
    weights[-2:] = 0  # These tokens' ids are outside the table.
    rows = unit * layer.experts_norm @ layer.latent_in.T
    y = jmoe.reference.fused_experts(rows, jmoe.Routing(weights, ids), CASE.experts)
    return layer, x, token_ids, np.asarray(y) @ layer.latent_out.T


@pytest.mark.parametrize("sharded", [False, True])
def test_a_layer_with_every_part_masks_tokens_and_is_batch_invariant(sharded):
    @jax.jit
    def call(layer, x, token_ids, mask):
        return layer(x, token_ids=token_ids, mask=mask, batch_invariant=True)

    with jax.default_device(jax.devices("cpu")[0]):
        (layer, x, token_ids, expected), mask = every_part(), np.arange(T) != 1
        given = np.where(mask[:, None], x, np.nan), token_ids, mask
        if sharded:
            mesh = mesh_of(AxisType.Explicit, data=2)
            given = jax.device_put(given, jax.NamedSharding(mesh, jax.P("data")))
        y = call(layer, *given)
        assert_close(y, expected * mask[:, None], 1e-5)
        if not sharded:
            assert_same_bits(call(layer, *(part[2:3] for part in given)), y[2:3])
