"""The layer in Triton, as a second opinion on the Pallas kernels. It shares no code with them."""

from torch_bridge.triton_ref.layer import fused_experts, fused_moe

__all__ = ["fused_experts", "fused_moe"]
