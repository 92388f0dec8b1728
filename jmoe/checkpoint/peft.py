"""One PEFT adapter's factors for one layer's experts, from either form that PEFT saves."""

import os
import re
from typing import NamedTuple

import numpy as np

from jmoe.checkpoint.families import FAMILIES, STACKS
from jmoe.checkpoint.files import Checkpoint
from jmoe.checkpoint.peft_config import PeftConfig
from jmoe.checks import DTYPES
from jmoe.experts import Experts, in_out
from jmoe.lora import MAX_RANK

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_WRAPPER = "base_model.model."
_BLOCKS = sorted({block for family in FAMILIES.values() for block in family.blocks})
_BLOCK = re.compile(rf"({'|'.join(map(re.escape, STACKS))})(\d{{1,9}})\.({'|'.join(_BLOCKS)})\.")
_LINEARS = sorted({family.linears for family in FAMILIES.values() if family.linears})
_FUSED = sorted({names for family in FAMILIES.values() for names in family.fused})
_ROUTED = {name.partition(".")[0] for names in _FUSED for name in names}
# Before this version, which of a fused parameter's axes lora_A takes changed twice.
_SETTLED = (0, 19, 1)


class Factors(NamedTuple):
    """In float32, with the scale folded into b. Rows past an expert's rank are zero."""

    a: np.ndarray  # [E, R, in]
    b: np.ndarray  # [E, out, R]


