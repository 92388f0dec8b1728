"""The real engine on a CPU, with the plug-in on, against transformers."""

import jax
import pytest
import torch
import transformers

from tests.jmoe_vllm import models
from tests.jmoe_vllm.schemes import SCHEMES

pytestmark = pytest.mark.vllm

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
W4A8 = "compressed-int4-fp8"
LAYER = "model.layers.[0].mlp.experts"


def served(format):
    return [f"jmoe runs 1 of 1 MoE layers; {LAYER} in {format}."]


def test_granite(engine):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    prompts = tokenizer(["The capital of France is", "one, two, three,"]).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    expected = [
        model.generate(torch.tensor([p]), max_new_tokens=4, do_sample=False)[0, len(p) :].tolist()
        for p in prompts
    ]
    del model
    with engine.started(GRANITE) as llm:
        layers = "model.layers.[0-23].block_sparse_moe.experts"
        assert llm.log == [f"jmoe runs 24 of 24 MoE layers; {layers} in bfloat16."]
        assert [list(output.token_ids) for output in engine.generate(llm, prompts, 4)] == expected


@pytest.mark.parametrize("dtype, width, held", [("bfloat16", 96, 96), ("float16", 100, 104)])
def test_plain_weights(engine, tmp_path, dtype, width, held):
    expected = models.continuations(models.write(tmp_path, width=width))
    with engine.started(tmp_path, dtype=dtype) as llm:
        assert llm.log == served(dtype)
        assert engine.method_of(llm).moe.intermediate_size_per_partition == held
        assert engine.method_of(llm).is_monolithic
        engine.check(llm, expected)


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name not in ("mxfp4", W4A8)])
def test_quantised_weights(engine, tmp_path, scheme, monkeypatch):
    if scheme == "compressed-int8-channel":  # vLLM loads this one only where Marlin can run.
        from vllm.model_executor.layers.fused_moe.oracle import int_wna16

        marlin = int_wna16.WNA16MoEBackend.MARLIN
        monkeypatch.setattr(int_wna16.WNA16MoEKernelOracle, "placeholder_backend", marlin)
    expected = models.continuations(models.write(tmp_path, scheme=scheme))
    with engine.started(tmp_path) as llm:
        assert llm.log == served(SCHEMES[scheme].format)
        assert engine.method_of(llm).format.w4a8 == scheme.endswith("4-fp8")
        engine.check(llm, expected, scheme)


def test_quantised_weights_that_meet_fp8_activations(engine, tmp_path, monkeypatch):
    """vLLM loads these only where one of its own kernels can run, and at widths of 256 or more."""
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_w4a8_fp8 as module,
    )

    monkeypatch.setattr(module, "select_w4a8_moe_backend", lambda config: (None, None))
    expected = models.continuations(models.write(tmp_path, scheme=W4A8, width=256))
    with engine.started(tmp_path) as llm:
        assert llm.log == served("int4") and engine.method_of(llm).format.w4a8
        engine.check(llm, expected, W4A8)


@pytest.mark.parametrize(
    "family, scheme, routes",
    [
        ("gpt_oss", None, True),
        ("gpt_oss", "mxfp4", True),
        ("llama4_text", None, False),
        ("glm4_moe", None, True),
    ],
)
def test_other_families(engine, tmp_path, family, scheme, routes):
    expected = models.continuations(models.write(tmp_path, family, scheme))
    with engine.started(tmp_path) as llm:
        assert llm.log[0].startswith("jmoe runs 1 of 1 ")
        assert engine.method_of(llm).is_monolithic == routes
        engine.check(llm, expected)


def test_two_adapters_and_none_in_one_batch(engine, tmp_path):
    expected, adapters = models.write_with_adapters(tmp_path, "gptq-int4")
    with engine.started(tmp_path, **models.LORA) as llm:
        assert llm.log[0].startswith("jmoe runs 1 of 1 ")
        engine.check(llm, expected, adapters=adapters)


