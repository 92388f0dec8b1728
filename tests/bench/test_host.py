import torch

import torch_bridge
from bench import host, workloads
from bench.models import Model


def test_spans_join_overlapping_kernels_and_split_at_pauses():
    assert host.spans([(9000, 9004), (0, 30), (10, 20), (35, 50)]) == [50, 4]


def test_jax_is_timed_on_the_same_work():
    model = Model("tiny", 4, 2, 64, 128)
    cases = workloads.make_cases(model, 3, count=2, device="cpu")
    for case, result in zip(cases, host.from_jax(model, cases)(), strict=True):
        expected = workloads.expected(case, model.top_k)["out"]
        assert torch.dist(torch_bridge.to_torch(result).float(), expected) < 1e-2 * expected.norm()
