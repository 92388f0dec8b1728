"""jmoe's kernels as PyTorch ops. JAX is imported at the first call, not with the package."""

import importlib
import os
from typing import TYPE_CHECKING, Any

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name == "torch":
        error.msg = "torch_bridge needs PyTorch. In jmoe's checkout: pip install '.[torch]'."
    raise

from torch_bridge import forks  # noqa: F401 (It must see forks that come before the first call.)
from torch_bridge.hf.model import patch
from torch_bridge.hf.transformers import register_transformers
from torch_bridge.ops import flops  # noqa: F401 (It registers itself with torch.)
from torch_bridge.ops.matmul import grouped_mm
from torch_bridge.vllm.block import moe_block
from torch_bridge.vllm.experts import batched_experts, fused_experts, fused_moe
from torch_bridge.vllm.routing import (
    fused_topk,
    fused_topk_bias,
    grouped_topk,
    moe_align_block_size,
)

if TYPE_CHECKING:
    from torch_bridge import triton_ref
    from torch_bridge.ahead import warmup
    from torch_bridge.dlpack import to_jax, to_torch

__all__ = [
    "batched_experts",
    "fused_experts",
    "fused_moe",
    "fused_topk",
    "fused_topk_bias",
    "grouped_mm",
    "grouped_topk",
    "moe_align_block_size",
    "moe_block",
    "patch",
    "register_transformers",
    "to_jax",
    "to_torch",
    "triton_ref",
    "warmup",
]

# By default JAX takes three quarters of the GPU at its first allocation, and starves torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_LAZY = {"to_jax": "dlpack", "to_torch": "dlpack", "warmup": "ahead"}


def __getattr__(name: str) -> Any:
    if name == "triton_ref":
        return importlib.import_module(f"{__name__}.{name}")
    if name in _LAZY:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
