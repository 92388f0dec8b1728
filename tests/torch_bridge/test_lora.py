"""`lora=` and `adapter_ids=`, against the oracle with each adapter merged into the weights."""

import pytest
import torch
from torch.utils import _pytree as pytree

from tests.torch_bridge import oracle
from tests.torch_bridge.oracle import CPU, GPU, assert_close, placed
from tests.torch_bridge.variants import adapters, merged_experts, quantized
from torch_bridge import fused_experts, triton_ref

# More adapters than K, none, and one that would narrow to a valid id.
CHOSEN = torch.tensor([2, -1, 0, 1, 2**32, 2])
FORMS = ("pairs", "shared", "fused", "down only")


@pytest.mark.parametrize(("place", "form"), placed(FORMS, FORMS[:1]))
def test_parity(place, form):
    *tensors, ids = place.routed(6)
    ids, on_input = torch.where(ids == 0, -1, ids % 2), form == "pairs"
    lora, chosen = adapters(form, place), CHOSEN.to(place.device)
    expected = merged_experts(*tensors, ids, lora, chosen, on_input=on_input)
    for function in fused_experts, triton_ref.fused_experts:
        out = function(*tensors, ids, "silu", on_input, lora=lora, adapter_ids=chosen)
        assert_close(out, expected, place.tolerance)


def test_gradients_of_gate_and_up_pairs_on_four_bits(place):
    """test_patch.py has the gradients of whole matrices."""
    w1, w2, config, exact = quantized("int4", place.device)
    x, _, _, *routing = place.routed(6)
    (a1, b1, _, _), chosen = adapters("pairs", place), CHOSEN.to(place.device)

    def layer(*factors):
        lora = factors[:2], factors[2:], None, None
        return fused_experts(
            x, w1, w2, *routing, quant_config=config, lora=lora, adapter_ids=chosen
        )

    def expected(*factors):
        return merged_experts(x, *exact, *routing, (factors[:2], factors[2:], None, None), chosen)

    oracle.assert_same_gradients(layer, expected, [*a1, *b1], place.tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [5, 300])  # Neither fills its bucket.
def test_a_graph_follows_overwritten_ids_and_slots(tokens):
    tensors, lora = GPU.routed(tokens), adapters("fused", GPU)
    chosen = torch.zeros(tokens, dtype=torch.int32, device="cuda")
    fused_experts(*tensors, lora=lora, adapter_ids=chosen)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fused_experts(*tensors, lora=lora, adapter_ids=chosen)
    for _ in range(3):
        chosen.random_(-1, 3)
        for factor, fresh in zip(lora, adapters("fused", GPU), strict=True):
            factor.copy_(fresh)
        graph.replay()
        assert_close(out, merged_experts(*tensors, lora, chosen), GPU.tolerance)


def test_adapters_that_no_token_takes_are_not_read():
    *tensors, ids = CPU.routed(6)
    lora, ids = pytree.tree_map(lambda factor: factor * torch.nan, adapters("pairs")), ids * 0
    for function in fused_experts, triton_ref.fused_experts:
        out = function(*tensors, ids, "silu", True, lora=lora, adapter_ids=torch.full((6,), -1))
        assert_close(out, oracle.experts(*tensors, ids, on_input=True), CPU.tolerance)


def test_triton_shares_a_matrix_between_experts_and_starts_at_adapter_0():
    (*tensors, ids), lora = CPU.routed(3), adapters("shared")
    expected = merged_experts(*tensors, ids % 2, lora, torch.zeros(3))
    assert_close(triton_ref.fused_experts(*tensors, ids % 2, lora=lora), expected, CPU.tolerance)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a1, b1, a2, b2: {"lora": None}, ValueError, "came without lora"),
        (lambda a1, b1, a2, b2: {"lora": (a1, b1)}, TypeError, r"\(a1, b1, a2, b2\)"),
        (lambda a1, b1, a2, b2: {"lora": (a1, None, a2, b2)}, ValueError, "must both be given"),
        (lambda a1, b1, a2, b2: {"lora": ((a1,), b1, a2, b2)}, ValueError, r"\(gate, up\) pair"),
        (lambda a1, b1, a2, b2: {"lora": (a1, b1, a2, b2.mT)}, ValueError, "b2 must have shape"),
        (lambda a1, b1, a2, b2: {"lora": (a1, b1, a2, 1.0)}, TypeError, "b2 must be a torch"),
        (lambda *_: {"adapter_ids": CHOSEN[:5]}, ValueError, "adapter_ids has 5"),
        (lambda *_: {"adapter_ids": CHOSEN.float()}, TypeError, "integer"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    lora = adapters()
    with pytest.raises(error, match=message):
        fused_experts(*CPU.routed(6), **{"lora": lora, "adapter_ids": CHOSEN} | change(*lora))
