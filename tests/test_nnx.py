import functools
import runpy
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jmoe
from jmoe.cli.recording import relative_error
from tests.layers import Case, assert_close, assert_same_bits, train
from tests.pallas.offline import lower_for_h100
from tests.pallas.test_compile import operations
from tests.parallel.meshes import mesh_of

X = np.random.default_rng(0).standard_normal((2, 9, 24), np.float32)
BIASED = jmoe.Router(2, score="sigmoid", selection_bias=np.linspace(0, 0.5, 5))


def make(router=BIASED, **options):
    layer = jmoe.nnx.MoE(24, 40, 5, router, rngs=nnx.Rngs(0), **options)
    # Biases start at zero, where leaving one out would not show.
    noise = np.random.default_rng(1).standard_normal
    params = nnx.state(layer, nnx.Param)
    nnx.update(layer, jax.tree.map(lambda p: p + (0.05 * noise(p.shape)).astype(p.dtype), params))
    return layer


def oracle(layer, x, activation):
    gate = "first" if layer.gated else None
    weights = {name: getattr(layer, name)[...] for name in ("w1", "w2", "bias1", "bias2")}
    experts = jmoe.Experts(**weights, activation=layer.activation, gate=gate)
    y = jmoe.reference.fused_moe(x, x @ layer.router_weight[...], experts, BIASED)
    return y + layer.shared_down(activation(layer.shared_up(x)))


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({}, lambda pre: jax.nn.silu(pre[..., :80]) * pre[..., 80:]),
        ({"gated": False, "activation": "relu2"}, lambda pre: jnp.maximum(pre, 0) ** 2),
    ],
)
def test_output_and_gradients_equal_the_oracles(options, activation):
    layer = make(shared_experts=2, use_bias=True, **options)

    def run(function):
        loss = nnx.grad(lambda layer: (((y := function(layer, X)) ** 2).sum(), y), has_aux=True)
        with jax.default_matmul_precision("highest"):
            return jax.tree.leaves(nnx.jit(loss)(layer))

    actual, expected = run(jmoe.nnx.MoE.__call__), run(lambda *args: oracle(*args, activation))
    assert len(actual) == 10  # Nine parameters, none of them the selection bias, and the output.
    assert max(map(relative_error, actual, expected)) < 1e-5


@pytest.mark.parametrize(
    "options", [{"interleaved": True}, {"gated": False, "activation": "relu2"}]
)
def test_one_call_gives_what_the_steps_do(options):
    layer = make(shared_experts=2, use_bias=True, **options)
    assert_close(nnx.jit(type(layer).__call__)(layer, X), layer(X, routing=layer.route(X)[1]), 1e-5)


def test_without_a_gradient_it_is_kernels_alone_and_the_shared_experts_join():
    layer = jmoe.nnx.MoE(
        64, 128, 4, jmoe.Router(2), shared_experts=2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)
    )
    structure, state = nnx.split(layer)
    found = operations(
        lower_for_h100(
            lambda s, x: nnx.merge(structure, s)(x), state, jnp.ones((5, 64), "bfloat16")
        )
    )
    assert [name for name, _ in found] == [
        f"jmoe_{n}" for n in ("logits", "route_and_plan", "up", "down", "combine")
    ]


def test_a_subclass_or_a_wrapped_part_is_not_passed_over():
    class Reversed(jmoe.nnx.MoE):
        def route(self, x, *, mask=None):
            logits, routing = super().route(x, mask=mask)
            return logits, routing._replace(ids=4 - routing.ids)

    wrapped = make(shared_experts=1)
    wrapped.shared_down = nnx.Sequential(wrapped.shared_down, jnp.negative)
    for layer in wrapped, Reversed(24, 40, 5, BIASED, rngs=nnx.Rngs(0)):
        assert_same_bits(layer(X), layer(X, routing=layer.route(X)[1]))


def test_every_weight_starts_with_unit_gain():
    layer = jmoe.nnx.MoE(24, 40, 5, jmoe.Router(2), rngs=nnx.Rngs(0))
    assert layer.w1[...].std() == pytest.approx(24**-0.5, rel=0.05)
    assert layer.w2[...].std() == pytest.approx(40**-0.5, rel=0.05)


def test_dtype_is_for_computing_and_param_dtype_for_keeping():
    mixed = make(dtype=jnp.bfloat16, shared_experts=1, backend="xla")
    assert mixed(X).dtype == jnp.bfloat16 and mixed.w1[...].dtype == jnp.float32
    assert relative_error(mixed(X), make(shared_experts=1)(X)) < 1e-2
    narrow = make(param_dtype=jnp.bfloat16)
    assert narrow(X).dtype == jnp.float32 and narrow.w1[...].dtype == jnp.bfloat16
    assert narrow.selection_bias[...].dtype == jnp.float32


