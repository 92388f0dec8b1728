"""Seeded layers whose outputs are near 1, and their comparison with the oracle."""

import dataclasses
import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

import jmoe
from jmoe import device

# The accuracy contract. Gradients get twice as much.
TOLERANCE = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-5}
FP8_TOLERANCE = 6e-2


class Case(NamedTuple):
    """The arguments of `fused_moe`, or with a `routing` those of `fused_experts`."""

    x: Any
    experts: jmoe.Experts
    logits: Any
    router: jmoe.Router
    cotangent: Any
    routing: jmoe.Routing | None = None
    mask: Any = None
    expert_map: Any = None
    lora: jmoe.LoRA | None = None
    adapter_ids: Any = None

    def routed(self, ids, weights=None):
        ids = np.asarray(ids, getattr(ids, "dtype", np.int32))
        if weights is None:
            weights = np.random.default_rng(1).uniform(0.3, 1, ids.shape)
        return self._replace(routing=jmoe.Routing(np.asarray(weights, np.float32), ids))

    def quantized(self, format, **options):
        return self._replace(experts=jax.device_get(self.experts.quantize(format, **options)))

    def with_weights(self, **fields):
        return self._replace(experts=dataclasses.replace(self.experts, **fields))

    def take(self, tokens):
        per_token = "x", "logits", "cotangent", "routing", "mask", "adapter_ids"
        return self._replace(
            **{name: jax.tree.map(lambda a: a[tokens], getattr(self, name)) for name in per_token}
        )


def normal(rng, shape, dtype="float32", scale=1.0):
    return (scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))


def most_experts(backend):
    return 3072 if backend == "pallas" and device.current().shared_bytes == 99 * 1024 else 4096


def make_case(
    tokens=19,
    *,
    model=128,
    hidden=192,
    count=5,
    router=None,
    choices=None,
    dtype="bfloat16",
    biases=False,
    gain=1.0,
    seed=0,
    **options,
):
    """`options` are those of `Experts`, with gate="pair" for a pair. `gain` scales w1."""
    rng = np.random.default_rng(seed)
    shape = tokens if isinstance(tokens, tuple) else (tokens,)
    gate = options.get("gate", "first")
    outputs = hidden * (2 if gate else 1)

    def weight(inputs, outputs, gain):
        sizes = (outputs, inputs) if options.get("layout") == "out_in" else (inputs, outputs)
        return normal(rng, (count, *sizes), dtype, gain * inputs**-0.5)

    if gate == "pair":
        w1, options["gate"] = (weight(model, hidden, gain), weight(model, hidden, gain)), "first"
    else:
        w1 = weight(model, outputs, gain)
    if biases:
        options["bias1"] = normal(rng, (count, outputs), dtype, 0.5)
        options["bias2"] = normal(rng, (count, model), dtype, 0.5)
    return Case(
        x=normal(rng, (*shape, model), dtype),
        experts=jmoe.Experts(w1, weight(hidden, model, 2 / gain**2), **options),
        logits=normal(rng, (*shape, choices or count)),
        router=router or jmoe.Router(2),
        cotangent=normal(rng, (*shape, model), dtype),
    )


def call(case, module=jmoe, **options):
    if case.lora is not None:
        options |= {"lora": case.lora, "adapter_ids": case.adapter_ids}
    if case.routing is not None:
        return module.fused_experts(
            case.x, case.routing, case.experts, expert_map=case.expert_map, **options
        )
    options |= {"mask": case.mask, "expert_map": case.expert_map}
    return module.fused_moe(case.x, case.logits, case.experts, case.router, **options)


def quantized_weights(case):
    """Those of w1 and w2 that are quantised, by name."""
    weights = {"w1": case.experts.w1, "w2": case.experts.w2}
    return {name: w for name, w in weights.items() if _scheme(w)}


def _scheme(weight):
    return getattr(weight[0] if isinstance(weight, tuple) else weight, "scheme", None)


def tolerance_of(case):
    fp8 = any(_scheme(weight).rows for weight in quantized_weights(case).values())
    return FP8_TOLERANCE if fp8 else TOLERANCE[case.x.dtype.name]


