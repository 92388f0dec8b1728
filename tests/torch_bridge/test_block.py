"""`moe_block`: the router's matmul, the routed experts and the shared ones."""

import functools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.torch_bridge import oracle
from tests.torch_bridge.oracle import CPU, HALF, HIDDEN, D, E, K, assert_close
from tests.torch_bridge.variants import adapters, merged_experts, quantized
from torch_bridge import moe_block


def tensors_of(place, tokens=9, count=1):
    """x, the router's weight and bias, w1, w2, and the shared experts' w1, w2 and gate."""
    wide = 2 * HIDDEN
    return [
        *(place.normal(tokens, D), place.normal(E, D, scale=D**-0.5), place.normal(E)),
        *place.weights(),
        place.normal(count, 2 * wide, D, scale=D**-0.5),
        place.normal(count, D, wide, scale=2 * wide**-0.5),
        place.normal(count, D, scale=D**-0.5),
    ]


def block(x, router, bias, w1, w2, up, down, gate, **options):
    options = {"router_bias": bias, "shared": (up, down), "shared_gate": gate} | options
    return moe_block(x, router, w1, w2, K, **options)


def shared_term(x, up, down, gate):
    ids = torch.arange(len(up), device=x.device).expand(len(x), -1)
    gates = torch.ones_like(ids) if gate is None else (x.float() @ gate.float().T).sigmoid()
    return oracle.experts(x, up, down, gates, ids)


def expected(x, router, bias, w1, w2, *shared):
    logits = x.float() @ router.float().T + bias.float()
    return oracle.moe(x, w1, w2, logits) + shared_term(x, *shared)


@pytest.mark.parametrize("invariant", [False, True], ids=["one-op", "in-steps"])
@pytest.mark.parametrize(("tokens", "count"), [(1, 1), (9, 2)])
def test_against_the_oracle_into_new_memory_and_in_place(place, tokens, count, invariant):
    x, *rest = tensors_of(place, tokens, count)
    y = block(x, *rest, batch_invariant=invariant)
    assert_close(y, expected(x, *rest), place.tolerance)
    assert block(x, *rest, batch_invariant=invariant, out=x) is x and torch.equal(x, y)


def test_gradients_reach_every_tensor(place):
    oracle.assert_same_gradients(block, expected, tensors_of(place), place.tolerance)


@pytest.mark.parametrize("trained", [False, True])
def test_deepseeks_router_with_padding_and_one_plain_shared_expert(place, trained):
    x, router, _, w1, w2, up, down, _ = tensors_of(place)
    bias, padding = place.normal(E, scale=0.2).float(), torch.arange(9, device=x.device) == 4
    scores = (x.float() @ router.float().T).sigmoid()
    groups = (scores + bias).view(9, 2, 3)
    best = groups.topk(2).values.sum(-1).argmax(-1, keepdim=True)
    ids = groups[torch.arange(9), best[:, 0]].topk(K).indices + 3 * best
    weights = 2.5 * scores.gather(1, ids) / scores.gather(1, ids).sum(1, keepdim=True)
    wanted = oracle.experts(x, w1, w2, weights, ids) + shared_term(x, up, down, None)

    x[4], router = torch.nan, router.float().requires_grad_(trained)
    options = {"num_expert_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
    options |= {"scoring_func": "sigmoid", "e_score_correction_bias": bias, "is_padding": padding}
    y = moe_block(x, router, w1, w2, K, shared=(up[0], down[0]), **options)
    assert_close(y, wanted * ~padding[:, None], place.tolerance)
    assert not y[4].any()
    assert not trained or torch.autograd.grad(y.sum(), router)[0].isfinite().all()


def test_routed_and_shared_experts_in_formats_of_their_own(place):
    x, router, bias, *_, gate = tensors_of(place)
    w1, w2, config, exact = quantized("mxfp4", place.device)
    up, down, shared_config, shared_exact = quantized("int4", place.device, (1, D, 2 * HIDDEN))
    configs = {"quant_config": config, "shared_quant_config": shared_config}
    y = block(x, router, bias, w1, w2, up, down, gate, **configs)
    assert_close(y, expected(x, router, bias, *exact, *shared_exact, gate), place.tolerance)


def test_adapters_reach_the_routed_experts_alone():
    (x, router, bias, w1, w2, *shared), lora = tensors_of(CPU), adapters()
    ids = torch.arange(9) % 4 - 1
    y = block(x, router, bias, w1, w2, *shared, lora=lora, adapter_ids=ids)
    routed = merged_experts(x, w1, w2, *oracle.top_k(x @ router.T + bias, K), lora, ids)
    assert_close(y, routed + shared_term(x, *shared), CPU.tolerance)


def test_with_batch_invariance_a_token_has_the_same_bits_alone_and_in_training(place):
    (x, *rest), run = tensors_of(place, 70), functools.partial(block, batch_invariant=True)
    assert torch.equal(run(x[-1:], *rest), run(x.requires_grad_(), *rest)[-1:])


def test_it_is_one_list_of_launches(launches):
    x, *rest = tensors_of(HALF)
    block(x, *rest, shared=(rest[2][:1], rest[3][:1]))
    assert len(launches) == len(["logits", "route_and_plan", "up", "down", "combine"])


@pytest.mark.parametrize("trained", [False, True])
def test_it_compiles_whole_and_counts_its_flops(trained):
    x, *rest = tensors_of(CPU)
    x.requires_grad_(trained)
    with FlopCounterMode(display=False) as counter:
        y = block(x, *rest)
    assert counter.get_total_flops() == 2 * 9 * D * (E + 1 + 3 * (K + 2) * HIDDEN)
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x, *rest), y)


