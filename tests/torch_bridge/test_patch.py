"""`patch`, against what transformers and PEFT compute by themselves."""

import pickle

import pytest
import torch
import transformers
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

from tests.torch_bridge import oracle
from tests.torch_bridge.models import (
    EXPERTS,
    FP4,
    TOKENS,
    fp8_experts,
    fp8_models,
    jmoe_ops,
    logits,
    mxfp4_models,
    rounded,
    small_model,
    with_adapter,
)
from tests.torch_bridge.oracle import CPU, K, assert_close, placed
from torch_bridge import patch, warmup
from torch_bridge.hf import storage
from torch_bridge.ops import order
from torch_bridge.runtime import bucket

KINDS = ["fp8", "mxfp4", "int4"]

pytestmark = pytest.mark.filterwarnings("ignore:Unsupported layer type")  # PEFT's, for any experts.


def test_it_quantises_in_place():
    model, format = small_model("qwen3_moe", "eager"), "nvfp4"
    exact = rounded(model, format)
    plain = exact.get_submodule(EXPERTS)
    assert patch(model, format).changed == {EXPERTS: f"quantised to {format}"}
    stored = model.get_submodule(EXPERTS).state_dict().values()
    assert sum(t.nbytes for t in stored) < sum(p.nbytes for p in plain.parameters()) / 6
    assert_close(logits(model), logits(exact), 1e-5)

    duplicate = pickle.loads(pickle.dumps(model)).double().float()  # A cast must spare the scales.
    model.get_submodule(EXPERTS).down_proj.zero_()
    assert_close(logits(duplicate), logits(exact), 1e-5)
    assert "not quantised again to int8" in patch(model, "int8").skipped[EXPERTS]


@pytest.mark.parametrize("prepared", [True, False])
def test_a_state_loads_in_either_order_of_codes(prepared):
    saved, model = small_model("qwen3_moe", "eager"), small_model("qwen3_moe", "eager")
    patch(saved, "mxfp4"), patch(model, "mxfp4")
    state, module = saved.state_dict(), saved.get_submodule(EXPERTS)
    if not prepared:  # As release 6cdd92b saved it.
        for name, weight in zip(("gate_up_proj", "down_proj"), storage.load(module), strict=True):
            state[f"{EXPERTS}.{name}"] = order.restored(weight).values.flatten(1)
            del state[f"{EXPERTS}.{name}_prepared"]
    model.get_submodule(EXPERTS).down_proj.zero_()
    model.load_state_dict(state)
    assert torch.equal(logits(model), logits(saved))


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("fp8_block, halves apart", {"block": (128, 128), "limit": 1.0}),
        ("fp8_block, of 64", {"block": (64, 64)}),
        ("fp8_tensor", {"activation_scheme": "static"}),
        # transformers 5.17 reads neither of these settings, and later releases do.
        ("fp8_tensor", {"settings": {"mlp_gate_softcap": 0.5, "mlp_up_softcap": 1.0}}),
        ("mxfp4", {**FP4, "limit": 0.5, "settings": {"limit_after_act": True}}),
        ("mxfp4", {**FP4, "limit": 1.0, "alpha": 1.5}),
    ],
)
def test_the_experts_of_an_fp8_model(variant, options):
    module, exact = fp8_experts(variant, **options)
    [text] = patch(module).changed.values()
    assert variant.partition(",")[0] in text and ("static" in text) == (
        "activation_scheme" in options
    )
    x, _, _, weights, ids = CPU.routed(8)
    expected = oracle.experts(x, *exact, weights, ids, between=module._apply_gate)
    assert_close(module(x, ids, weights), expected, 1e-5 if variant == "mxfp4" else 6e-2)


def test_mxfp4_experts_that_are_skipped_are_left_whole(monkeypatch):
    model, _ = mxfp4_models(monkeypatch)
    module = model.get_submodule(EXPERTS)
    module.has_pre_norm = True
    assert "has_pre_norm" in patch(model).skipped[EXPERTS]
    assert type(module).__name__ == "Mxfp4GptOssExperts" and module.down_proj_precision_config


def test_dequantised_mxfp4_is_quantised_again_without_loss(monkeypatch):
    _, model = mxfp4_models(monkeypatch)
    expected = logits(model)
    patch(model, "mxfp4")
    assert_close(logits(model), expected, 1e-5)


