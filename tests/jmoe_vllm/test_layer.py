"""vLLM's MoE layer on its own, with the options that no small model has."""

import contextlib
import functools
import itertools
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import jmoe
from jmoe.xla.backend import XlaTactic
from tests.jmoe_vllm import models
from tests.tuning.toys import table_for

pytestmark = pytest.mark.vllm

T, D, WIDTH, E, K = 4, 128, 64, 8, 2
_names = (f"test.{number}.experts" for number in itertools.count())


@pytest.fixture(scope="module")
def config(engine, tmp_path_factory):
    """The configuration of a running engine, whose process groups a layer needs."""
    from vllm.config import set_current_vllm_config

    models.write(folder := tmp_path_factory.mktemp("model"))
    with engine.started(folder) as llm, set_current_vllm_config(llm.llm_engine.vllm_config):
        yield llm.llm_engine.vllm_config


def build(**options):
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory

    sizes = {"num_experts": E, "top_k": K, "hidden_size": D, "intermediate_size": WIDTH}
    return FusedMoEFactory(**sizes | options, params_dtype=torch.bfloat16, prefix=next(_names))


def loaded(**options):
    torch.manual_seed(0)
    runner = build(**options)
    layer = runner.routed_experts
    for weight in layer.w13_weight, layer.w2_weight:
        weight.normal_(std=weight.shape[-1] ** -0.5)
    layer.quant_method.process_weights_after_loading(layer)
    runner.process_weights_after_loading()
    return runner, torch.randn(T, D).bfloat16(), torch.randn(T, E)


@contextlib.contextmanager
def one_pass(config, **options):
    from vllm.forward_context import set_forward_context

    with set_forward_context(None, config, num_tokens=T, **options):
        yield


def run(config, runner, x, logits):
    with one_pass(config):
        return runner._forward_impl(x, logits, None)


def expected(runner, x, weights, ids, activation=None):
    w1, w2 = (getattr(runner.routed_experts, f"{w}_weight").double()[ids] for w in ("w13", "w2"))
    hidden = (activation or gated(F.silu))(torch.einsum("tkfd,td->tkf", w1, x.double()))
    return torch.einsum("tk,tkdf,tkf->td", weights.double(), w2, hidden)


def softmax_choices(logits):
    best, ids = logits.topk(K)
    return best.softmax(-1), ids


def assert_close(found, wanted):
    assert (found - wanted).norm() / wanted.norm() < 1e-2


def gated(function):
    return lambda h: function(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1]


def swiglu(gate, up, limit, alpha=1.0, beta=0.0):
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + beta)


def gelu_tanh(h):
    return F.gelu(h, approximate="tanh")


