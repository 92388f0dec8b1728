"""A Mixture-of-Experts layer for JAX, made of Pallas kernels for Hopper GPUs."""

from jmoe import reference, tuning
from jmoe.activations import SwiGLU
from jmoe.api import fused_experts, fused_moe, grouped_matmul, route
from jmoe.experts import Experts
from jmoe.routing import Router, Routing
from jmoe.tuning.api import explain, tune
from jmoe.tuning.resolve import Choice
from jmoe.tuning.scope import autotune, use_tactics
from jmoe.tuning.table import Table

__all__ = [
    "Choice",
    "Experts",
    "Router",
    "Routing",
    "SwiGLU",
    "Table",
    "autotune",
    "explain",
    "fused_experts",
    "fused_moe",
    "grouped_matmul",
    "reference",
    "route",
    "tune",
    "tuning",
    "use_tactics",
]