def test_masked_tokens_give_zero_and_poison_no_gradient():
    layer, mask = make(shared_experts=1, use_bias=True), X[..., 0] > 0
    x = np.where(mask[..., None], X, np.nan)
    loss = nnx.grad(lambda layer: ((y := layer(x, mask=mask)).sum(), y), has_aux=True)
    gradients, y = nnx.jit(loss)(layer)
    assert relative_error(y, layer(X) * mask[..., None]) < 1e-5 and not y[~mask].any()
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


def test_rebalancing_evens_the_load():
    layer, x = make(), np.random.default_rng(2).standard_normal((200, 24), np.float32)

    @nnx.jit
    def step(layer):
        _, routing = layer.route(x)
        layer.rebalance(routing, rate=0.01)
        return jmoe.expert_counts(routing, 5).max()

    busiest = [step(layer) for _ in range(40)]
    assert busiest[0] > 130 and busiest[-1] < 95  # The mean is 80.


def test_rebalancing_on_tokens_that_are_sharded_over_explicit_axes():
    step = nnx.jit(lambda layer, x: layer.rebalance(layer.route(x)[1], rate=0.1))
    whole, split = make(), make()
    step(whole, X)
    with jax.set_mesh(mesh_of(AxisType.Explicit, data=2)):
        step(split, jax.device_put(X, P("data")))
    assert_close(split.selection_bias[...], whole.selection_bias[...], 0)


def loss_and_gradients(layer, x):
    return nnx.value_and_grad(lambda layer: (layer(x) ** 2).sum())(layer)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_on_a_mesh_with_fsdp_it_gives_one_devices_gradients_stored_as_the_weights_are(kind):
    mesh, x = mesh_of(kind, fsdp=2, expert=2, model=2), X[:, :8]
    common = {"shared_experts": 1, "use_bias": True, "interleaved": True}
    by_expert = P(("expert", "fsdp"), None, "model")
    inits = {
        "w1_init": nnx.with_partitioning(nnx.initializers.lecun_normal(batch_axis=0), by_expert),
        "router_init": nnx.with_partitioning(nnx.initializers.lecun_normal(), ("fsdp", None)),
        "shared_up_init": nnx.with_partitioning(nnx.initializers.lecun_normal(), ("fsdp", None)),
    }
    axes = {"expert_axis": "expert", "token_axes": ["fsdp"], "model_axis": "model"}
    build = functools.partial(jmoe.nnx.MoE, 24, 40, 4, jmoe.Router(2), **common)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = nnx.jit(loss_and_gradients)(build(rngs=nnx.Rngs(0)), x)
        with jax.set_mesh(mesh):
            layer = build(mesh=mesh, **axes, **inits, rngs=nnx.Rngs(0))
            actual = nnx.jit(loss_and_gradients)(layer, jax.device_put(x, P("fsdp", "expert")))
    assert_close(*map(jax.tree.leaves, (actual, expected)), 1e-5)
    assert layer.w1[...].sharding.shard_shape(layer.w1.shape) == (1, 24, 40)
    assert layer.w2[...].sharding.shard_shape(layer.w2.shape) == (2, 20, 24)
    if kind == AxisType.Explicit:
        assert actual[1].w1[...].sharding == layer.w1[...].sharding


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"must be a jmoe\.Router"):
        make(router=2)
    with pytest.raises(ValueError, match="more than the 5 experts"):
        make(jmoe.Router(6))
    with pytest.raises(ValueError, match="need a mesh"):
        make(expert_axis="expert")
    layer = make(jmoe.Router(2))
    with pytest.raises(ValueError, match=r"\[\.\.\., 24\]"):
        layer(X[..., :8])
    with pytest.raises(ValueError, match="no selection bias"):
        layer.rebalance(layer.route(X)[1])


def test_without_flax_the_error_names_the_extra(monkeypatch):
    path = jmoe.nnx.__file__
    monkeypatch.setitem(sys.modules, "flax", None)
    with pytest.raises(ImportError, match=r"\[flax\]"):
        runpy.run_path(path)


@pytest.mark.parametrize("compute", [pytest.param("bfloat16", marks=pytest.mark.slow), "int8"])
def test_compute_makes_the_routed_weights_masters(compute):
    layer, x = make(compute=compute), X.astype(jnp.bfloat16)
    experts = jmoe.Experts(layer.w1[...], layer.w2[...], compute=compute)
    case = Case(x, experts, None, None, jnp.ones_like(x), layer.route(x)[1])
    run = nnx.grad(lambda layer: ((y := layer(x)).astype(jnp.float32).sum(), y), has_aux=True)
    (gradients, y), expected = nnx.jit(run)(layer), train(case, None)
    assert_same_bits((y, gradients.w1[...]), (expected["y"], expected["experts"].w1))