class Adapter:
    def __init__(self, folder_or_hub_id: str | os.PathLike[str], experts: Experts) -> None:
        self._files = Checkpoint(folder_or_hub_id, CONFIG, WEIGHTS)
        self._config = PeftConfig(self._files.config)
        self._experts, self._count = experts, experts.w2.shape[0]
        self._hidden, self._model = in_out(experts.w2, experts.layout)
        self._names = {name.removeprefix(_WRAPPER): name for name in self._files.shards}
        self._left: set[str] = set()  # The names in a block that no factor has come from.
        self._blocks: dict[int, str] = {}  # What each layer's names start with.
        self.layers: set[int] = set()  # Those whose routed experts are adapted.
        for name in self._names:
            if found := _BLOCK.match(name):
                self._blocks[int(found[2])] = found[0]
                if name[found.end() :].partition(".")[0] in _ROUTED:
                    self.layers.add(int(found[2]))
            elif _ROUTED.intersection(name.split(".")):
                raise self._error(f"adapts {name}, which is in no block that jmoe knows.")

    def read(self, layer: int, routed_only: bool) -> dict[str, Factors]:
        """Those that it has of "w2", and of either "w1" or "gate" and "up"."""
        if (block := self._blocks.get(layer)) is None:
            return {}
        self._left = {name for name in self._names if name.startswith(block)}
        factors = self._per_expert(block) or self._fused(block)
        for name in sorted(self._left):
            if name.removeprefix(block).partition(".")[0] in _ROUTED:
                raise self._error(
                    f"holds {name}, which is no LoRA factor of the weights of these "
                    f"{self._count} experts. Is it an adapter of this model?"
                )
            if not routed_only:
                raise self._error(
                    f"also adapts {name}, and a LoRA covers only the routed experts. Merge that "
                    "part into the layer yourself, and pass routed_only=True."
                )
        return factors

    def _per_expert(self, block: str) -> dict[str, Factors]:
        model, hidden = self._model, self._hidden
        widths = {"gate": (model, hidden), "up": (model, hidden), "w2": (hidden, model)}
        factors = {}
        for linears in _LINEARS:
            for (part, (inputs, outputs)), linear in zip(widths.items(), linears, strict=True):
                modules = [f"{block}experts.{e}.{linear}" for e in range(self._count)]
                adapted = [module for module in modules if self._has(module)]
                if not adapted:
                    continue
                if part == "gate" and not self._experts.gate:
                    raise self._error(f"adapts {adapted[0]}, but these experts have no gate.")
                if self._config.targets_every(linear):
                    adapted = modules
                ranks = {module: self._rank_and_scale(module) for module in adapted}
                pairs = {m: self._pair(m, r, [(inputs, outputs)]) for m, (r, _) in ranks.items()}
                whole = zeros(self._count, max(r for r, _ in ranks.values()), inputs, outputs)
                for a, b, module in zip(*whole, modules, strict=True):
                    if module in pairs:
                        rank, scale = ranks[module]
                        a[:rank], b[:, :rank] = pairs[module][0], scale * pairs[module][1]
                factors["w1" if part == "up" and not self._experts.gate else part] = whole
        return factors

    def _fused(self, block: str) -> dict[str, Factors]:
        model, hidden, count = self._model, self._hidden, self._count
        widths = {"w1": (model, hidden * (2 if self._experts.gate else 1)), "w2": (hidden, model)}
        saved, wrappers = {}, set()
        for names in _FUSED:
            # Keys do not name the parameter. One that comes earlier in its module lies deeper.
            for part, name in zip(("w2", "w1"), reversed(names), strict=True):
                wrapper = (path := block + name).rpartition(".")[0]
                if self._config.targets_parameter(path) and self._has(wrapper):
                    wrappers.add(wrapper := wrapper + ".base_layer" * (wrapper in wrappers))
                    rank, scale = self._rank_and_scale(path)
                    a, b = self._pair(wrapper, count * rank, [widths[part], widths[part][::-1]])
                    # a's rows run through one expert's ranks first, b's columns through experts.
                    b = scale * b.reshape(-1, rank, count).transpose(2, 0, 1)
                    saved[part] = Factors(a.reshape(count, rank, -1), b)
        if saved and self._is_flipped(saved, widths):
            return {part: Factors(b.mT, a.mT) for part, (a, b) in saved.items()}
        return saved

    def _is_flipped(self, saved: dict[str, Factors], widths: dict[str, tuple[int, int]]) -> bool:
        """Whether PEFT took the weights' outputs for their inputs."""
        shown = {a.shape[2] != widths[p][0] for p, (a, _) in saved.items() if len({*widths[p]}) > 1}
        if len(shown) == 2:
            raise self._error(
                "has factors that fit only one of the two weights. Is it this model's?"
            )
        if shown:
            return shown.pop()
        if self._config.version < _SETTLED:
            raise self._error(
                f"adapts only a square weight, and its peft_version is not "
                f"{'.'.join(map(str, _SETTLED))} or later, so it does not show which factor takes "
                "the input. Merge it with the PEFT that saved it."
            )
        return self._experts.weight_on_input  # Llama-4 does not tell PEFT its layout.

    def _has(self, module: str) -> bool:
        return any(f"{module}.lora_{letter}.weight" in self._names for letter in "AB")

    def _rank_and_scale(self, path: str) -> tuple[int, float]:
        rank, scale = self._config.rank_and_scale(path)
        if rank > MAX_RANK:
            raise self._error(f"gives {path} rank {rank}, but jmoe takes at most {MAX_RANK}.")
        return rank, scale

    def _pair(self, module: str, rows: int, widths: list[tuple[int, int]]) -> list[np.ndarray]:
        """lora_A [rows, in] and lora_B [out, rows], for one of `widths`."""
        names = [f"{module}.lora_{letter}.weight" for letter in "AB"]
        if absent := [name for name in names if name not in self._names]:
            raise self._error(f"has no {absent[0]}. Is it an adapter of this model?")
        self._left -= {*names}
        a, b = (self._files.tensor(self._names[name]) for name in names)
        shapes = [((rows, inputs), (outputs, rows)) for inputs, outputs in widths]
        if (a.shape, b.shape) not in shapes or not {a.dtype.name, b.dtype.name} <= {*DTYPES}:
            raise self._error(
                f"has {a.dtype} {a.shape} and {b.dtype} {b.shape} as the factors of {module}, but "
                f"these experts and the rank in its {CONFIG} call for floats {shapes[0][0]} and "
                f"{shapes[0][1]}. Is it an adapter of this model?"
            )
        return [a.astype(np.float32), b.astype(np.float32)]

    def _error(self, message: str) -> ValueError:
        return ValueError(f"The adapter {self._files.name} {message}")


def zeros(count: int, rank: int, inputs: int, outputs: int) -> Factors:
    return Factors(*(np.zeros((count, *s), np.float32) for s in [(rank, inputs), (outputs, rank)]))
