"""Which layers jmoe takes. Each check raises `Declined`, and changes nothing."""

import os
import sys
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.platforms import current_platform

from jmoe_vllm import activation
from jmoe_vllm.declined import Declined
from jmoe_vllm.formats import Format

# The subclasses among these change only how weights are loaded.
_LAYERS = "RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts"
# These deliver either rows with global ids, or a batch of rows for each expert.
_DISPATCHERS = (
    *("naive", "allgather_reducescatter", "alltoall_batched"),
    *("deepep_high_throughput", "deepep_low_latency", "deepep_v2", "nixl_ep", "mooncake_ep"),
    *("flashinfer_all2allv", "flashinfer_nvlink_two_sided", "flashinfer_nvlink_one_sided"),
)


def check_layer(layer: Any) -> None:
    """Checks all that does not depend on the format of the weights."""
    _check_device()
    _check_engine(get_current_vllm_config())
    config = layer.moe_config
    parallel = config.moe_parallel_config
    for thing, known in (layer, _LAYERS), (config, (FusedMoEConfig.__name__,)):
        if type(thing).__name__ not in known:
            raise Declined(f"jmoe does not know {type(thing).__name__}")
    if config.in_dtype not in (torch.bfloat16, torch.float16):
        raise Declined(f"the kernels take bfloat16 and float16, not {config.in_dtype}")
    if config.qat_activation_key is not None:
        raise Declined("the model was trained with its own rounding of activations")
    if getattr(layer.quant_config, "online_quantization_config", None) is not None:
        raise Declined("vLLM quantises the weights as it loads them")
    dispatches = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    if dispatches and parallel.all2all_backend not in _DISPATCHERS:
        raise Declined(f"jmoe does not know the all-to-all backend {parallel.all2all_backend}")
    activation.of(config)


def check_format(layer: Any, method: Any, format: Format) -> None:
    config = layer.moe_config
    width, split = config.intermediate_size_per_partition, config.tp_size > 1
    padded = format.padded(width) != width
    cuts_groups = split and width % format.group != 0
    if config.hidden_dim % format.piece:
        raise Declined(f"the model width {config.hidden_dim} is no multiple of {format.piece}")
    if config.moe_parallel_config.enable_eplb and not method.supports_eplb:
        raise Declined(f"{type(method).__name__} cannot move experts for load balancing")
    if padded and not format.paddable:
        raise Declined(f"{type(method).__name__} cannot pad the expert width {width}")
    # vLLM's loader can deal out whole fp8 blocks instead, but not the biases or adapters with them.
    deals_blocks = format.has_blocks and config.intermediate_size % format.group == 0
    if cuts_groups and (not deals_blocks or config.has_bias or config.is_lora_enabled):
        raise Declined(f"a rank's expert width {width} cuts groups of {format.group} weights")
    if config.is_lora_enabled:
        if split and get_current_vllm_config().lora_config.fully_sharded_loras:
            raise Declined("adapters are fully sharded")
        if padded and not split:
            raise Declined(f"vLLM pads no adapters for the expert width {width} on one rank")


def _check_engine(config: Any) -> None:
    if config.kernel_config.monokernel:
        raise Declined("--monokernel reads the weights in the layouts of vLLM's kernels")
    if config.parallel_config.enable_elastic_ep:
        raise Declined("elastic expert parallelism rebuilds the layer while serving")
    if config.model_config and config.model_config.hf_text_config.model_type == "ergo":
        raise Declined("the model normalises each expert's output before the sum")


def _check_device() -> None:
    """A CPU gets jmoe's XLA backend. A GPU must get the kernels, which CUDA graphs can capture."""
    if current_platform.is_cpu():
        return
    if not current_platform.is_cuda():
        raise Declined("the kernels need an NVIDIA GPU")
    if "jax" not in sys.modules:
        # JAX only compiles here. Otherwise each worker would open a context on every GPU.
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    from jmoe.backends import fallback_reason
    from torch_bridge.launcher import plugin, program

    card = program.device_of(torch.device("cuda", torch.cuda.current_device()))
    if reason := fallback_reason(card) or plugin.unavailable():
        raise Declined(reason)
