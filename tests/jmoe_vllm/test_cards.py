"""On which GPUs the plug-in takes layers. Only the kernels can be captured, so XLA will not do."""

import types

import pytest
import torch

from jmoe.device import FORCE_VARIABLE

pytestmark = pytest.mark.vllm


@pytest.fixture
def check(engine, monkeypatch):
    from jmoe_vllm import support

    def check(name, major, minor):
        card = types.SimpleNamespace(name=name, major=major, minor=minor, multi_processor_count=99)
        platform = types.SimpleNamespace(is_cpu=lambda: False, is_cuda=lambda: True)
        monkeypatch.setattr(support, "current_platform", platform)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        try:
            return support._check_device()
        except support.Declined as declined:
            return str(declined)

    return check


def test_a_card_with_no_kernels_keeps_vllms(check):
    assert check("NVIDIA H20", 9, 0) is None
    assert check("NVIDIA L40S", 8, 9) is None
    assert "this is Tesla T4" in check("Tesla T4", 7, 5)


def test_a_forced_card_is_taken(check, monkeypatch):
    monkeypatch.setenv(FORCE_VARIABLE, "A10")
    assert check("NVIDIA H100 80GB HBM3", 9, 0) is None
