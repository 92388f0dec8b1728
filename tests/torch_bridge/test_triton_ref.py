"""What the Triton reference does beyond agreeing with the oracle: see the parity tests."""

import enum
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st
from triton.backends.compiler import GPUTarget

from tests.torch_bridge.variants import quantized
from torch_bridge import triton_ref
from torch_bridge.triton_ref import configs, kernels, layer
from torch_bridge.triton_ref.projection import to_fp8
from torch_bridge.triton_ref.quant_config import read_config

TILES = {"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 16, "BLOCK_SIZE_K": 16, "GROUP_SIZE_M": 3}


@pytest.fixture
def arguments():
    torch.manual_seed(0)
    return {
        "hidden_states": torch.randn(5, 24),
        "w1": torch.randn(4, 80, 24) / 5,
        "w2": torch.randn(4, 24, 40) / 6,
        "topk_weights": torch.rand(5, 2),
        "topk_ids": torch.randint(4, (5, 2)),
    }


@pytest.fixture
def config_file(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path))
    return tmp_path / "E=4,N=40,device_name=CPU,dtype=float32.json"


def test_it_imports_no_jax():
    code = "import sys; from torch_bridge import triton_ref; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


@given(st.lists(st.integers(0, 5), min_size=1, max_size=70))
def test_alignment_puts_each_pair_in_one_block_of_its_expert(experts):
    block_pairs, block_experts = layer.align(torch.tensor(experts), 5, 16)
    dealt = [
        (expert, pair)
        for expert, pairs in zip(block_experts.tolist(), block_pairs.tolist(), strict=True)
        for pair in pairs
        if expert < 5 and pair >= 0
    ]
    assert dealt == sorted((expert, pair) for pair, expert in enumerate(experts) if expert < 5)


def test_no_tokens(arguments):
    empty = {name: arguments[name][:0] for name in ("hidden_states", "topk_weights", "topk_ids")}
    assert triton_ref.fused_experts(**arguments | empty).shape == (0, 24)


def test_ids_never_narrow_into_range_and_their_weights_are_not_read(arguments):
    ids = torch.tensor([[2**32 + 1, -(2**32)]] * 5)
    dead = {"topk_ids": ids, "topk_weights": torch.full((5, 2), torch.nan)}
    assert not triton_ref.fused_experts(**arguments | dead).any()


def test_strides_id_dtypes_and_enums_change_nothing(arguments):
    strided = {name: tensor.mT.contiguous().mT for name, tensor in arguments.items()}
    strided["topk_ids"] = strided["topk_ids"].to(torch.uint32)
    activation = enum.Enum("MoEActivation", {"GELU": "gelu"}).GELU
    actual = triton_ref.fused_experts(**strided, activation=activation)
    assert torch.equal(actual, triton_ref.fused_experts(**arguments, activation="gelu"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "situ"}, "activation must be one of"),
        ({"activation": "silu_no_mul"}, r"w1 must have shape \(4, 40, 24\)"),
        ({"w2": torch.zeros(4, 40, 24)}, "w2 must have shape"),
        ({"hidden_states": torch.zeros(1, 5, 24)}, r"hidden_states \[T, D\]"),
        ({"hidden_states": torch.zeros(5, 24).half()}, "must share one dtype"),
        ({"topk_ids": torch.zeros(5, 2)}, "must hold integers"),
        ({"topk_weights": torch.zeros(5, 2, device="meta")}, "on cpu, but topk_weights is on meta"),
        ({"global_num_experts": 8}, "Pass an expert_map"),
        ({"quant_config": SimpleNamespace(w1_bias=None, use_int8_w8a8=True)}, "no use_int8_w8a8"),
        ({"quant_config": SimpleNamespace(w1_bias=None, use_fp8_w8a8=True)}, "w1 must be torch.fl"),
        ({"quant_config": SimpleNamespace(w1_scale=torch.ones(4))}, "has scales, but neither"),
        ({"adapter_ids": torch.zeros(5).int()}, "without lora"),
        ({"lora": (torch.ones(1, 4, 2, 24), None, None, None)}, "a1 and b1 must both"),
        ({"lora": (None, None, *torch.ones(2, 1, 4, 2, 40))}, r"b2 must .* \(1, 4, 24, 2\)"),
        ({"quant_config": {"w1_bias": None}}, "got a dict"),
    ],
)
def test_bad_arguments_are_named(arguments, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        triton_ref.fused_experts(**arguments | change)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_nearest_tuned_config_is_used(arguments, config_file, encoding):
    expected = triton_ref.fused_experts(**arguments)
    table = {"triton_version": "3.6.0", "1": TILES | {"GROUP_SIZE_M": 1}, "8": TILES}
    config_file.write_text(json.dumps(table, indent=2), encoding, newline="\r\n")
    down = {"64": TILES | {"BLOCK_SIZE_M": 16, "SPLIT_K": 1}}
    config_file.with_stem(f"{config_file.stem}_down").write_text(json.dumps(down))

    _, down = read_config(None, arguments["w1"], arguments["w2"])
    up_config, down_config = configs.find(down, 5)
    assert up_config.items() >= TILES.items()
    assert down_config["BLOCK_SIZE_M"] == 16
    assert configs.find(down, 4)[0]["GROUP_SIZE_M"] == 1
    assert (triton_ref.fused_experts(**arguments) - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Expecting value"),
        ("[]", "a list"),
        pytest.param("[" * 10**5, "recursion depth", id="deep"),
        pytest.param(json.dumps({"1": TILES | {"num_stages": 10**400}}), "to 2.30", id="huge"),
        ("{}", "no entries"),
        ('{"1": {"BLOCK_SIZE_M": 16}}', "lacks one of"),
        (json.dumps({"1": TILES | {"BLOCK_SIZE_N": 48}}), "BLOCK_SIZE_N for 1 is 48"),
    ],
)
def test_a_broken_config_file_is_named(arguments, config_file, text, message):
    config_file.write_text(text)
    with pytest.raises(ValueError, match=f"float32.json should map.*{message}"):
        triton_ref.fused_experts(**arguments)


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        ("fp8_block", "E=6,N=192,device_name=CPU,dtype=fp8_w8a8,block_shape=[128,128]"),
        ("fp8_channel", "E=6,N=192,device_name=CPU,dtype=fp8_w8a8"),
        ("int4", "E=6,N=192,device_name=CPU,dtype=int4_w4a16"),
    ],
)
def test_config_files_are_named_for_the_format(variant, name):
    w1, w2, config, _ = quantized(variant)
    assert configs.file_stem(read_config(config, w1, w2)[1]) == name


