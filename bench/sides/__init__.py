"""The implementations that race: jmoe and its peers, one module each.

A module has `variants`, and may have `prepare`, `rehearsal` and `search`, as `Side` describes.
"""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from bench.models import FORMATS, FOUR_BITS, Model

if TYPE_CHECKING:
    from torch import Tensor

    from bench.workloads import Case

type Layer = Callable[[Case], Tensor]


class Need(NamedTuple):
    pack: str
    packages: tuple[str, ...]  # Any one of them will do.


@dataclass(frozen=True)
class Side:
    """One implementation, described without importing it."""

    name: str
    needs: tuple[Need, ...] = ()
    module: str | None = None  # Where it is defined, if not in a module of its own name.
    options: Mapping[str, bool | str] = field(default_factory=dict)  # For `variants` and `search`.
    formats: tuple[str, ...] = ("bf16",)
    multiple: int = 1  # Of which D and F must be.
    partial_blocks: bool = False  # Whether D and F may end in part of a block of fp8.
    trains: bool = False
    shares: bool = False  # Whether it takes one GPU's share of the experts.
    adapters: bool = False
    ignores_adapters: bool = False
    rounds_logits: bool = False
    repacks: bool = False  # Whether it holds a copy of the weights, in a layout of its own.
    tunes_itself: bool = False  # It then needs the card to itself before it is captured.
    tolerance: float = 2e-2

    def lacks(self) -> list[str]:
        """The packs that would give it what is not installed."""
        return [n.pack for n in self.needs if not any(map(importlib.util.find_spec, n.packages))]

    def runs(self, model: Model) -> bool:
        whole_blocks = model.format == "fp8_block" and not self.partial_blocks
        multiple = 128 if whole_blocks else self.multiple
        return (
            model.format in self.formats
            and not (model.width % multiple or model.expert_width % multiple)
            and (self.shares or model.shards == 1)
            and (self.adapters or not model.adapters)
        )

    def variants(self, model: Model, tokens: int) -> dict[str, Layer]:
        """The ways this side can run a cell, by label. It is credited with the fastest."""
        return self._code().variants(model, tokens, **self.options)

    def finalists(self, model: Model, cases: "list[Case]") -> dict[str, Layer]:
        """The variants, unless they are so many that the side searches among them first."""
        if search := getattr(self._code(), "search", None):
            return search(model, cases, **self.options)
        return self.variants(model, len(cases[0].x))

    def prepare(self, cases: "list[Case]") -> "list[Case]":
        """Untimed work, such as an engine does when it loads a model."""
        return getattr(self._code(), "prepare", list)(cases)

    def rehearsal(self) -> contextlib.AbstractContextManager[None]:
        """A context for calls that are made only to compile."""
        return getattr(self._code(), "rehearsal", contextlib.nullcontext)()

    def _code(self) -> ModuleType:
        return importlib.import_module(f"{__name__}.{self.module or self.name}")


VLLM, VLLM_PACK = Need("vllm", ("vllm", "vllm_moe")), Need("vllm", ("vllm_moe",))
FP8_BY_ROW = ("fp8_tensor", "fp8_channel")
JMOE = Side(
    "jmoe",
    module="jmoe",
    formats=tuple(FORMATS),
    partial_blocks=True,
    trains=True,
    shares=True,
    adapters=True,
    tolerance=1e-2,
)
MASTERS = replace(JMOE, formats=("bf16",), adapters=False)
FLASHINFER = Side(
    "flashinfer",
    (Need("flashinfer", ("flashinfer",)), VLLM),
    module="flashinfer",
    options={"atomic": False},
    multiple=32,
    shares=True,
    repacks=True,
    tunes_itself=True,
)
SERVING = (
    Side(
        "vllm",
        (VLLM,),
        formats=("bf16", *FP8_BY_ROW, "fp8_block", "int8", "int4"),
        shares=True,
        adapters=True,
    ),
    Side("marlin", (VLLM,), formats=FOUR_BITS, multiple=128, repacks=True),
    Side(
        "humming",
        (Need("humming", ("humming",)), VLLM_PACK),
        formats=FOUR_BITS,
        multiple=64,
        repacks=True,
    ),
    Side("deepgemm", (VLLM_PACK,), formats=("bf16", "fp8_block"), multiple=128, shares=True),
    Side("cutlass", (VLLM_PACK,), formats=FP8_BY_ROW, multiple=16, shares=True),
    Side("triton_kernels", (VLLM_PACK,), formats=("bf16", "mxfp4"), repacks=True),
    FLASHINFER,
    replace(FLASHINFER, name="flashinfer_atomic", options={"atomic": True}),
)
TRAINING = (
    Side("grouped_mm", trains=True),
    Side(
        "sonic", (Need("sonic", ("sonicmoe",)),), trains=True, rounds_logits=True, tunes_itself=True
    ),
)
# These are jmoe too, so it neither leads them nor loses to them.
OWN = (
    JMOE,
    replace(JMOE, name="invariant", options={"batch_invariant": True}),
    replace(JMOE, name="unprepared", options={"prepared": False}, formats=FOUR_BITS),
    replace(
        JMOE,
        name="w4a8",
        options={"prepared": False, "w4a8": True},
        formats=("int4", "mxfp4"),
        tolerance=6e-2,
    ),
    # The expected results are those of the masters, so the weights' rounding counts as error too.
    replace(MASTERS, name="fp8_compute", options={"compute": "fp8_block"}, tolerance=1e-1),
    replace(MASTERS, name="float32_masters", module="float32_masters", repacks=True),
    replace(MASTERS, name="float16", module="float16", repacks=True),
    replace(JMOE, name="no_lora", options={"adapters": False}, ignores_adapters=True),
)
SIDES = {side.name: side for side in (*OWN, *SERVING, *TRAINING)}
FROM_JAX = {
    "jmoe": replace(JMOE, module="jmoe_jax"),
    "tokamax": Side("tokamax", (Need("tokamax", ("tokamax",)),), multiple=64, trains=True),
}
