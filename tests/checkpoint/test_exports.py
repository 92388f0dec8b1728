"""Quantised checkpoints against their own libraries' dequantisers."""

import functools
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import jmoe
from jmoe.checkpoint import read_config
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
    ],
    ids=["deepseek fp8", "gpt-oss mxfp4"],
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
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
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


def test_a_tensor_that_would_change_the_meaning_is_refused(folder):
    def with_column_order(name, weight):
        settings, saved, restored = quantisers.int4(name, weight)
        return settings, saved | {f"{name}_g_idx": torch.arange(weight.shape[1])}, restored

    quantisers.export(folder, with_column_order)
    with pytest.raises(ValueError, match=r"holds .*weight_g_idx"):
        jmoe.load_layer(folder, 1)


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quant_method must be one of .*, got 'gptq'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "got 'NVFP4_AWQ'"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"must be \[128, 128\]"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt must be 'e4m3'"),
        (compressed(num_bits=3), "num_bits must be 4 or 8"),
        (compressed(num_bits=4, strategy="group", group_size=96), "group_size must be one of"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "rotates"),
    ],
)
def test_other_quantisations_are_refused_by_name(folder, settings, message):
    tiny.edit_config(folder, quantization_config=settings)
    with pytest.raises(ValueError, match=message):
        jmoe.load_layer(folder, 1)
