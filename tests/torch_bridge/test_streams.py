"""Streams, graphs and memory on a GPU."""

import functools
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import jmoe
from tests.torch_bridge import oracle
from tests.torch_bridge.oracle import CPU, GPU, K, Place, assert_close, gradients, leaves
from torch_bridge import fused_experts, fused_moe, warmup
from torch_bridge.launcher import plugin, program
from torch_bridge.launcher.lowering import Spec, lower
from torch_bridge.runtime import bucket

pytestmark = pytest.mark.gpu
moe = functools.partial(fused_moe, topk=K)


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function()


def test_a_call_keeps_its_place_on_a_side_stream():
    x, *rest = GPU.layer(5)
    expected, results = moe(x.fill_(1), *rest), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(100):
            torch.cuda._sleep(500_000)
            results.append(moe(x.fill_(1), *rest))
            x.fill_(torch.nan)
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)


def test_a_graph_survives_a_larger_call():
    x, w1, w2, weights, ids = tensors = GPU.routed(4)
    fused_experts(*tensors)
    graph, out = capture(lambda: fused_experts(*tensors))
    large = GPU.routed(4096)
    assert_close(fused_experts(*large), oracle.experts(*large), GPU.tolerance)
    fused_experts(x[:3], w1, w2, weights[:3], ids[:3])  # The same bucket, with another count.
    del large
    bystanders = [torch.full((2**n,), 7, dtype=torch.uint8, device="cuda") for n in range(8, 25)]
    ids.copy_(GPU.routed(4)[-1])
    graph.replay()
    assert torch.equal(out, fused_experts(*tensors))
    assert all((tensor == 7).all() for tensor in bystanders)


def test_training_can_be_captured():
    tensors = leaves(*GPU.layer(5))

    def step():
        out = moe(*tensors)
        return torch.autograd.grad(out, tensors, out.detach())

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    graph, found = capture(step)
    with torch.no_grad():
        for tensor, fresh in zip(tensors, GPU.layer(5), strict=True):
            tensor.copy_(fresh)
    graph.replay()
    assert all(map(torch.equal, found, step()))


def test_capture_needs_a_warm_up_and_times_nothing(compiled):
    x, w1, w2, logits = GPU.layer(8)

    def layer(tokens):
        return moe(x[:tokens], w1, w2, logits[:tokens])

    with pytest.raises(RuntimeError, match="Warm up first"):
        capture(lambda: (x + 1, layer(3)))
    warmup(layer, 4)
    with jmoe.autotune() as tuner:
        graph, out = capture(lambda: layer(3))
    graph.replay()
    assert_close(out, oracle.moe(x[:3], w1, w2, logits[:3]), GPU.tolerance)
    assert (len(compiled), len(tuner.table)) == (3, 0)


def test_a_kernel_that_loads_in_the_background_does_not_spoil_a_capture():
    x = torch.ones(4, device="cuda")
    logits = Spec((3, 37), "float32")  # No other test has compiled this kernel.
    launches = lower(lambda a: jmoe.route(a, jmoe.Router(5), backend="pallas"), [logits])

    def load_between_two_ops():
        y = x + 1
        plugin.compile_kernel(launches.launches[0].module, x.device.index).result()
        return y * 2

    graph, out = capture(load_between_two_ops)
    graph.replay()
    assert out.tolist() == [4] * 4


def test_no_row_past_the_last_token_is_read_or_written(monkeypatch):
    """Every buffer, the results too, is the start of a longer one that holds NaN."""
    tails = []

    def guarded(*shape, **options):
        if len(shape) == 1 or shape[0] != 300:
            return torch.empty(shape, **options)
        whole = torch.empty((512, *shape[1:]), **options).fill_(torch.nan)
        tails.append(whole[300:])
        return whole[:300]

    def in_longer(tensor):
        return guarded(*tensor.shape, dtype=tensor.dtype, device="cuda").copy_(tensor)

    tensors = GPU.layer(300)
    expected = oracle.moe(*tensors), *gradients(oracle.moe, [t.float() for t in tensors])
    views = [in_longer(tensor).detach().requires_grad_() for tensor in tensors]
    noise = torch.randn(expected[0].shape, generator=torch.Generator().manual_seed(1))
    cotangent = in_longer(noise.to(*GPU))
    with monkeypatch.context() as patch:
        patch.setattr(program, "torch", SimpleNamespace(**vars(torch) | {"empty": guarded}))
        out = moe(*views)
        found = out, *torch.autograd.grad(out, views, cotangent)
    for actual, exact in zip(found, expected, strict=True):
        assert_close(actual, exact, 2 * GPU.tolerance)
    assert len(tails) >= 6
    assert all(tail.isnan().all() for tail in tails)


def test_a_call_does_not_wait_for_the_gpu():
    tensors = GPU.layer(5)
    moe(*tensors)
    torch.cuda._sleep(1_000_000_000)
    moe(*tensors)
    assert not torch.cuda.current_stream().query()


def test_an_unknown_jax_takes_dlpack_with_one_warning(monkeypatch, compiled):
    monkeypatch.setattr(plugin, "BINDERS", {})
    bucket._warn_once.cache_clear()
    tensors = GPU.layer(5)
    with pytest.warns(UserWarning, match="through DLPack") as caught:
        results = [moe(*tensors) for _ in range(2)]
    assert len([w for w in caught if "DLPack" in str(w.message)]) == 1
    assert_close(results[1], oracle.moe(*tensors), GPU.tolerance)


@pytest.mark.filterwarnings("ignore:jmoe is using its slower XLA backend")
def test_float32_runs_in_xla_on_the_gpu():
    tensors = Place("cuda", torch.float32).layer(5)
    assert moe(*tensors).is_cuda
    oracle.assert_same_gradients(moe, oracle.moe, tensors, CPU.tolerance)
    moe(*tensors)
    with pytest.raises(RuntimeError, match="cannot capture"):
        capture(lambda: (tensors[0] + 1, moe(*tensors)))


SCRIPT = """
import {imports}
from tests.torch_bridge import oracle

tensors = oracle.GPU.layer(5)
out = torch_bridge.fused_moe(*tensors, oracle.K)
oracle.assert_close(out, oracle.moe(*tensors), 1e-2)
assert out.is_cuda
if (device := jax.devices()[0]).platform == "gpu":
    assert not device.memory_stats()["peak_bytes_in_use"], device.memory_stats()
    (torch_bridge.to_jax(out) + 1).block_until_ready()
    assert 0 < device.memory_stats()["pool_bytes"] < 2**30, device.memory_stats()
"""


@pytest.mark.parametrize(
    ("imports", "platforms"),
    [("jax, torch, torch_bridge", ""), ("torch_bridge, torch, jax", "cpu")],
)
def test_jax_leaves_the_gpus_memory_to_torch(imports, platforms):
    """Asks JAX what it holds, since the other tests' share of the card is not known."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("XLA_PYTHON_CLIENT")}
    command = [sys.executable, "-c", SCRIPT.format(imports=imports)]
    subprocess.run(command, env=environment | {"JAX_PLATFORMS": platforms}, check=True)
