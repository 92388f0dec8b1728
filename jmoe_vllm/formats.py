"""Where each of vLLM's quantisation methods keeps a checkpoint's tensors, and how jmoe reads them.

vLLM's method still creates and loads the parameters. Their names start with `w13_` for the first
projection and `w2_` for the second, and a `Format` lists what follows that prefix.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.utils.fp8_utils import (
    process_fp8_input_tensor_strategy_moe,
)
from vllm.model_executor.utils import move_parameter, replace_parameter

from jmoe_vllm import activation
from jmoe_vllm.declined import Declined
from torch_bridge.ops import order
from torch_bridge.ops.layer import FP8_BLOCKS, Weight

# The fewest weights that make whole 16 bytes, as the kernels need of a row. Plain ones take 8.
_PIECES = dict.fromkeys(("fp8_tensor", "fp8_channel", "fp8_block", "int8"), 16)
_PIECES |= dict.fromkeys(("int4", "mxfp4", "nvfp4"), 32)
_PREFIXES = "w13_", "w2_"
_GROUPS = 16, 32, 64, 128, 256

Conversion = Callable[[Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Format:
    """The parameters of one checkpoint format, and what has to happen to them after loading."""

    name: str  # One of jmoe's formats, or the dtype of weights that have no scales.
    values: str = "weight"
    scales: str | None = None
    zeros: str | None = None
    global_scale: str | None = None
    input_scale: str | None = None
    group: int = 1  # How many inputs share a scale. Tensor parallelism must not cut a group.
    paddable: bool = True
    w4a8: bool = False
    # Each brings a parameter from the checkpoint's layout into jmoe's.
    conversions: dict[str, Conversion] = dataclasses.field(default_factory=dict)

    @property
    def has_blocks(self) -> bool:
        return self.name == "fp8_block"

    @property
    def piece(self) -> int:
        """What the kernels need a width to be a multiple of."""
        return _PIECES.get(self.name, 8)

    @property
    def prepared(self) -> bool:
        """Whether `convert` reorders the codes, as it does to 4 bits that meet 16."""
        return self.piece == 32 and not self.w4a8

    def padded(self, width: int) -> int:
        multiple = math.lcm(self.piece, self.group)
        return -(-width // multiple) * multiple

    def convert(self, layer: Any) -> None:
        """Converts freshly loaded parameters. They keep their memory, which CUDA graphs read."""
        for prefix in _PREFIXES:
            for name, conversion in self.conversions.items():
                converted = conversion(getattr(layer, prefix + name).data)
                replace_parameter(layer, prefix + name, converted.contiguous())
            if self.values != "weight":
                move_parameter(layer, prefix + self.values, prefix + "weight")
            if self.prepared:
                order.prepare_in_place(getattr(layer, prefix + self.values), self.name)
        if self.input_scale:
            # The checkpoint has one for each expert, but a token is rounded once for all of them.
            names = [prefix + self.input_scale for prefix in _PREFIXES]
            largest = process_fp8_input_tensor_strategy_moe(
                *(getattr(layer, name) for name in names),
                layer.moe_config.moe_parallel_config.enable_eplb,
            )
            for name, scale in zip(names, largest, strict=True):
                replace_parameter(layer, name, scale)

    def weights(self, layer: Any) -> list[Tensor | Weight]:
        """Both projections' weights as the layer holds them now."""
        if self.scales is None:
            return [layer.w13_weight, layer.w2_weight]
        names = self.values, self.scales, self.zeros, self.global_scale, self.input_scale
        tensors: list[list[Any]] = [
            [getattr(layer, prefix + name) if name else None for name in names]
            for prefix in _PREFIXES
        ]
        return [
            Weight._make((values, self.name, *rest, None, self.prepared, self.w4a8))
            for values, *rest in tensors
        ]


def of(method: Any) -> Format:
    """The format that one of vLLM's methods loads. A subclass may do anything, so none is known."""
    name = type(method).__name__
    if name not in _READERS:
        raise Declined(f"jmoe does not read the weights of {name}")
    return _READERS[name](method)


def _fp8(method: Any, by: str, scales: str, static: bool) -> Format:
    side, other = method.weight_block_size if by == "block" else (1, 1)
    if by == "block" and (side != other or side not in FP8_BLOCKS):
        raise Declined(f"fp8 blocks are {[side, other]}, and jmoe's are squares of {FP8_BLOCKS}")
    return Format(
        f"fp8_{by}",
        scales=scales,
        input_scale="input_scale" if static else None,
        group=side,
        conversions={scales: functools.partial(_by_matrix, method)} if by == "tensor" else {},
    )


def _native_fp8(method: Any) -> Format:
    by = "block" if method.block_quant else "tensor"
    static = method.quant_config.activation_scheme == "static"
    return _fp8(method, by, method.weight_scale_name, static)


def _compressed_fp8(method: Any) -> Format:
    return _fp8(method, method.weight_quant.strategy, "weight_scale", method.static_input_scales)


