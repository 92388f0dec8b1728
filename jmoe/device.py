"""The card that a call is prepared for."""

import dataclasses
from contextlib import AbstractContextManager
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Device:
    platform: str  # "cuda", "cpu", ...
    kind: str  # The name that the driver reports.
    capability: str = ""  # CUDA's compute capability, such as "9.0".
    cores: int = 1  # Streaming multiprocessors.

    @property
    def is_hopper(self) -> bool:
        return self.platform == "cuda" and self.capability == "9.0"


H100 = Device("cuda", "NVIDIA H100 80GB HBM3", "9.0", 132)

# A user context is part of jit's cache key, so one function can be traced for several cards.
_target = jax.make_user_context(None)


def target(device: Device) -> AbstractContextManager[Any]:
    """Prepares calls for `device`, for callers such as torch whose GPU JAX does not see."""
    return _target(device)


def current() -> Device:
    """The targeted device, or else JAX's default one."""
    if _target.value is not None:
        return _target.value
    default = jax.config.jax_default_device
    if default is None or isinstance(default, str):
        default = jax.local_devices(backend=default)[0]
    capability = getattr(default, "compute_capability", "")
    if default.platform == "gpu" and "." in capability:  # AMD's look like "gfx942".
        return Device("cuda", default.device_kind, capability, default.core_count)
    return Device(default.platform, default.device_kind)
