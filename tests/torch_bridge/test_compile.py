"""The ops under torch's own tracing."""

import functools

import pytest
import torch

from tests.torch_bridge import oracle
from tests.torch_bridge.oracle import CPU, GPU, HIDDEN, D, E, K, gradients, leaves
from torch_bridge import fused_experts, fused_moe, grouped_mm, grouped_topk, moe_align_block_size

moe = functools.partial(fused_moe, topk=K)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("tokens", [0, 1, 5])
def test_opcheck_and_compiled_equals_eager(place, tokens):
    tensors = place.layer(tokens, model=2880)
    torch.library.opcheck(torch.ops.jmoe.fused_moe, (*tensors, None, None, None, K))
    compiled = torch.compile(moe, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*tensors), moe(*tensors))


@pytest.mark.parametrize("name", ["fused_experts", "route", "grouped_matmul", "align_blocks"])
def test_opcheck_with_gradients(name):
    x, w1, _, _, ids = routed = leaves(*CPU.routed(5))
    arguments = {
        "fused_experts": routed,
        "route": (x, None, None, K),
        "grouped_matmul": (x, w1, torch.tensor([0, 1, 1, 2, 4, 4]), "out_in"),
        "align_blocks": (ids, None, 4, E),
    }
    torch.library.opcheck(getattr(torch.ops.jmoe, name), tuple(arguments[name]))


def everything(x, w1, w2, logits):
    weights, ids = grouped_topk(x, logits, K, True, 3, 2, routed_scaling_factor=1.5)
    _, _, used = moe_align_block_size(ids, 4, E)
    y = fused_experts(x, w1, w2, weights, ids, "swiglustep") + moe(x, w1, w2, logits)
    return grouped_mm(y, w2, used.expand(E) // 4)


def stance(first_of_its_kind):
    return torch.compiler.set_stance("default" if first_of_its_kind else "fail_on_recompile")


def test_one_graph_serves_every_token_count():
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 5, 7, 13:
        tensors = CPU.layer(tokens)
        with stance(tokens == 5):
            assert torch.equal(compiled(*tensors), everything(*tensors))


def test_training_takes_one_graph_for_each_bucket():
    compiled = torch.compile(moe, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 5, 7, 8, 13:
        tensors = CPU.layer(tokens)
        with stance(tokens in (5, 13)):
            assert all(map(torch.equal, gradients(compiled, tensors), gradients(moe, tensors)))


def test_inductor_with_autocast_and_checkpointing(place):
    def layer(*tensors):
        with torch.autocast(place.device, torch.bfloat16):
            return torch.utils.checkpoint.checkpoint(moe, *tensors, use_reentrant=False)

    tensors = [t.bfloat16() if t.shape[-1] != E else t for t in place.layer(5)]
    oracle.assert_same_gradients(torch.compile(layer, fullgraph=True), oracle.moe, tensors, 1e-2)


@pytest.mark.gpu
def test_inductor_makes_cuda_graphs(compiled):
    graphed = torch.compile(moe, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        tensors = GPU.layer(3)
        oracle.assert_close(graphed(*tensors), oracle.moe(*tensors), GPU.tolerance)


def test_meta_tensors_give_shapes():
    x, w1, w2, logits = leaves(*(tensor.to("meta") for tensor in CPU.layer(5)))
    moe(x, w1, w2, logits).sum().backward()
    assert w2.grad.shape == (E, D, HIDDEN)