@pytest.mark.parametrize("variant", ["fp8_channel", "fp8_block", "int4"])
def test_scales_of_the_wrong_shape_are_named(variant):
    w1, w2, config, _ = quantized(variant)
    config.w2_scale = config.w2_scale[1:]
    with pytest.raises(ValueError, match=r"w2_scale must have shape \(6,"):
        read_config(config, w1, w2)


def test_fp8_saturates_and_keeps_zeros():
    w1, w2, config, _ = quantized("fp8_tensor, static")
    config.a1_scale = torch.ones(())
    up, _ = read_config(config, w1, w2)
    rows = torch.tensor([[448.0, 464, 465, 1000, -1000], [0, 0, 0, 0, 0]])
    assert to_fp8(rows, up)[0].float().tolist() == [[448] * 4 + [-448], [0] * 5]
    assert to_fp8(rows, up._replace(input_scale=None))[0][1].float().tolist() == [0] * 5


@pytest.mark.parametrize("variant", [None, "fp8_block", "int4, zero points"])
def test_the_launched_kernels_compile_for_hopper(arguments, monkeypatch, variant):
    """The interpreter accepts code that the compiler refuses."""
    names = {torch.float16: "*fp16", torch.float32: "*fp32", torch.int64: "*i64"}
    names |= {torch.float8_e4m3fn: "*fp8e4nv", torch.uint8: "*u8"}
    machine_code = []

    def compile_instead(kernel, grid, *args, **options):
        function, signature, constants = kernel.compiled, {}, {}
        values = dict(zip(function.arg_names, args, strict=False)) | options
        for parameter in function.params:
            name, value = parameter.name, values[parameter.name]
            if parameter.is_constexpr or value is None:
                signature[name], constants[name] = "constexpr", value
            else:
                signature[name] = names[value.dtype] if torch.is_tensor(value) else "i32"
        source = triton.compiler.ASTSource(function, signature, constants)
        machine_code.append(triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"])

    monkeypatch.setattr(kernels.Kernel, "__call__", compile_instead)
    halves = {name: arguments[name].half() for name in ("hidden_states", "w1", "w2")}
    arguments |= halves | {"quant_config": SimpleNamespace(w2_bias=torch.zeros(4, 24).half())}
    if variant:
        w1, w2, config, _ = quantized(variant, sizes=(4, 24, 40))
        arguments |= {"w1": w1, "w2": w2, "quant_config": config}
    monkeypatch.setattr(kernels, "is_interpreted", lambda tensor: False)
    triton_ref.fused_experts(**arguments, apply_router_weight_on_input=True)
    assert len(machine_code) == 5 and all(machine_code)
