"""Quantised checkpoints against their own libraries' dequantisers."""

import functools
import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from compressed_tensors import quantization

import jmoe
from jmoe.checkpoint import read_config
from jmoe.checkpoint.quantisers import WEIGHT_KEYS
from jmoe.experts import check_experts, scheme_of
from tests.checkpoint import quantisers, tiny
from tests.layers import assert_close, on_cpu

X = np.random.default_rng(0).standard_normal((19, tiny.WIDTH), np.float32)
# More than one block of 128, and so far into the second that the scales' shape hides the halves.
WIDE = {
    "moe_intermediate_size": 224,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 1,
}
partial = functools.partial

# Each quantiser, the scheme that its w1 must load as, and how exact its dequantiser is.
EXPORTS = {
    "fp8 block": (quantisers.fp8_block, "fp8_block/g128/float32/halves", 1e-7),
    "fp8 block 64": (partial(quantisers.fp8_block, block=64), "fp8_block/g64/float32/halves", 1e-7),
    "fp8 block 32": (partial(quantisers.fp8_block, block=32), "fp8_block/g32/float32", 1e-7),
    "fp8 channel": (partial(quantisers.fp8, strategy="channel"), "fp8_channel/float32", 1e-7),
    "fp8 static": (
        partial(quantisers.fp8, strategy="tensor", static=True),
        "fp8_tensor/float32/halves/static",
        1e-7,
    ),
    "int4": (quantisers.int4, "int4/g32/float32", 1e-7),
    "int4 zeros": (partial(quantisers.int4, symmetric=False), "int4/g32/float32/zeros", 1e-7),
    "int8 channel zeros": (
        partial(quantisers.int4, num_bits=8, strategy="channel", group_size=None, symmetric=False),
        "int8/float32/zeros",
        1e-7,
    ),
    "int8 unpacked": (quantisers.w8a8, "int8/float32/signed", 1e-7),
    "int8 unpacked tensor zeros": (
        partial(quantisers.w8a8, strategy="tensor", symmetric=False),
        "int8/float32/zeros",
        1e-7,
    ),
    "gptq": (quantisers.gptq, "int4/g32/float16", 0),
    "gptq with Qwen's zeros": (partial(quantisers.gptq, zero=8), "int4/g32/float16", 0),
    "gptq zeros": (partial(quantisers.gptq, sym=False), "int4/g32/float16/zeros", 0),
    "gptq v2 int8": (
        partial(quantisers.gptq, bits=8, group_size=-1, sym=False, format="gptq_v2"),
        "int8/float16/zeros",
        0,
    ),
    "awq": (quantisers.awq, "int4/g32/float16/zeros", 0),
    "mxfp4": (quantisers.compressed_mxfp4, "mxfp4/g32/uint8", 0),
    # compressed-tensors rounds nvfp4 to bfloat16.
    "nvfp4": (quantisers.nvfp4, "nvfp4/g16/float8_e4m3fn/halves", 2**-8),
    "nvfp4 renamed": (quantisers.renamed_nvfp4, "nvfp4/g16/float8_e4m3fn/halves", 2**-8),
    "nvfp4 by ModelOpt": (quantisers.modelopt_nvfp4, "nvfp4/g16/float8_e4m3fn/halves", 1e-7),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    tiny.save(folder := tmp_path_factory.mktemp("deepseek"), family="deepseek_v3", changes=WIDE)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "deepseek")


@on_cpu
def dequantized(weights):
    return [jmoe.dequantize(weight, layout="out_in") for weight in weights]


def stacked(restored):
    """w1 and w2 from each expert's three matrices."""
    gate, up, down = (
        torch.stack(
            [restored[f"model.layers.1.mlp.experts.{e}.{part}_proj.weight"] for e in range(4)]
        )
        for part in ("gate", "up", "down")
    )
    return [torch.cat([gate, up], dim=1).float().numpy(), down.float().numpy()]


@pytest.mark.parametrize("name", EXPORTS)
def test_weights_stay_quantised_and_equal_the_librarys(folder, name):
    quantiser, scheme, tolerance = EXPORTS[name]
    restored = quantisers.export(folder, quantiser)
    layer = jmoe.load_layer(folder, 1)
    assert str(layer.experts.w1.scheme) == scheme
    expected = stacked(restored)
    assert_close(dequantized([layer.experts.w1, layer.experts.w2]), expected, tolerance)
    assert layer.shared.w1.scheme == layer.experts.w1.scheme
    check_experts(layer.experts, X)