def test_under_autocast_the_router_stays_in_float32():
    x, router, bias, *rest = tensors_of(CPU)
    with torch.autocast("cpu", torch.bfloat16):
        y = block(x, router, bias, *rest)
    narrow = [tensor.bfloat16() for tensor in rest[:-1]]
    assert torch.equal(y, block(x.bfloat16(), router, bias, *narrow, rest[-1]))


def test_no_tokens_give_no_rows():
    assert block(*tensors_of(CPU, 0)).shape == (0, D)


@pytest.mark.parametrize("invariant", [False, True], ids=["one-op", "in-steps"])
def test_bad_arguments_are_named(invariant):
    x, router, bias, w1, w2, up, down, gate = tensors_of(CPU)
    good = {"shared": (up, down), "batch_invariant": invariant}
    for weight, options, error, message in [
        (router.T, {}, ValueError, r"router_weight must have shape \[E, D\]"),
        (router[:-1], {}, ValueError, r"for 6 experts .* got \(5, 128\)"),
        (router, {"router_bias": bias[1:]}, ValueError, "router_bias must have shape"),
        (router, {"shared": (up, down, gate)}, TypeError, "Pass any gate as shared_gate"),
        (router, {"shared": (up, down[..., 8:])}, ValueError, "w2 has shape"),
        (router, {"shared": (up.half(), down)}, TypeError, "w1 is torch.float16"),
        (router, {"shared_gate": router}, ValueError, "shared_gate must have shape"),
        (router, {"shared": None, "shared_gate": gate}, ValueError, "need shared="),
        (router, {"scoring_func": "tanh"}, ValueError, "score must be one of"),
        (router.clone().requires_grad_(), {"out": x.clone()}, RuntimeError, "has no gradient"),
    ]:
        with pytest.raises(error, match=message):
            moe_block(x, weight, w1, w2, K, **good | options)


def test_an_expert_map_gives_the_sum_over_the_experts_that_are_held():
    x, router, _, w1, w2, *_ = tensors_of(CPU)
    held = torch.tensor([0, -1, 1, -1, 2, -1])
    y = moe_block(x, router, w1[::2].clone(), w2[::2].clone(), K, expert_map=held)
    weights, ids = oracle.top_k(x @ router.T, K)
    assert_close(y, oracle.experts(x, w1, w2, weights * (ids % 2 == 0), ids), CPU.tolerance)