@pytest.mark.parametrize("scheme", [None, "fp8-block"])
def test_rows_that_arrive_in_a_batch_for_each_expert(engine, tmp_path, scheme, monkeypatch):
    """vLLM's reference dispatcher gives the layout of the low-latency ones, in one process."""
    from vllm.model_executor.layers.fused_moe.prepare_finalize import batched

    dispatcher = batched.BatchedPrepareAndFinalize(4, models.EXPERTS, num_dispatchers=1, rank=0)
    monkeypatch.setattr("jmoe_vllm.method.maybe_make_prepare_finalize", lambda *_, **__: dispatcher)
    for module in "method", "routing":
        monkeypatch.setattr(f"jmoe_vllm.{module}.dispatches", lambda _: True)
    expected = models.continuations(models.write(tmp_path, scheme=scheme))
    with engine.started(tmp_path) as llm:
        experts = engine.method_of(llm).moe_kernel.fused_experts
        assert experts.activation_format().is_batched
        assert experts.quant_dtype == (scheme and torch.float8_e4m3fn)
        engine.check(llm, expected, scheme)


@pytest.mark.parametrize(
    "scheme, mode",
    [
        ("awq", "direct"),
        ("compressed-nvfp4", "layerwise"),
        ("gptq-int4", "layerwise"),
        ("compressed-nvfp4", "direct"),
        ("modelopt-fp8", "layerwise"),
    ],
)
def test_weights_are_reloaded_in_place(engine, tmp_path, scheme, mode, monkeypatch):
    monkeypatch.setattr("vllm.envs.VLLM_RELOAD_MODE", mode, raising=False)
    before, after = (
        models.continuations(models.write(tmp_path / str(seed), scheme=scheme, seed=seed), 1)
        for seed in (0, 1)
    )

    def addresses(model):
        return {name: tensor.data_ptr() for name, tensor in model.named_parameters()}

    with engine.started(tmp_path / "0") as llm:
        engine.check(llm, before, scheme)
        captured = llm.apply_model(addresses)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "1")})
        assert llm.apply_model(addresses) == captured
        engine.check(llm, after, scheme)


def test_nothing_compiles_after_the_first_step(engine, tmp_path):
    """On a GPU that step is vLLM's own, at start-up. No other test has experts of this width."""
    expected = models.continuations(models.write(tmp_path, width=192), 3)
    compiled = []

    def listen(event, *_, **__):
        compiled.extend([event] if "compile" in event else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    with engine.started(tmp_path, warm_up=True) as llm:
        engine.generate(llm, [[1]], 1)
        assert compiled
        compiled.clear()
        for count in 1, 2, 3:
            engine.check(llm, expected[:count])
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled


def test_a_declined_layer_keeps_the_method_that_vllm_chose(engine, tmp_path, monkeypatch):
    from jmoe_vllm.method import JmoeMethod

    # vLLM's CPU kernel cannot be prepared without its compiled ops.
    stock = "vllm.model_executor.layers.fused_moe.UnquantizedFusedMoEMethod"
    monkeypatch.setattr(f"{stock}.process_weights_after_loading", lambda *_: None)
    models.write(tmp_path)
    with engine.started(tmp_path, dtype="float32") as llm:
        reason = "the kernels take bfloat16 and float16, not torch.float32"
        assert llm.log == [f"jmoe runs 0 of 1 MoE layers; vLLM keeps {LAYER}, because {reason}."]
        method = engine.method_of(llm)
        assert not isinstance(method, JmoeMethod)
        assert method.unquantized_backend.name == "CPU"


def test_the_switch_is_in_the_key_of_the_compile_cache(engine, monkeypatch):
    from vllm import envs, plugins

    plugins.load_general_plugins()
    with_jmoe = envs.compile_factors()
    monkeypatch.delenv("JMOE_VLLM")
    assert envs.compile_factors() != with_jmoe
