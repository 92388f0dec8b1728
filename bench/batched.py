"""Time `batched_experts` beside DeepGEMM's masked GEMMs, as vLLM runs them after a dispatch.

    python -m bench.batched --pack vllm.tar.xz [--counts 1,8,32,128] [--padding 512]

The layer is one GPU's share of DeepSeek-V3 in block fp8, and the tokens arrive in fp8.
"""

import argparse
import functools
import importlib
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import torch_bridge
from bench import formats, pack, timing
from bench.__main__ import listed, positive
from bench.checks import check
from bench.formats import BLOCK, FP8, Quantized
from bench.models import SHARE, Model
from bench.results import as_they_come, tabulate
from bench.sides import SIDES

CALLS = 4


class Batch(NamedTuple):
    """What a low-latency dispatcher delivers, with the experts' weights."""

    x: Tensor  # [E, M, D] in fp8, with NaN past the counts.
    scales: Tensor  # [E, M, D / 128].
    counts: Tensor
    mean_count: int
    w1: Quantized
    w2: Quantized

    @property
    def live(self) -> Tensor:
        return torch.arange(self.x.shape[1], device=self.x.device) < self.counts[:, None]


def make_batch(model: Model, mean_count: int, padding: int, device: str = "cuda") -> Batch:
    """The counts have the Poisson distribution that uniform routing gives."""
    generator, (experts, _, width) = torch.Generator(device).manual_seed(0), model.shapes[0]
    w1, w2 = (formats.draw("fp8_block", shape, BLOCK, generator) for shape in model.shapes)
    counts = torch.poisson(w1.scales.new_full((experts,), mean_count), generator)
    x = w1.scales.new_empty(experts, padding, width).normal_(generator=generator)
    scales = torch.empty_like(x[:, :, ::BLOCK]).uniform_(0.5, 1.5, generator=generator)
    batch = Batch(x, scales, counts.clamp(max=padding).int(), mean_count, w1, w2)
    return batch._replace(x=torch.where(batch.live[:, :, None], x, torch.nan).to(FP8))


def expected(batch: Batch) -> Tensor:
    """The live rows' results, in float32."""
    x, results = batch.x.float() * batch.scales.repeat_interleave(BLOCK, dim=2), []
    for expert, count in enumerate(batch.counts.tolist()):
        gate, up = (x[expert, :count] @ batch.w1.decode(expert).T).chunk(2, dim=1)
        results.append((torch.nn.functional.silu(gate) * up) @ batch.w2.decode(expert).T)
    return torch.cat(results)


def on_jmoe(batch: Batch) -> Callable[[], Tensor]:
    return functools.partial(
        torch_bridge.batched_experts,
        *(batch.x, batch.w1.values, batch.w2.values, batch.counts),
        quant_config=formats.quant_config(batch.w1, batch.w2),
        x_scales=batch.scales,
        out=torch.empty_like(batch.x, dtype=torch.bfloat16),
    )


def on_deepgemm(batch: Batch) -> Callable[[], Tensor]:
    """It is not charged for transposing the scales, which a dispatcher can deliver that way."""
    side = importlib.import_module("bench.sides.deepgemm")
    side.set_up()
    rows = batch.x, batch.scales.mT.contiguous().mT
    return functools.partial(side.masked, rows, batch.w1, batch.w2, batch.counts, batch.mean_count)


def measure(batch: Batch, names: Sequence[str]) -> dict[str, object]:
    """One row of the table."""
    entries, right = {"jmoe": on_jmoe, "deepgemm": on_deepgemm}, {"out": expected(batch)}
    graphs = {name: timing.Graph([entries[name](batch)] * CALLS) for name in names}
    for name, graph in graphs.items():
        graph.result.fill_(torch.nan)
        graph.replay()
        check(SIDES[name], {"out": graph.result[batch.live]}, right, fp8=True)
    raced = timing.race({name: {"only": graph} for name, graph in graphs.items()})
    us = {name: times["only"] for name, times in raced.items()}
    row = {"Mean count": batch.mean_count} | {name: f"{us[name]:.1f}" for name in us}
    return row | ({"Lead": f"{us['deepgemm'] / us['jmoe']:.2f}"} if "deepgemm" in us else {})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.batched", description=__doc__)
    add = parser.add_argument
    add("--counts", type=listed(positive), default="1,8,32,128", help="an expert's mean live rows")
    add("--padding", type=positive, default=512, help="each expert's rows in all")
    add("--pack", type=Path, help="vLLM's archive from bench.pack. Without it jmoe runs alone")
    args = parser.parse_args(argv)
    if max(args.counts) > args.padding or args.padding % 4:
        parser.error("--padding must be a multiple of 4, and no less than any count")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU, and torch finds none")
    with tempfile.TemporaryDirectory() as scratch:
        if args.pack:
            pack.activate([args.pack], Path(scratch))
        names = [name for name in ("jmoe", "deepgemm") if not SIDES[name].lacks()]
        batches = (make_batch(SHARE, count, args.padding) for count in args.counts)
        rows = as_they_come(measure(batch, names) for batch in batches)
    print(f"Microseconds on {torch.cuda.get_device_name()}.\n\n{tabulate(rows)}")


if __name__ == "__main__":
    main()
