"""Random weights as each quantiser stores them.

A scheme is given a weight's outputs and inputs. It returns the tensors that a checkpoint holds, by
suffix, and the float32 weight that they stand for. Scales vary fourfold, so that reading the wrong
one shows.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
ATTENTION = [f"model.layers.0.self_attn.{name}_proj" for name in "qkvo"]
DENSE = [*ATTENTION, "model.layers.0.mlp.gate", "lm_head"]


class Scheme(NamedTuple):
    format: str  # As jmoe's log names it.
    config: dict
    draw: Callable


def scales_near(size, *shape):
    return size * 2 ** (2 * torch.rand(shape) - 1)


def spread(scales, outputs, inputs, rows, columns):
    return scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:outputs, :inputs]


def packed(codes, bits, dtype, order=slice(None)):
    """Packs the last axis into words, the first code lowest."""
    count = 8 * dtype.itemsize // bits
    fields = codes.long().unflatten(-1, (-1, count))[..., order]
    return (fields << bits * torch.arange(count)).sum(-1).to(dtype)


def fp8(outputs, inputs, *, by, suffix="weight_scale", static=False, side=128):
    rows, columns = {"tensor": (outputs, inputs), "channel": (1, inputs), "block": (side, side)}[by]
    values = torch.randn(outputs, inputs).to(E4M3)
    scales = scales_near(inputs**-0.5, -(-outputs // rows), -(-inputs // columns))
    stored = {"weight": values, suffix: scales.squeeze() if by == "tensor" else scales}
    if static:
        stored["input_scale"] = torch.tensor(0.125)
    return stored, values.float() * spread(scales, outputs, inputs, rows, columns)


def integers(outputs, inputs, bits, group, symmetric):
    group, middle = inputs if group == -1 else group, 2 ** (bits - 1)
    codes = torch.randint(1, 2 * middle, (outputs, inputs))
    scales = scales_near(2 * inputs**-0.5 / middle, outputs, inputs // group).bfloat16()
    zeros = torch.full(scales.shape, middle)
    if not symmetric:
        zeros += torch.randint(-middle // 2, middle // 2, scales.shape)
    weight = (codes - zeros.repeat_interleave(group, 1)) * scales.repeat_interleave(
        group, 1
    ).float()
    return codes, scales, zeros, weight


def gptq(outputs, inputs, *, bits, group):
    codes, scales, zeros, weight = integers(outputs, inputs, bits, group, symmetric=True)
    stored = {
        "qweight": packed(codes, bits, torch.int32).T,
        "scales": scales.T,
        "qzeros": packed(zeros.T - 1, bits, torch.int32),
        "g_idx": (torch.arange(inputs) // (inputs // scales.shape[1])).int(),
    }
    return stored, weight


def awq(outputs, inputs, *, group):
    codes, scales, zeros, weight = integers(outputs, inputs, 4, group, symmetric=False)
    pack = partial(packed, bits=4, dtype=torch.int32, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(codes.T), "scales": scales.T, "qzeros": pack(zeros.T)}, weight


def compressed_integers(outputs, inputs, *, bits, group, symmetric):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    codes, scales, zeros, weight = integers(outputs, inputs, bits, group, symmetric)
    middle = 2 ** (bits - 1)
    stored = {
        "weight_packed": pack_to_int32((codes - middle).char(), bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor([outputs, inputs]),
    }
    if not symmetric:
        stored["weight_zero_point"] = pack_to_int32((zeros - middle).char(), bits, packed_dim=0)
    return stored, weight


def nvfp4(outputs, inputs, *, modelopt):
    codes = torch.randint(16, (outputs, inputs))
    scales, factor = scales_near(8, outputs, inputs // 16).to(E4M3), scales_near(inputs**-0.5 / 24)
    values = packed(codes, 4, torch.uint8)
    if modelopt:
        stored = {"weight": values, "weight_scale_2": factor, "input_scale": torch.tensor(1.0)}
    else:
        stored = {"weight_packed": values, "weight_global_scale": 1 / factor}
    weight = E2M1[codes] * scales.float().repeat_interleave(16, 1) * factor
    return {**stored, "weight_scale": scales}, weight


def mxfp4(outputs, inputs):
    codes = torch.randint(16, (outputs, inputs))
    exponents = torch.randint(-7, -4, (outputs, inputs // 32))
    blocks = packed(codes, 4, torch.uint8).unflatten(-1, (-1, 16))
    weight = E2M1[codes] * 2.0 ** exponents.repeat_interleave(32, 1)
    return {"blocks": blocks, "scales": (exponents + 127).byte()}, weight


def compressed_mxfp4(outputs, inputs):
    stored, weight = mxfp4(outputs, inputs)
    return {"weight_packed": stored["blocks"].flatten(1), "weight_scale": stored["scales"]}, weight


def compressed(format, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": DENSE,
    }


def compressed_fp8_scheme(by, **activations):
    kind = {"num_bits": 8, "type": "float", "symmetric": True}
    weights = {**kind, "strategy": by, "block_structure": [128, 128] if by == "block" else None}
    config = compressed("float-quantized", weights, {**kind, **activations})
    return Scheme(f"fp8_{by}", config, partial(fp8, by=by, static=not activations["dynamic"]))


def compressed_integer_scheme(bits, group, symmetric, activations=None):
    by = {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, **by}
    draw = partial(compressed_integers, bits=bits, group=group, symmetric=symmetric)
    return Scheme(f"int{bits}", compressed("pack-quantized", weights, activations), draw)


def gptq_scheme(bits, group):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": True}
    config |= {"desc_act": False, "dynamic": {"-:.*(self_attn|mlp.gate$).*": {}}}
    return Scheme(f"int{bits}", config, partial(gptq, bits=bits, group=group))


def awq_scheme(group):
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
    config |= {"version": "gemm", "modules_to_not_convert": ["self_attn", "mlp.gate"]}
    return Scheme("int4", config, partial(awq, group=group))


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": DENSE, **more}


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": DENSE}
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
_FP8_TOKENS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
SCHEMES = {
    "fp8-tensor": Scheme("fp8_tensor", _FP8, partial(fp8, by="tensor")),
    "fp8-block": Scheme(
        "fp8_block",
        {**_FP8, "weight_block_size": [128, 128]},
        partial(fp8, by="block", suffix="weight_scale_inv"),
    ),
    "fp8-block-64": Scheme(
        "fp8_block",
        {**_FP8, "weight_block_size": [64, 64]},
        partial(fp8, by="block", suffix="weight_scale_inv", side=64),
    ),
    "modelopt-fp8": Scheme("fp8_tensor", modelopt("FP8"), partial(fp8, by="tensor", static=True)),
    "compressed-fp8-tensor": compressed_fp8_scheme("tensor", strategy="tensor", dynamic=False),
    "compressed-fp8-channel": compressed_fp8_scheme("channel", strategy="token", dynamic=True),
    "compressed-fp8-block": compressed_fp8_scheme(
        "block", strategy="group", group_size=128, dynamic=True
    ),
    "gptq-int4": gptq_scheme(4, 32),
    "gptq-int8": gptq_scheme(8, 64),
    "awq": awq_scheme(128),
    "compressed-int4": compressed_integer_scheme(4, 32, symmetric=False),
    "compressed-int4-fp8": compressed_integer_scheme(4, 128, True, _FP8_TOKENS),
    "compressed-int8": compressed_integer_scheme(8, 64, symmetric=True),
    "compressed-int8-channel": compressed_integer_scheme(8, -1, symmetric=True),
    "modelopt-nvfp4": Scheme(
        "nvfp4", modelopt("NVFP4", group_size=16), partial(nvfp4, modelopt=True)
    ),
    "compressed-nvfp4": Scheme(
        "nvfp4", compressed("nvfp4-pack-quantized", _NVFP4), partial(nvfp4, modelopt=False)
    ),
    "compressed-mxfp4-fp8": Scheme(
        "mxfp4", compressed("mxfp4-pack-quantized", _MXFP4, _FP8_TOKENS), compressed_mxfp4
    ),
    "mxfp4": Scheme("mxfp4", {"quant_method": "mxfp4"}, mxfp4),
}
