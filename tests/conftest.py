"""Settings for every test: which devices JAX sees, and what is skipped without a GPU."""

import functools
import gc
import os
import shutil
import subprocess
from pathlib import Path

# These must be set before JAX starts a backend.
# Several xdist workers, and torch, share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tests spend far longer compiling than running, and XLA's older CPU emitters take half the time.
if shutil.which("nvidia-smi"):
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters "
        "--xla_gpu_autotune_level=0",
    )
else:
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters "
        "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true",
    )
    # The CUDA plugin then loads without a driver, which compiling for an H100 relies on.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")

import hypothesis
import jax
import pytest

from jmoe import device
from jmoe.pallas.backend import GENERATIONS

# The sharding tests need several devices. Other tests use the first.
jax.config.update("jax_num_cpu_devices", 8)

hypothesis.settings.register_profile(
    "jmoe",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("jmoe")


@functools.cache
def has_gpu():
    """Asks the driver, since JAX falls back to the CPU when it fails to start on a GPU."""
    hidden = (
        os.environ.get("JAX_PLATFORMS") == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    )
    if hidden or not shutil.which("nvidia-smi"):
        return False
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    found = subprocess.run(query, capture_output=True, text=True).stdout.split()
    return any(capability in GENERATIONS for capability in found)


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk all of torch and JAX."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not has_gpu():
            pytest.skip("needs a GPU that has kernels")
        if device.current().platform != "cuda":
            pytest.fail(f"this machine has a GPU, but JAX is using {jax.devices()[0]}")
    if item.get_closest_marker("hopper") and (card := device.current()).sm not in (0, 90):
        pytest.skip(f"is for Hopper's own kernels, not those of the {card.name}")


def pytest_runtest_teardown():
    """Each compiled CPU program maps some memory, and Linux allows a process 65530 maps."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 50_000:
        jax.clear_caches()
        gc.collect()
