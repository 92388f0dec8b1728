"""The launcher on cards other than Hopper. Host functions stand in for the compiled kernels."""

import types

import pytest
import torch

from jmoe.device import CARDS, FORCE_VARIABLE, H100
from tests.torch_bridge.oracle import HALF, K, leaves
from torch_bridge import fused_moe, fused_topk
from torch_bridge.launcher import plugin, program
from torch_bridge.runtime import bucket, call


@pytest.fixture
def modules_on(launches, monkeypatch):
    """Runs a function as on some card, and returns the modules that it had compiled."""
    stand_in = plugin.compile_kernel

    def run(card, function):
        modules = []
        monkeypatch.setattr(bucket, "device_of", lambda device: card)
        monkeypatch.setattr(
            plugin, "compile_kernel", lambda m, d: modules.append(m) or stand_in(m, d)
        )
        for cache in bucket.bucket_for, call._site:
            cache.cache_clear()
        function()
        return modules

    return run


def route():
    x = HALF.normal(5, 128)
    fused_topk(x, x, K, True)


def test_a_card_never_gets_the_kernels_that_were_kept_on_disk_for_another(modules_on):
    cards = H100, CARDS["A100"], H100.forcing("A10"), H100
    overlaps = [b"uses_pdl" in b"".join(modules_on(card, route)) for card in cards]
    assert overlaps == [True, False, False, True]


@pytest.mark.slow
def test_a_layer_and_its_gradients_are_launched_as_kernels_alone(modules_on, launches):
    def train():
        fused_moe(*leaves(*HALF.layer(5)), K).sum().backward()

    modules = modules_on(CARDS["A10"], train)
    assert len(launches) == len(modules) > 8
    assert not [m for m in modules for word in (b"wgmma", b"uses_pdl", b"elect.sync") if word in m]


def test_the_variable_forces_torchs_card_too(monkeypatch):
    card = types.SimpleNamespace(name=H100.kind, major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setenv(FORCE_VARIABLE, "A10")
    assert program.device_of(torch.device("cuda", 0)) == H100.forcing("A10")
