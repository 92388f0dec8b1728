"""The implementations that race: jmoe and its baselines, one module each."""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING

from bench.models import FORMATS, FOUR_BITS, Model

if TYPE_CHECKING:
    from torch import Tensor

    from bench.workloads import Case

type Layer = Callable[[Case], Tensor]


@dataclass(frozen=True)
class Side:
    """One implementation, described without importing it."""

    name: str
    packages: tuple[str, ...]  # Any one of them will do.
    module: str | None = None  # Where it is defined, if not in a module of its own name.
    trains: bool = True
    computes_logits: bool = False
    tunes_itself: bool = False  # It then needs the card to itself for its first call.
    tolerance: float = 2e-2
    formats: tuple[str, ...] = ("bf16",)
    general: bool = False  # Whether it takes adapters and an expert map.
    ignores_adapters: bool = False
    repacks: bool = False  # Whether it wants the weights in a layout of its own.
    multiple: int = 1  # Of which D and F must be.

    def installed(self) -> bool:
        return any(importlib.util.find_spec(package) for package in self.packages)

    def runs(self, model: Model) -> bool:
        plain = model.shards == 1 and not model.adapters
        fits = not (model.width % self.multiple or model.expert_width % self.multiple)
        return model.format in self.formats and fits and (plain or self.general)

    def variants(self, model: Model, tokens: int) -> dict[str, Layer]:
        """The ways this side can run a cell, by label. It is credited with the fastest."""
        return getattr(self._code(), self.name if self.module else "variants")(model, tokens)

    def prepare(self, cases: "list[Case]") -> "list[Case]":
        return self._code().prepare(cases) if self.repacks else cases

    def rehearsal(self) -> contextlib.AbstractContextManager[None]:
        """A context for calls that are made only to compile."""
        return self._code().rehearsal() if self.tunes_itself else contextlib.nullcontext()

    def _code(self) -> ModuleType:
        return importlib.import_module(f"{__name__}.{self.module or self.name}")


VLLM = ("vllm", "vllm_moe")
VLLM_FORMATS = ("bf16", "fp8_tensor", "fp8_channel", "fp8_block", "int8", "int4")
JMOE = Side("jmoe", ("torch_bridge",), tolerance=1e-2, formats=tuple(FORMATS), general=True)
SIDES = {
    side.name: side
    for side in (
        JMOE,
        Side("vllm", VLLM, trains=False, formats=VLLM_FORMATS, general=True),
        Side("marlin", VLLM, trains=False, formats=FOUR_BITS, repacks=True, multiple=128),
        Side("grouped_mm", ("torch",)),
        Side("sonic", ("sonicmoe",), computes_logits=True, tunes_itself=True),
        replace(JMOE, name="invariant", module="jmoe"),
        replace(JMOE, name="no_lora", module="jmoe", ignores_adapters=True),
    )
}
