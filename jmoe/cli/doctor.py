"""Say which backend this machine gets, and why."""

import argparse
import importlib.metadata
import os
import platform
import shutil

from jmoe import activations, device
from jmoe.backends import BACKENDS
from jmoe.checks import DTYPES
from jmoe.cli.common import print_fields
from jmoe.device import Device
from jmoe.problem import Problem

PLUGINS = ("jax-cuda13-plugin", "jax-cuda12-plugin")
EXTRAS = {"torch": "torch", "safetensors": "checkpoints", "flax": "flax"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command takes none."""


def run(args: argparse.Namespace) -> int:
    print_fields({"python": platform.python_version(), "jax": _version("jax")})
    for package, extra in EXTRAS.items():
        print_fields(
            {package: _version(package) or f"missing. In the checkout: pip install '.[{extra}]'"}
        )
    try:
        card = device.current()
    except RuntimeError as error:
        print_fields({"device": f"none, because JAX cannot start: {error}"})
        return 1
    details = f", compute capability {card.capability}, {card.cores} SMs" if card.capability else ""
    print_fields({"device": card.kind + details})
    print_fields({dtype: _backend(card, dtype) for dtype in DTYPES})
    return 0


def _backend(card: Device, dtype: str) -> str:
    if card.platform not in ("cuda", "gpu"):
        return f"xla, because {_why_no_gpu()}"
    problem = Problem(
        device=card,
        op="experts",
        tokens=128,
        model=1024,
        hidden=512,
        experts=32,
        global_experts=32,
        top_k=8,
        dtype=dtype,
        layout="in_out",
        gate="first",
        activation=activations.resolve("silu", gated=True),
    )
    if reason := BACKENDS["pallas"].unsupported(problem):
        return f"xla, because {reason}"
    return "pallas, because this is a Hopper GPU (widths must be multiples of 64)"


def _why_no_gpu() -> str:
    platforms = os.environ.get("JAX_PLATFORMS", "")
    if not shutil.which("nvidia-smi"):
        return "there is no NVIDIA driver, and the Pallas kernels need a Hopper GPU"
    if not any(map(_version, PLUGINS)):
        return "JAX's CUDA plugin is missing. In the checkout: pip install '.[cuda]'"
    if platforms and platforms.partition(",")[0] not in ("cuda", "gpu"):
        return f"JAX_PLATFORMS={platforms} keeps JAX off the GPU"
    return "JAX's CUDA plugin finds no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