@pytest.mark.parametrize("format", [None, "int8"])
@pytest.mark.parametrize("name", ["llama4_text", "longcat_flash"])
def test_families_without_the_hook(name, format):
    model = small_model(name, "eager")
    expected, report = logits(rounded(model, format) if format else model), patch(model, format)
    assert len(report.changed) == 1 and not report.skipped
    with jmoe_ops() as ops:
        assert_close(logits(model), expected, 1e-5)
    assert len(ops) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("place", "kind"), placed(KINDS, on_cpu=KINDS))
def test_a_whole_quantised_model_runs_and_trains(place, kind, monkeypatch):
    """It has one layer, so that the patched and the dequantised model route alike in bfloat16."""
    if kind == "int4":
        model = small_model("qwen3_moe", "eager").to(*place)
        plain = rounded(model, "int4", 64)
        report = patch(model, "int4", group=64)
    else:
        model, plain = fp8_models(place) if kind == "fp8" else mxfp4_models(monkeypatch, place)
        report = patch(model)
    assert kind in report.changed[EXPERTS]
    if place.device == "cuda":  # Only the kernels may serve it.
        monkeypatch.setattr(bucket, "Jitted", None)
    tolerance = 6e-2 if kind == "fp8" else 3 * place.tolerance
    assert_close(logits(model), logits(plain), tolerance)

    plain, model = (with_adapter(m, r=16, init_lora_weights=False) for m in (plain, model))
    adapter = {name: p for name, p in plain.named_parameters() if p.requires_grad}
    model.load_state_dict(adapter, strict=False)
    for side in model, plain:
        side(TOKENS.to(place.device)).logits.float().square().sum().backward()
    assert len(adapter) == 4
    for name, parameter in adapter.items():
        assert_close(model.get_parameter(name).grad, parameter.grad, 2 * tolerance)


@torch.no_grad()
def test_a_quantised_model_compiles_without_a_break():
    model = small_model("qwen3_moe", "eager")
    patch(model, "int8")
    block = with_adapter(model, init_lora_weights=False).base_model.model.model.layers[0].mlp
    torch.compiler.reset()
    x = CPU.normal(1, 8, oracle.D)
    assert torch.equal(torch.compile(block, fullgraph=True, backend="eager")(x), block(x))


@pytest.mark.parametrize("training", [False, True])
def test_warmup_takes_a_model(training, compiled):
    model = small_model("qwen3_moe", "eager")
    patch(model)
    model.train(training).lm_head.weight.grad = earlier = torch.ones_like(model.lm_head.weight)
    warmup(model, 2)
    assert [p.grad for p in model.parameters() if p.grad is not None] == [earlier]
    assert earlier.eq(1).all() and len(compiled) == 2 * (1 + training)
    with torch.set_grad_enabled(training):
        out = model(TOKENS[:1, :2]).logits
    if training:
        out.sum().backward()
    assert len(compiled) == 2 * (1 + training)


def test_what_is_left_alone_is_reported():
    hooked, offloaded, replaced = (
        small_model("qwen3_moe").get_submodule(EXPERTS) for _ in range(3)
    )
    replaced.forward = lambda x, *routing: x
    hooked.act_fn.register_forward_hook(lambda *_: None)
    config = transformers.Llama4TextConfig(hidden_size=8, intermediate_size=8, num_local_experts=K)
    modules = {
        "activation": hooked,
        "offloaded": offloaded.to("meta"),
        "block": Llama4TextExperts(config),
        "replaced": replaced,
        "blocks": fp8_experts("fp8_block", (64, 128))[0],
    }
    report = patch(torch.nn.ModuleDict(modules), "int4")
    assert not report.changed and report.skipped.keys() == modules.keys()
    assert all(word in report.skipped[word] for word in modules)
    assert [name for name, module in modules.items() if "forward" in vars(module)] == ["replaced"]
    assert "Skipped blocks: its fp8 blocks are (64, 128)" in str(report)
    assert str(patch(torch.nn.Linear(1, 1))) == "The model has no experts."


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int3"}, "format must be one of"),
        ({"group": 32}, "without a format"),
        ({"format": "mxfp4", "group": 64}, "groups of 32"),
    ],
)
def test_bad_options_change_nothing(options, message):
    module = small_model("qwen3_moe").get_submodule(EXPERTS)
    with pytest.raises(ValueError, match=message):
        patch(module, **options)
    assert "forward" not in vars(module) and module.down_proj.is_floating_point()


@pytest.mark.hub
def test_granite_in_four_bits_knows_the_capital_of_france():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    before = model.get_memory_footprint()
    assert list(patch(model, "int4").changed.values()) == ["quantised to int4"] * 24
    assert model.get_memory_footprint() < 0.35 * before
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    assert "Paris" in tokenizer.decode(answer[0, prompt["input_ids"].shape[1] :])
