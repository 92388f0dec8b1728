"""What PEFT's adapter_config.json says: each module's rank and scale, and any other feature."""

import math
import re
import reprlib

from jmoe.checkpoint.settings import Key, Settings, key

# The others change the base weights, or the forward pass.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# Variants, those to come included, are switched on by keys like these.
_VARIANT = re.compile(r"use_\w+|\w+_config|lora_bias|alora_invocation_tokens|layer_replication")
_HARMLESS = ("use_rslora", "eva_config", "megatron_config", "runtime_config")


class PeftConfig:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        settings.choice(key("peft_type"), ["LORA"])
        for name, value in settings.values.items():
            variant = value and _VARIANT.fullmatch(name) and name not in _HARMLESS
            if variant or (name == "init_lora_weights" and value not in _PLAIN_STARTS):
                raise settings.error(
                    f"{name} is {reprlib.repr(value)}, but jmoe runs only plain LoRA and rsLoRA on "
                    "unchanged base weights. Merge this adapter in PEFT instead."
                )

    def rank_and_scale(self, path: str) -> tuple[int, float]:
        """For the module or parameter of that name in the base model."""
        rank = Settings.count(*self._lookup("rank_pattern", "r", path))
        alpha = Settings.positive(*self._lookup("alpha_pattern", "lora_alpha", path))
        stabilised = self._settings.flag(key("use_rslora", default=False))
        return rank, alpha / (math.sqrt(rank) if stabilised else rank)

    def targets_parameter(self, path: str) -> bool:
        return any(f".{path}".endswith(f".{t}") for t in self._settings.names("target_parameters"))

    def targets_every(self, linear: str) -> bool:
        """Whether every module of that name is adapted, in a layer where any is."""
        targets = self._settings.values.get("target_modules")
        listed = isinstance(targets, list) and linear in targets
        return listed and not self._settings.values.get("exclude_modules")

    @property
    def version(self) -> tuple[int, ...]:
        """Empty before PEFT 0.18, which began to record it."""
        text = str(self._settings.values.get("peft_version"))
        found = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", text)
        return tuple(map(int, found.groups())) if found else ()

    def _lookup(self, patterns: str, otherwise: str, path: str) -> tuple[Settings, Key]:
        """The first pattern that matches the end of `path` overrides the plain setting."""
        section = self._settings.section(patterns, None)
        for pattern in section.values:
            try:
                if re.match(rf"(.*\.)?({pattern})$", path):
                    return section, key(pattern)
            except (re.error, OverflowError, RecursionError) as error:
                raise section.error(f"{pattern!r} is no regular expression: {error}.") from None
        return self._settings, key(otherwise, default=8)
