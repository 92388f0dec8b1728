"""A Mixture-of-Experts layer for JAX, made of Pallas kernels for Hopper GPUs."""

from jmoe import reference
from jmoe.activations import SwiGLU
from jmoe.api import fused_experts, fused_moe, grouped_matmul, route
from jmoe.experts import Experts
from jmoe.routing import Router, Routing

__all__ = [
    "Experts",
    "Router",
    "Routing",
    "SwiGLU",
    "fused_experts",
    "fused_moe",
    "grouped_matmul",
    "reference",
    "route",
]