def _integers(bits: int, group: int, values: str, scales: str, **fields: Any) -> Format:
    """A `group` of -1 stands for one scale for each output."""
    if bits not in (4, 8):
        raise Declined(f"the weights have {bits} bits, and jmoe's integers have 4 or 8")
    if group not in (*_GROUPS, -1):
        raise Declined(f"groups have {group} inputs, and jmoe's have one of {_GROUPS}")
    return Format(f"int{bits}", values, scales, group=max(group, 1), **fields)


def _gptq(method: Any) -> Format:
    """vLLM accepts only symmetric weights in their natural order here, so `qzeros` says nothing."""
    config = method.quant_config
    conversions = {"qweight": lambda words: _bytes(words.mT), "scales": _transposed}
    bits = config.quant_type.size_bits
    return _integers(bits, config.group_size, "qweight", "scales", conversions=conversions)


def _awq(method: Any) -> Format:
    config = method.quant_config
    conversions = {
        "qweight": lambda words: torch.stack([_nibbles(_awq_codes(w).T) for w in words]),
        "qzeros": lambda words: _nibbles(_awq_codes(words)).mT,
        "scales": _transposed,
    }
    zeros = "qzeros" if config.zero_point else None
    fields = {"zeros": zeros, "conversions": conversions}
    return _integers(config.weight_bits, config.group_size, "qweight", "scales", **fields)


def _wna16(method: Any) -> Format:
    """vLLM's fallback for GPTQ and AWQ. Its loader gives jmoe's layout, and splits cut groups."""
    config = method.quant_config
    fields = {"zeros": "qzeros" if config.has_zp else None, "paddable": False}
    format = _integers(config.weight_bits, config.group_size, "qweight", "scales", **fields)
    return dataclasses.replace(format, group=1)


def _compressed_integers(method: Any, w4a8: bool = False) -> Format:
    if method.weight_quant.actorder == "group":
        raise Declined("the inputs are grouped in activation order")
    zeros = None if method.weight_quant.symmetric else "weight_zero_point"
    conversions: dict[str, Conversion] = {"weight_packed": _bytes}
    if zeros:
        conversions[zeros] = lambda words: _bytes(words.mT).mT
    fields = {"zeros": zeros, "conversions": conversions, "w4a8": w4a8}
    return _integers(method.num_bits, method.group_size, "weight_packed", "weight_scale", **fields)


def _nvfp4(method: Any, values: str, global_scale: str, multiplier: Conversion) -> Format:
    """The kernels have no fp4 arithmetic, so the checkpoint's scales for activations go unused."""
    conversions = {global_scale: lambda scale: multiplier(_by_matrix(method, scale))}
    return Format(
        "nvfp4",
        values,
        "weight_scale",
        global_scale=global_scale,
        group=16,
        conversions=conversions,
    )


_READERS: dict[str, Callable[[Any], Format]] = {
    "UnquantizedFusedMoEMethod": lambda m: Format(str(m.moe.in_dtype).removeprefix("torch.")),
    "Fp8MoEMethod": _native_fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": _compressed_fp8,
    "ModelOptFp8MoEMethod": lambda m: _fp8(m, "tensor", "weight_scale", static=True),
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
    "MoeWNA16Method": _wna16,
    "CompressedTensorsWNA16MoEMethod": _compressed_integers,
    "CompressedTensorsW4A8Fp8MoEMethod": functools.partial(_compressed_integers, w4a8=True),
    "CompressedTensorsW4A8Mxfp4MoEMethod": lambda _: Format(
        "mxfp4", "weight_packed", "weight_scale", group=32, w4a8=True
    ),
    # gpt-oss's loader gives each rank whole groups, whatever the width.
    "GptOssMxfp4MoEMethod": lambda _: Format("mxfp4", scales="weight_scale"),
    "ModelOptNvFp4FusedMoE": lambda m: _nvfp4(m, "weight", "weight_scale_2", torch.clone),
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda m: _nvfp4(
        m, "weight_packed", "weight_global_scale", torch.reciprocal
    ),
}


def _by_matrix(method: Any, scales: Tensor) -> Tensor:
    """Keeps a scale each for gate and up only if they are two halves, and so were two matrices."""
    has_halves = activation.of(method.moe).gate == "first"
    return scales if has_halves or scales.ndim == 1 else scales[:, 0]


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.mT


def _bytes(words: Tensor) -> Tensor:
    """Views 32-bit words that hold their first code lowest as bytes that do the same."""
    return words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def _nibbles(codes: Tensor) -> Tensor:
    """Packs the last axis two codes to a byte, the even one low."""
    return codes[..., ::2] | codes[..., 1::2] << 4


def _awq_codes(words: Tensor) -> Tensor:
    """Unpacks the last axis. An AWQ word holds its four even codes, and then its four odd ones."""
    packed = _bytes(words)
    codes = torch.stack([packed & 15, packed >> 4], -1)
    return codes.view(*words.shape, 2, 4).mT.flatten(-3)