ALL_CONSTANTS = {"swiglu_limit": 0.5, "swiglu_alpha": 2.0, "swiglu_beta": 0.5}
ACTIVATIONS = {
    "silu": ({"swiglu_limit": 0.5, "swiglu_alpha": 1.0}, lambda h: swiglu(*h.chunk(2, -1), 0.5)),
    "gelu": ({}, gated(F.gelu)),
    "gelu_tanh": ({}, gated(gelu_tanh)),
    "relu2": ({}, gated(lambda h: h.relu() ** 2)),
    "swigluoai": (ALL_CONSTANTS, lambda h: swiglu(h[..., ::2], h[..., 1::2], 0.5, 2, 0.5)),
    "swigluoai_uninterleave": (ALL_CONSTANTS, lambda h: swiglu(*h.chunk(2, -1), 0.5, 2, 0.5)),
    "swiglustep": (
        {"swiglu_limit": 0.5},
        lambda h: F.silu(h[..., :WIDTH]).clamp(max=0.5) * h[..., WIDTH:].clamp(-0.5, 0.5),
    ),
    "situ": (
        {"activation_situ_beta": 0.5, "activation_situ_linear_beta": 0.25},
        lambda h: (
            (2 * h[..., :WIDTH]).tanh() * h[..., :WIDTH].sigmoid() * (4 * h[..., WIDTH:]).tanh() / 8
        ),
    ),
    "silu_no_mul": ({}, F.silu),
    "gelu_no_mul": ({}, F.gelu),
    "gelu_tanh_no_mul": ({}, gelu_tanh),
    "relu2_no_mul": ({}, lambda h: h.relu() ** 2),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(config, name, monkeypatch):
    constants, function = ACTIVATIONS[name]
    if name.endswith("_no_mul"):  # vLLM 0.35 refuses these on a CPU.
        platform = types.SimpleNamespace(is_cuda_alike=lambda: True)
        monkeypatch.setattr(
            "vllm.model_executor.layers.fused_moe.config.current_platform", platform
        )
        constants = {"ckpt_names": ("up_proj", "down_proj", None)}
    runner, x, logits = loaded(activation=name, **constants)
    wanted = expected(runner, x, *softmax_choices(logits), function)
    assert_close(run(config, runner, x, logits), wanted)


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrtsoftplus"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_biased_routing(config, score, renormalize):
    bias = torch.linspace(0, 0.5, E)
    options = {"scoring_func": score, "renormalize": renormalize, "routed_scaling_factor": 1.5}
    runner, x, logits = loaded(e_score_correction_bias=bias, **options)
    assert runner.is_monolithic
    scores = {
        "softmax": logits.softmax(-1),
        "sigmoid": logits.sigmoid(),
        "sqrtsoftplus": F.softplus(logits).sqrt(),
    }[score]
    ids = (scores + bias).topk(K).indices
    weights = scores.gather(1, ids)
    weights = 1.5 * weights / (weights.sum(-1, keepdim=True) if renormalize else 1)
    assert_close(run(config, runner, x, logits), expected(runner, x, weights, ids))


def test_a_shared_expert_that_is_fused_into_the_routed_ones(config, monkeypatch):
    router = "vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router"
    choose = lambda gating_output, **_: softmax_choices(gating_output)  # noqa: E731
    monkeypatch.setattr(f"{router}.fused_topk_bias", choose)
    # vLLM would make a buffer on a GPU for a ROCm kernel.
    manager = "vllm.model_executor.layers.fused_moe.expert_map_manager.ExpertMapManager"
    monkeypatch.setattr(f"{manager}._init_aiter_shared_experts_topK_buffer", lambda _: None)
    options = {"n_shared_experts": 1, "fuse_shared_experts": True}
    runner, x, logits = loaded(e_score_correction_bias=torch.zeros(E), **options)
    weights, ids = softmax_choices(logits)
    wanted = expected(runner, x, F.pad(weights, (0, 1), value=1), F.pad(ids, (0, 1), value=E))
    assert_close(run(config, runner, x, logits), wanted)


def test_padding_goes_to_no_expert_and_each_pass_reads_it_anew(config):
    (first, x, logits), (second, *_) = loaded(), loaded()
    wanted, padding = expected(first, x, *softmax_choices(logits)), torch.zeros(T, dtype=torch.bool)
    with one_pass(config, is_padding=padding):
        for live in 1, 3:
            padding[:] = torch.arange(T) >= live
            for runner in first, second:
                found = runner._forward_impl(x, logits, None)
                assert_close(found[:live], wanted[:live])
                assert not found[live:].any()


def test_passes_with_and_without_padding_share_their_kernels(config):
    runner, x, logits = loaded()
    with mock.patch("jmoe_vllm.experts.start_warmup") as start_warmup:
        for padding in None, torch.zeros(T, dtype=torch.bool):
            with one_pass(config, is_padding=padding):
                runner._forward_impl(x, logits, None)
    start_warmup.assert_called_once()


def test_nothing_is_still_compiling_after_the_first_pass(config):
    """A kernel that was loaded in the background would spoil the capture of a CUDA graph."""
    waits = mock.Mock(), mock.Mock()
    with mock.patch("jmoe_vllm.experts.start_warmup", side_effect=waits):
        run(config, *loaded())
    assert [wait.call_count for wait in waits] == [1, 1]


def test_an_offloader_may_swap_the_parameters_between_calls(config):
    runner, x, logits = loaded()
    before, layer = run(config, runner, x, logits), runner.routed_experts
    layer.w2_weight = torch.nn.Parameter(2 * layer.w2_weight, requires_grad=False)
    assert torch.equal(run(config, runner, x, logits), 2 * before)


@pytest.mark.parametrize("invariant", [False, True])
def test_vllm_batch_invariant_is_passed_on(config, invariant, monkeypatch):
    runner, x, logits = loaded()
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", invariant, raising=False)
    monkeypatch.setattr("torch_bridge.ops.layer.LayerCall.run", lambda call: call.batch_invariant)
    assert run(config, runner, x, logits) is invariant


def test_a_table_in_the_tuned_folder_is_used(config, tmp_path, monkeypatch):
    runner, x, logits = loaded(intermediate_size=3 * WIDTH)  # No other test has compiled this.
    call = functools.partial(run, config, runner, x, logits)
    table_for(call, (), rows=3).save(tmp_path / "tuned.json")
    monkeypatch.setenv("JMOE_TUNED_CONFIG_FOLDER", str(tmp_path))
    [choice] = jmoe.explain(call)
    assert choice.tactic == XlaTactic(3)
    assert_close(call(), expected(runner, x, *softmax_choices(logits)))


def fp8_blocks(size):
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    return Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[size, size])


DECLINED = {
    "swiglu_limit=7.0 has no fixed meaning": lambda: {"activation": "gelu", "swiglu_limit": 7.0},
    "the model width 100 is no multiple of 8": lambda: {"hidden_size": 100},
    "fp8 blocks are [16, 16]": lambda: {"quant_config": fp8_blocks(16)},
    "a rank's expert width 96 cuts groups of 128": lambda: {
        "quant_config": fp8_blocks(128),
        "intermediate_size": 192,
        "tp_size": 2,
    },
}


@pytest.mark.parametrize("reason", DECLINED)
def test_the_reason_for_declining_is_reported(config, reason):
    from jmoe_vllm import hooks

    with contextlib.suppress(NotImplementedError, ValueError):  # Nor can vLLM run most on a CPU.
        build(**DECLINED[reason]())
    assert f"because {reason}" in hooks._report.take()
