import pytest
import torch

from bench import batched, block
from bench.checks import check
from bench.models import Model
from bench.sides import JMOE


@pytest.fixture(autouse=True)
def few_layers(monkeypatch):
    monkeypatch.setattr(block, "LAYERS", 2)


@pytest.mark.parametrize(
    "format",
    [
        "bf16",
        "nvfp4",
        *(
            pytest.param(f, marks=pytest.mark.slow)
            for f in ("fp8_tensor", "fp8_channel", "fp8_block", "int8", "int4", "mxfp4")
        ),
    ],
)
def test_each_part_of_the_block_is_checked_apart_and_in_a_scan(format):
    runs = dict(block.checked_runs(Model("small", 4, 2, 256, 128, format), 3, "cpu"))
    assert {way: [len(run()) for run in parts.values()] for way, parts in runs.items()} == {
        "apart": [2] * 3,
        "scan": [2] * 3,
    }


def test_a_block_that_loses_its_shared_expert_is_not_timed(monkeypatch):
    monkeypatch.setitem(block.PARTS, "shared", block.PARTS["router"])
    with pytest.raises(ArithmeticError, match="out is wrong"):
        next(block.checked_runs(Model("small", 4, 2, 256, 128), 3, "cpu"))


def test_a_dispatchers_batch_has_uneven_counts_and_poisoned_padding():
    batch = batched.make_batch(Model("small", 6, 2, 256, 128), 3, 8, "cpu")
    assert len(batch.counts.unique()) > 1
    assert torch.equal(batch.x.float().isnan().any(dim=2), ~batch.live)
    result = batched.on_jmoe(batch)()[batch.live]
    assert check(JMOE, {"out": result}, {"out": batched.expected(batch)}, fp8=True) < 4e-2


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        (batched, "--counts 600", "no less than any count"),
        (batched, "--padding 510", "multiple of 4"),
        (block, "--models deepseek-ep8", "one GPU's share"),
        (block, "--models 8x2x64x24 --format int4", "multiple of 16 bytes"),
    ],
)
def test_bad_options_are_explained(capsys, command, arguments, message):
    with pytest.raises(SystemExit):
        command.main(arguments.split())
    assert message in capsys.readouterr().err