@pytest.mark.parametrize(
    ("family", "changes", "quantiser", "tolerance"),
    [
        ("deepseek_v3", WIDE, quantisers.fp8_block, 6e-2),
        ("gpt_oss", {}, quantisers.gpt_oss_mxfp4, 1e-5),
        ("qwen3_moe", {"moe_intermediate_size": 64}, quantisers.gptq, 1e-5),
        ("qwen3_moe", {}, quantisers.w8a8, 1e-5),
    ],
    ids=["deepseek fp8", "gpt-oss mxfp4", "gptq", "w8a8"],
)
def test_a_layer_equals_transformers_dequantised_block(
    tmp_path, family, changes, quantiser, tolerance
):
    model = tiny.save(tmp_path, family=family, changes=changes)
    plain = safetensors.torch.load_file(tmp_path / "model.safetensors")
    restored = quantisers.export(tmp_path, quantiser)
    model = type(model).from_pretrained(None, config=model.config, state_dict=plain | restored)
    layer = jmoe.load_layer(tmp_path, 1)
    assert scheme_of(layer.experts.w1) and scheme_of(layer.experts.w2)
    assert_close(tiny.call(layer, X), tiny.output_of(tiny.blocks(model)[1], X), tolerance)


@pytest.mark.parametrize("name", ["gptq", "awq", "int8 unpacked"])
@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("interpret", marks=pytest.mark.slow),
        pytest.param("pallas", marks=pytest.mark.gpu),
    ],
)
def test_the_kernels_take_the_integer_exports(tmp_path, name, backend):
    """GPTQ's and AWQ's scales stay float16 beside bfloat16 tokens."""
    tiny.save(tmp_path, torch.bfloat16, "qwen3_moe", {"moe_intermediate_size": 128})
    quantisers.export(tmp_path, EXPORTS[name][0])
    layer, x = jmoe.load_layer(tmp_path, 1), jnp.asarray(X, jnp.bfloat16)
    expected = jmoe.reference.fused_moe(x, layer.logits(x), layer.experts, layer.router)
    assert_close(layer(x, backend=backend), expected, 1e-2)


def test_fp8_blocks_of_a_fused_weight_run_through_both_halves(tmp_path):
    tiny.save(tmp_path, family="deepseek_v3", changes=WIDE, save_original_format=False)
    restored = quantisers.export(tmp_path, quantisers.fp8_block)
    [w1] = dequantized([jmoe.load_layer(tmp_path, 1).experts.w1])
    assert_close(w1, restored["model.layers.1.mlp.experts.gate_up_proj"].numpy(), 1e-7)


def test_a_static_scale_is_the_largest_of_the_experts(folder):
    quantisers.export(folder, EXPORTS["fp8 static"][0])
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    scales = [tensors[f"model.layers.1.mlp.experts.{e}.down_proj.input_scale"] for e in range(4)]
    assert jmoe.load_layer(folder, 1).experts.w2.input_scale == max(scales).item()


def test_what_the_quantiser_left_alone_loads_plain(folder):
    quantisers.export(folder, quantisers.int4, spare="shared_experts")
    layer = jmoe.load_layer(folder, 1)
    assert scheme_of(layer.experts.w2) and not scheme_of(layer.shared.w2)
    assert not scheme_of(jmoe.load_layer(folder, 2).experts.w2)


def test_the_tensors_choose_among_several_schemes(folder):
    quantisers.export(folder, quantisers.int4)
    settings = settings_of(folder)
    own = settings["config_groups"]["group_0"]
    others = [{"group_size": 128}, {"num_bits": 8}, {"type": "float", "group_size": 16}]
    groups = {str(other): {"weights": own["weights"] | other} for other in others}
    tiny.edit_config(folder, quantization_config=settings | {"config_groups": groups | {"": own}})
    assert str(jmoe.load_layer(folder, 1).experts.w2.scheme) == "int4/g32/float32"


def test_modelopts_own_settings_file(folder):
    quantisers.export(folder, quantisers.renamed_nvfp4)
    expected = read_config(folder)
    tiny.edit_config(folder, quantization_config=...)
    with pytest.raises(ValueError, match=r"holds .*input_scale, .* nor any quantization_config"):
        jmoe.load_layer(folder, 1)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    assert read_config(folder) == expected


def test_fp4_experts_among_fp8_modules(folder):
    restored = quantisers.export(folder, quantisers.deepseek_fp4)
    # ModelOpt lists the layers whose experts it requantised, and the others keep their format.
    others = {"model.layers.2.mlp.experts": {"quant_algo": "NVFP4"}}
    change_settings(folder, fmt="float8_e4m3fn", moe_quant_algo="NVFP4", quantized_layers=others)
    layer = jmoe.load_layer(folder, 1)
    assert (layer.experts.w1.format, layer.shared.w1.format) == ("mxfp4", "fp8_block")
    assert_close(dequantized([layer.experts.w1, layer.experts.w2]), stacked(restored), 0)