def inputs_of(case):
    """Every array that has a gradient."""
    choice = {"logits": case.logits} if case.routing is None else {"weights": case.routing.weights}
    plain = case.with_weights(**dict.fromkeys(quantized_weights(case))).experts
    adapters = {} if case.lora is None else {"lora": case.lora}
    return {"x": case.x, "experts": plain, **choice, **adapters}


def with_inputs(case, inputs):
    inputs = dict(inputs)
    if "weights" in inputs:
        inputs["routing"] = jmoe.Routing(inputs.pop("weights"), case.routing.ids)
    return case._replace(**inputs).with_weights(**quantized_weights(case))


def pull_back(function, case):
    """`function(case)` under the key "y", beside the gradients of `inputs_of(case)`."""
    y, vjp = jax.vjp(lambda inputs: function(with_inputs(case, inputs)), inputs_of(case))
    return {"y": y, **vjp(case.cotangent.astype(y.dtype))[0]}


def _train(case, backend, tactic=None, batch_invariant=False):
    options = {"backend": backend, "tactic": tactic, "batch_invariant": batch_invariant}
    return pull_back(functools.partial(call, **options), case)


# XLA's defaults, which conftest.py turns off without a GPU: they compile thrice as slowly.
OPTIMIZED = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
_STATIC = "backend", "tactic", "batch_invariant"
train = jax.jit(_train, static_argnames=_STATIC)
# For a case that is large, or run many times.
train_optimized = jax.jit(_train, static_argnames=_STATIC, compiler_options=OPTIMIZED)


def on_cpu(function):
    """Oracles compile faster there, and then share nothing with the GPU under test."""
    quick = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
    optimized = jax.jit(function, compiler_options=OPTIMIZED)

    def run(*args):
        compiled = optimized if sum(map(np.size, jax.tree.leaves(args))) > 2**21 else quick
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.device_get(compiled(*jax.device_get(args)))

    return run


@on_cpu
def oracle(case):
    return call(case, jmoe.reference)


@on_cpu
def oracle_train(case):
    """What `train` should give. Only a clamp needs the pre-activation rounded as it is saved."""
    activation = case.experts.activation
    clamps = activation == "swiglu_oai" or getattr(activation, "limit", None)
    rounding = {"preactivation_dtype": "bfloat16"} if clamps and case.x.dtype == "bfloat16" else {}
    exact = with_inputs(case, jax.tree.map(lambda a: a.astype(jnp.float32), inputs_of(case)))
    results = pull_back(functools.partial(call, module=jmoe.reference, **rounding), exact)
    return results | {"y": call(case, jmoe.reference)} if clamps else results


def assert_close(actual, expected, tolerance):
    """By relative L2 norm, for each array of a pytree. Zeros must be met exactly."""

    def compare(path, actual, expected):
        actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
        name = jax.tree_util.keystr(path) or "the result"
        assert actual.shape == expected.shape, name
        error, size = np.linalg.norm(actual - expected), np.linalg.norm(expected)
        assert error <= tolerance * size, f"{name} is off by {error:.3g} in {size:.3g}"

    jax.tree.map_with_path(compare, actual, expected)


def assert_same_bits(actual, expected):
    def compare(path, actual, expected):
        name = jax.tree_util.keystr(path) or "the result"
        assert np.asarray(actual).tobytes() == np.asarray(expected).tobytes(), f"{name} differs"

    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    jax.tree.map_with_path(compare, actual, expected)


def assert_zero(tree):
    for path, array in jax.tree.leaves_with_path(tree):
        assert not np.asarray(array, np.float32).any(), f"{jax.tree_util.keystr(path)} is not zero"


def assert_forward(y, case):
    assert y.dtype == case.x.dtype
    assert_close(y, oracle(case), tolerance_of(case))


def assert_trained(results, case):
    """Holds what `train` gave to the contract, against the oracle on `case`."""
    gradients, expected = dict(results), oracle_train(case)
    y, tolerance = gradients.pop("y"), tolerance_of(case)
    assert y.dtype == case.x.dtype
    assert_close(y, expected.pop("y"), tolerance)
    assert_close(gradients, expected, 2 * tolerance)
    chex.assert_trees_all_equal_dtypes(gradients, inputs_of(case))


def poisoned(array, where, value=np.nan):
    array = np.array(array)
    array[where] = value
    return array
