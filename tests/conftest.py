"""Settings for every test: which devices JAX sees, and what is skipped without a GPU."""

import functools
import os
import shutil

# These must be set before JAX starts a backend.
# Several xdist workers, and torch, share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if not shutil.which("nvidia-smi"):
    # The CUDA plugin then loads without a driver, which compiling for an H100 relies on.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")

import hypothesis
import jax
import pytest

# The sharding tests need several devices. Other tests use the first.
jax.config.update("jax_num_cpu_devices", 4)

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
def has_hopper():
    device = jax.devices()[0]
    return device.platform == "gpu" and device.compute_capability == "9.0"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_hopper():
        pytest.skip("needs a Hopper GPU")