def test_fused_fp8_weights_that_are_saved_inputs_first(tmp_path):
    """Qwen3-VL's are, and here w2 is square."""

    def inputs_first(name, weight):
        settings, saved, restored = quantisers.fp8_block(name, weight)
        return settings, {key: tensor.mT for key, tensor in saved.items()}, restored

    changes = {"moe_intermediate_size": tiny.WIDTH}
    tiny.save(tmp_path, family="qwen3_moe", changes=changes, save_original_format=False)
    restored = quantisers.export(tmp_path, inputs_first)
    experts = jmoe.load_layer(tmp_path, 1).experts
    expected = [restored[f"model.layers.1.mlp.experts.{n}_proj"] for n in ("gate_up", "down")]
    assert_close(dequantized([experts.w1, experts.w2]), [w.numpy() for w in expected], 1e-7)


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def change_settings(folder, **changes):
    tiny.edit_config(folder, quantization_config=settings_of(folder) | changes)


@pytest.mark.parametrize("target", ["Linear", "re:.*experts.*", "model.layers.1.mlp"])
def test_only_the_group_that_targets_a_module_speaks_for_it(folder, target):
    quantisers.export(folder, quantisers.int4)
    own = settings_of(folder)["config_groups"]["group_0"]
    mxfp8 = {
        "weights": own["weights"] | {"type": "float", "num_bits": 8},
        "format": "mxfp8-quantized",
    }
    attention = {"targets": ["re:.*self_attn.*"]}
    change_settings(
        folder, config_groups={"0": mxfp8 | attention, "1": own | {"targets": [target]}}
    )
    assert str(jmoe.load_layer(folder, 1).experts.w2.scheme) == "int4/g32/float32"
    change_settings(
        folder, config_groups={"0": own | attention, "1": mxfp8 | {"targets": [target]}}
    )
    with pytest.raises(ValueError, match="got 'mxfp8-quantized'"):
        jmoe.load_layer(folder, 1)
    assert not scheme_of(jmoe.load_layer(folder, 2).experts.w2)


def test_modelopts_mixed_precision(folder):
    def mixed(name, weight):
        if "shared" not in name:
            return quantisers.renamed_nvfp4(name, weight)
        return {}, *quantisers.fp8(name, weight, strategy="tensor", static=True)[1:]

    restored = quantisers.export(folder, mixed)
    layers = {
        "model.layers.1.self_attn.q_a_proj": {"quant_algo": "W4A8_AWQ"},
        "model.layers.1.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16},
    }
    shared = "model.layers.1.mlp.shared_experts.{}_proj".format
    layers |= {shared(part): {"quant_algo": "FP8"} for part in ("gate", "up", "down")}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    tiny.edit_config(folder, quantization_config=settings | {"quant_method": "modelopt"})
    layer = jmoe.load_layer(folder, 1)
    assert (layer.experts.w1.format, layer.shared.w1.format) == ("nvfp4", "fp8_tensor")
    assert_close(dequantized([layer.experts.w1, layer.experts.w2]), stacked(restored), 2**-8)

    other = {"model.layers.1.mlp.experts.2.down_proj": {"quant_algo": "FP8"}}
    change_settings(folder, quantized_layers=layers | other)
    with pytest.raises(ValueError, match=r"experts\.2\.down_proj in different formats"):
        jmoe.load_layer(folder, 1)


def test_gptqs_patterns_override_its_settings(folder):
    def mixed(name, weight):
        return quantisers.gptq(name, weight, bits=8 if "down" in name else 4)

    quantisers.export(folder, mixed, spare="shared_experts")
    dynamic = {"-:.*shared_experts.*": {}, "+:.*down_proj": {"bits": 8}, ".*attn.*": {"bits": 3}}
    change_settings(folder, bits=4, dynamic=dynamic, desc_act=True, static_groups=True)
    layer = jmoe.load_layer(folder, 1)
    assert (layer.experts.w1.format, layer.experts.w2.format) == ("int4", "int8")


@pytest.mark.parametrize("name", ["int8 unpacked", "fp8 static"])
def test_a_quantised_router_is_widened(folder, name):
    quantiser, _, _ = EXPORTS[name]
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    name = "model.layers.1.mlp.gate.weight"
    settings, saved, restored = quantiser(name, tensors[name])
    safetensors.torch.save_file(tensors | saved, folder / "model.safetensors")
    tiny.edit_config(folder, quantization_config=settings)
    assert_close(jmoe.load_layer(folder, 1).router_weight, restored.numpy(), 1e-7)


