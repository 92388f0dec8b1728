"""vLLM's `quant_config`: jmoe, Triton and the oracle on the same quantised weights."""

from types import SimpleNamespace

import pytest
import torch

from tests.torch_bridge import oracle
from tests.torch_bridge.oracle import CPU, GPU, D, E, K, assert_close, placed
from tests.torch_bridge.variants import VARIANTS, quantized
from torch_bridge import fused_experts, fused_moe, triton_ref

FP8 = torch.float8_e4m3fn
ON_CPU = (
    *("fp8_tensor, static", "fp8_channel", "fp8_block, halves apart", "fp8_block, of 32"),
    *("int8, zero points", "int4, zero points", "mxfp4", "nvfp4"),
)


def bound(variant, place):
    return 6e-2 if variant.startswith("fp8") else place.tolerance


@pytest.mark.parametrize(("place", "variant"), placed(VARIANTS, ON_CPU))
def test_parity(place, variant):
    x, _, _, weights, ids = place.routed(5)
    w1, w2, config, exact = quantized(variant, place.device)
    ids = ids % 2 + 3  # Triton's interpreter takes its time over each expert.
    out = fused_experts(x, w1, w2, weights, ids, quant_config=config)
    assert (out.dtype, out.device.type) == (place.dtype, place.device)
    expected = oracle.experts(x, *exact, weights, ids)
    assert_close(out, expected, bound(variant, place))
    if variant.startswith(("fp8", "int4")):
        triton = triton_ref.fused_experts(x, w1, w2, weights, ids, quant_config=config)
        assert_close(triton, expected, bound(variant, place))
        # In float32 the two round the activations alike, but for a rare tie.
        assert_close(out, triton, 2e-3 if place is CPU else bound(variant, place))


@pytest.mark.parametrize(("place", "variant"), placed(["fp8_block", "mxfp4"], ["fp8_block"]))
def test_gradients_of_the_tokens_the_logits_and_a_bias(place, variant):
    w1, w2, config, exact = quantized(variant, place.device)
    w1.requires_grad_(w1.is_floating_point())  # As an fp8 parameter does by default.

    def layer(x, logits, bias):
        config.w2_bias = bias
        return fused_moe(x, w1, w2, logits, K, quant_config=config)

    def expected(x, logits, bias):
        return oracle.experts(x, *exact, *oracle.top_k(logits, K), bias2=bias)

    tensors = place.normal(5, D), place.logits(5), place.normal(E, D)
    oracle.assert_same_gradients(layer, expected, tensors, bound(variant, place))


class Config(SimpleNamespace):
    """What vLLM's own object answers where nothing is set."""

    def __getattr__(self, name):
        return False if name.startswith(("use_", "per_")) else None


def test_other_spellings_give_the_same_bits():
    x, _, _, *routing = CPU.routed(5)
    w1, w2, config, _ = quantized("mxfp4")
    scales = {n: getattr(config, n).view(torch.float8_e8m0fnu) for n in ("w1_scale", "w2_scale")}
    other = Config(weight_quant_dtype="mxfp4", ocp_mx_scheme="w_mxfp4", **scales)
    packed = [w.view(torch.float4_e2m1fn_x2) for w in (w1, w2)]
    expected = fused_experts(x, w1, w2, *routing, quant_config=config)
    assert torch.equal(fused_experts(x, *packed, *routing, quant_config=other), expected)


def test_it_compiles_and_follows_autocast(place):
    x, _, _, logits = place.layer(5)
    w1, w2, config, exact = quantized("int4", place.device)

    def layer(x):
        with torch.autocast(place.device, torch.bfloat16):
            return fused_moe(x, w1, w2, logits, K, quant_config=config)

    torch.compiler.reset()
    out = torch.compile(layer, fullgraph=True, backend="aot_eager")(x.float())
    assert out.dtype == torch.bfloat16 and torch.equal(out, layer(x.float()))
    assert_close(out, oracle.moe(x, *exact, logits), 1e-2)


def test_no_tokens():
    x, _, _, logits = CPU.layer(0)
    w1, w2, config, _ = quantized("nvfp4")
    assert fused_moe(x, w1, w2, logits, K, quant_config=config).shape == (0, D)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["fp8_block", "int4", "mxfp4"])
