import contextlib
import os
import struct
from concurrent.futures import Future

import pytest
import torch

from jmoe.device import H100
from tests.torch_bridge.oracle import CPU, GPU
from torch_bridge.launcher import plugin, program
from torch_bridge.runtime import bucket, call


@pytest.fixture(params=[CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def place(request):
    """Float32 on the CPU, through DLPack and XLA, and bfloat16 on the GPU, through the launcher."""
    return request.param


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    """Keeps lowered kernels out of the home folder. The workers of one run share theirs."""
    root = tmp_path_factory.getbasetemp()
    shared = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    monkeypatch.setenv("JMOE_CACHE_DIR", str(shared / "jmoe-cache"))
    torch.manual_seed(0)


@pytest.fixture
def compiled(monkeypatch):
    """The inputs of every executable that is built during the test, which starts with none."""
    built = []

    def recording(kind, inputs_of):
        return lambda *args: built.append(inputs_of(*args)) or kind(*args)

    monkeypatch.setattr(bucket, "Jitted", recording(bucket.Jitted, lambda _, specs, __: specs))
    monkeypatch.setattr(bucket, "Launched", recording(bucket.Launched, lambda s, *_: s.inputs))
    for cache in bucket.bucket_for, call._site:
        cache.cache_clear()
    yield built
    for cache in bucket.bucket_for, call._site:
        cache.cache_clear()


@pytest.fixture
def stand_in(monkeypatch):
    """Has every kernel run as the given function of its buffers' addresses."""

    def install(function):
        kernel = Future()
        kernel.set_result(lambda _, words: function(*struct.unpack(f"{len(words) // 8}Q", words)))
        monkeypatch.setattr(plugin, "compile_kernel", lambda module, device: kernel)
        monkeypatch.setattr(plugin, "context_of", lambda device: contextlib.nullcontext())
        monkeypatch.setattr(program, "current_stream", lambda device: 0)

    return install


@pytest.fixture
def launches(stand_in, monkeypatch, compiled):
    """Sends CPU tensors the way of an H100's, and lists the addresses that each kernel is given."""
    found = []
    stand_in(lambda *addresses: found.append(addresses))
    monkeypatch.setattr(bucket, "device_of", lambda device: H100)
    monkeypatch.setattr(
        bucket.Bucket, "_is_launched", lambda self, chosen: chosen.backend == "pallas"
    )
    return found