@pytest.mark.parametrize(
    ("quantiser", "end", "tensor", "message"),
    [
        (quantisers.int4, "weight_g_idx", torch.arange, "g_idx, which asks for activation reord"),
        (quantisers.gptq, "g_idx", lambda n: torch.arange(n) % 4, "asks for activation reordering"),
        (quantisers.gptq, "pre_scale", torch.ones, r"holds .*pre_scale, for which neither"),
        (partial(quantisers.gptq, zero=5), "g_idx", None, "other zero points than sym=true"),
    ],
)
def test_a_tensor_that_would_change_the_meaning_is_refused(folder, quantiser, end, tensor, message):
    def with_tensor(name, weight):
        settings, saved, restored = quantiser(name, weight)
        more = {name.removesuffix("weight") + end: tensor(weight.shape[1])} if tensor else {}
        return settings, saved | more, restored

    quantisers.export(folder, with_tensor)
    with pytest.raises(ValueError, match=message):
        jmoe.load_layer(folder, 1)


def test_experts_of_which_only_some_are_quantised(folder):
    quantisers.export(folder, quantisers.gptq, spare="experts.2.")
    with pytest.raises(ValueError, match=r"experts\.2\.gate_proj\.weight plain in one weight"):
        jmoe.load_layer(folder, 1)


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}}


GPTQ, AWQ = {"quant_method": "gptq", "bits": 4}, {"quant_method": "awq"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


@pytest.fixture(scope="module")
def quantised(original, tmp_path_factory):
    folder = shutil.copytree(original, tmp_path_factory.mktemp("int4") / "deepseek")
    quantisers.export(folder, quantisers.int4)
    return folder


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method must be one of .*, got 'bitsandbytes'"),
        (GPTQ | {"desc_act": True}, "desc_act asks for activation reordering"),
        (GPTQ | {"bits": 3}, "bits must be 4 or 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "got 'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype must be 'int32'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation asks for rotated activations"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter asks for a low-rank correction"),
        (GPTQ | {"dynamic": {"(": {}}}, "no regular expression"),
        (GPTQ, r"a quantised layout of .*weight_packed"),
        (AWQ | {"version": "GEMV"}, "version must be one of gemm, got 'GEMV'"),
        (AWQ | {"zero_point": False}, "zero_point must be True"),
        (NVFP4 | {"quant_algo": "NVFP4_AWQ"}, "got 'NVFP4_AWQ'"),
        (NVFP4 | {"group_size": 32}, "group_size must be 16"),
        (NVFP4 | {"pre_quant_scale": True}, "pre_quant_scale asks for"),
        ({"quant_method": "fp8", "weight_block_size": [64, 128]}, r"must be \[128, 128\]"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt must be one of e4m3"),
        ({"quant_method": "fp8", "scale_fmt": "ue5m3"}, "scale_fmt must be one of"),
        ({"quant_method": "fp8", "expert_dtype": "fp6"}, "expert_dtype must be one of"),
        (compressed(num_bits=3), "num_bits must be 4 or 8"),
        (compressed(type="codebook"), "got 'codebook'"),
        (compressed(num_bits=4, strategy="group", group_size=96), "group_size must be one of"),
        (compressed(actorder="group"), "actorder asks for activation reordering"),
        (compressed(sub_block_structure=[1, 8]), "sub_block_structure asks for"),
        (compressed(dynamic=True), "dynamic asks for"),
        (compressed(strategy="channel") | {"format": "marlin-24"}, "got 'marlin-24'"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"moe_sparsity_config": {"method": "prune"}}, "pruned"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "rotates"),
    ],
)
def test_other_quantisations_are_refused_by_name(quantised, settings, message):
    tiny.edit_config(quantised, quantization_config=settings)
    with pytest.raises(ValueError, match=message) as raised:
        jmoe.load_layer(quantised, 1)
    assert "same model" not in str(raised.value)


def test_compressed_tensors_has_no_key_that_is_unaccounted_for():
    """A key that is new to `QuantizationArgs` is refused if it is set, so it must start unset."""
    defaults = quantization.QuantizationArgs().model_dump()
    assert not any(value for name, value in defaults.items() if name not in WEIGHT_KEYS)
    read = {"config_groups", "quant_method", "format", "moe_sparsity_config"}
    harmless = {"kv_cache_scheme", "quantization_status", "global_compression_ratio", "ignore"}
    assert quantization.QuantizationConfig.model_fields.keys() <= read | harmless
    scheme = {"targets", "weights", "input_activations", "output_activations", "format"}
    assert quantization.QuantizationScheme.model_fields.keys() <= scheme


def test_fp8_activations_come_only_when_the_user_asks(folder, original):
    with pytest.raises(ValueError, match="are not quantised"):
        jmoe.load_layer(original, 1, activations="fp8")
    quantisers.export(folder, quantisers.int4)
    plain, asked = (jmoe.load_layer(folder, 1, activations=a).experts for a in (None, "fp8"))
    assert [w.activations for e in (plain, asked) for w in (e.w1, e.w2)] == [
        None,
        None,
        "fp8",
        "fp8",
    ]
