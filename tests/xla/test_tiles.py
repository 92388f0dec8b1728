"""What only the XLA backend has: its two kinds of loop, its buffers and its scratch memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from jmoe import arguments, device, transforms
from jmoe.operands import RouteOperands
from jmoe.xla import tiles
from jmoe.xla.backend import XlaTactic
from tests.layers import (
    assert_close,
    assert_same_bits,
    assert_trained,
    call,
    make_case,
    oracle_train,
    poisoned,
    pull_back,
    train,
)

OTHER_GPU = device.Device("cuda", "NVIDIA A100", "8.0", 108)


def shapes_of_layer(count, dtype):
    """T * K = 8192."""
    case = make_case(1, model=1, hidden=1, count=1, router=jmoe.Router(8))
    spec = functools.partial(jax.ShapeDtypeStruct, dtype=dtype)
    return case._replace(
        x=spec((1024, 512)),
        cotangent=spec((1024, 512)),
        logits=spec((1024, count)),
        experts=jmoe.Experts(spec((count, 512, 1536)), spec((count, 768, 512))),
    )


@pytest.mark.parametrize("run", [call, train])
def test_scratch_memory_follows_the_rows_not_the_experts(run):
    def scratch(count):
        lowered = jax.jit(functools.partial(run, backend="xla")).lower(
            shapes_of_layer(count, "bfloat16")
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    few, many = scratch(8), scratch(128)
    assert many < 3 * few
    assert many < 128 * 768 * 512 * 2  # No room for a copy of even the smaller weight.


def test_a_gpus_loop_has_a_fixed_length():
    """A `while` or a `cond` on the data would make the GPU wait for the host."""
    with device.target(OTHER_GPU):
        jaxpr = str(jax.make_jaxpr(functools.partial(train, backend="xla"))(make_case()))
    assert "scan[" in jaxpr
    assert "while[" not in jaxpr
    assert "cond[" not in jaxpr


def test_spare_steps_and_stale_buffers_are_not_felt(monkeypatch):
    monkeypatch.setattr(tiles, "_buffer", lambda shape, dtype, _: jnp.full(shape, jnp.nan, dtype))
    base = make_case(13, model=24, hidden=40, biases=True)
    # Each group's last tile holds one row, which takes the most steps there can be.
    worst = np.repeat(np.arange(5), [9, 5, 1, 1, 9]).tolist() + [-1]
    for ids in worst, [-1] * 26, [4] * 26, [1, 7] * 13:
        clean = base.routed(np.int32(ids).reshape(13, 2))
        unused = [expert for expert in range(5) if expert not in ids]
        case = clean._replace(
            experts=jax.tree.map(lambda a, u=unused: poisoned(a, u), base.experts)
        )
        with device.target(OTHER_GPU):
            assert_trained(train(case, "xla", (XlaTactic(4), XlaTactic(3))), clean)


def test_tokens_past_the_live_count_are_left_out():
    clean = make_case(model=24, hidden=40, dtype="float32")
    case = clean._replace(x=poisoned(clean.x, slice(11, None)))

    def first_eleven(case):
        operands = arguments.layer_operands(
            case.x, RouteOperands(case.logits, case.router), case.experts
        )
        operands = operands._replace(live_tokens=np.int32([11]))
        return transforms.call(transforms.Options.capture("xla"), operands)

    results = jax.device_get(jax.jit(functools.partial(pull_back, first_eleven))(case))
    results |= {name: results[name][:11] for name in ("y", "x", "logits")}
    assert_close(results, oracle_train(clean.take(slice(11))), 2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_on_a_gpu(dtype):
    case = make_case(300, count=16, router=jmoe.Router(8), dtype=dtype, biases=True)
    first = jax.device_get(train(case, "xla"))
    assert_trained(first, case)
    assert_same_bits(train(case, "xla"), first)


@pytest.mark.gpu
def test_batch_invariance_on_a_gpu():
    case = make_case(1500, count=12, router=jmoe.Router(4, renormalize=False), dtype="float32")
    run = functools.partial(call, backend="xla", batch_invariant=True)
    assert_same_bits(run(case)[-1:], run(case.take([-1])))