def test_a_graph_reads_new_tokens_and_scales(variant):
    x, _, _, logits = GPU.layer(5)
    w1, w2, config, _ = quantized(variant, "cuda")
    graph = torch.cuda.CUDAGraph()
    fused_moe(x, w1, w2, logits, K, quant_config=config)
    with torch.cuda.graph(graph):
        out = fused_moe(x, w1, w2, logits, K, quant_config=config)
    x.normal_()
    config.w2_scale.copy_(config.w2_scale.flip(0))
    graph.replay()
    assert torch.equal(out, fused_moe(x, w1, w2, logits, K, quant_config=config))


@pytest.mark.parametrize(
    ("variant", "change", "error", "message"),
    [
        ("int8", {"use_int8_w8a8": True}, ValueError, "use_int8_w8a8 is set"),
        ("nvfp4", {"quant_dtype": "nvfp4"}, ValueError, "16-bit activations.*quant_dtype=nvfp4"),
        ("mxfp4", {"ocp_mx_scheme": "w_mxfp4_a_fp8"}, ValueError, "w_mxfp4_a_fp8"),
        ("int4", {"use_fp8_w8a8": True}, ValueError, "exactly one of"),
        ("int4", {"use_int4_w4a16": False}, ValueError, "exactly one of"),
        ("int4", {"block_shape": [0, 32]}, ValueError, r"w1_scale must have shape \(6, 384, 4\)"),
        ("int4", {"block_shape": [0, 96]}, ValueError, "group must be one of"),
        ("int4", {"a1_scale": torch.ones(())}, ValueError, "takes no input_scale"),
        ("int4", {"w2_scale": None}, ValueError, "has no w2_scale"),
        ("int4", {"w1_zp": 8}, TypeError, "w1_zp must be a torch tensor"),
        ("nvfp4", {"g2_alphas": None}, ValueError, "w2: .* needs global_scale"),
        ("mxfp4", {"w1_scale": torch.ones(6, 384, 4)}, TypeError, r"uint8 of shape \(6, 384, 4\)"),
        ("fp8_block", {"block_shape": [64, 32]}, ValueError, r"block_shape \[128, 128\] or"),
        ("fp8_block", {"block_shape": [64, 64]}, ValueError, r"must have shape \(6, 6, 2\)"),
        ("fp8_block, of 64", {"block_shape": [128, 128]}, ValueError, "must have shape"),
        ("fp8_block", {"w2_scale": torch.ones(6, 2, 1)}, ValueError, r"have shape \(6, 1, 2\)"),
        ("fp8_tensor", {"a1_scale": torch.ones(6)}, ValueError, "input_scale must be"),
        ("fp8_tensor", {"w1_scale": torch.ones(6, device="meta")}, ValueError, "is on meta"),
    ],
)
def test_a_config_that_does_not_fit_is_named(variant, change, error, message):
    x, _, _, *routing = CPU.routed(5)
    w1, w2, config, _ = quantized(variant)
    with pytest.raises(error, match=message):
        fused_experts(x, w1, w2, *routing, quant_config=Config(**vars(config) | change))


@pytest.mark.parametrize("flag", ["use_nvfp4_w4a16", "use_mxfp4_w4a16", "use_fp8_w8a16"])
def test_a_flag_with_plain_weights_is_not_ignored(flag):
    with pytest.raises(ValueError, match=f"has no w1_scale|{flag} is set"):
        fused_experts(*CPU.routed(5), quant_config=Config(**{flag: True}))


def test_weights_and_config_must_go_together():
    x, w1, w2, *routing = CPU.routed(5)
    with pytest.raises(TypeError, match="need a quant_config"):
        fused_experts(x, w1.to(FP8), w2.to(FP8), *routing)
    with pytest.raises(TypeError, match="values must be float8_e4m3fn"):
        fused_experts(x, w1, w2, *routing, quant_config=quantized("fp8_tensor")[2])


@pytest.mark.parametrize(("place", "variant"), placed(["int4", "mxfp4"], ["int4", "mxfp4"]))
def test_fp8_activations_for_4_bits(place, variant):
    x, _, _, weights, ids = place.routed(600)
    w1, w2, config, exact = quantized(variant, place.device)
    plain = fused_experts(x, w1, w2, weights, ids, quant_config=config)
    if variant == "int4":  # As vLLM's two builders say it.
        config.quant_dtype = torch.float8_e4m3fn
    else:
        config.use_mxfp4_w4a8, config.quant_dtype = True, "fp8"
    out = fused_experts(x, w1, w2, weights, ids, quant_config=config)
    assert_close(out, oracle.experts(x, *exact, weights, ids), 6e-2)
    assert place is not CPU or not torch.equal(out, plain)
