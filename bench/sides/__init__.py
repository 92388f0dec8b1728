"""The implementations that race: jmoe and its baselines, one module each."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bench.models import FORMATS, Model

if TYPE_CHECKING:
    from torch import Tensor

    from bench.workloads import Case

type Layer = Callable[[Case], Tensor]


@dataclass(frozen=True)
class Side:
    """One implementation, described without importing it."""

    name: str
    packages: tuple[str, ...]  # Any one of them will do.
    trains: bool = True
    computes_logits: bool = False
    tolerance: float = 2e-2
    formats: tuple[str, ...] = ("bf16",)

    def installed(self) -> bool:
        return any(importlib.util.find_spec(package) for package in self.packages)

    def variants(self, model: Model, tokens: int) -> dict[str, Layer]:
        """The ways this side can run a cell, by label. It is credited with the fastest."""
        return importlib.import_module(f"{__name__}.{self.name}").variants(model, tokens)


VLLM_FORMATS = ("bf16", "fp8_tensor", "fp8_channel", "fp8_block", "int8", "int4")
SIDES = {
    side.name: side
    for side in (
        Side("jmoe", ("torch_bridge",), tolerance=1e-2, formats=tuple(FORMATS)),
        Side("vllm", ("vllm", "vllm_moe"), trains=False, formats=VLLM_FORMATS),
        Side("grouped_mm", ("torch",)),
        Side("sonic", ("sonicmoe",), computes_logits=True),
    )
}
