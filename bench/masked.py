"""Check that `masked_matmul`'s time follows the counts and not the padding.

    python -m bench.masked [--counts 8,128,512] [--padding 512,4096]

It times the up projection of one GPU's share of DeepSeek-V3, in bf16 and block fp8.
"""

import argparse
import functools
import itertools
from collections.abc import Sequence

import jax
import torch
from torch import Tensor

import jmoe
from bench import formats, timing
from bench.__main__ import listed, positive
from bench.checks import FP8_ROUNDING, relative_error
from bench.models import SHARE
from bench.results import table
from bench.sides import JMOE
from torch_bridge.launch import Function, device_of

CALLS = 4


def product(lhs: jax.Array, counts: jax.Array, *rhs: jax.Array) -> jax.Array:
    """`rhs` is a plain weight, or block fp8's values and scales."""
    weight = jmoe.QuantizedWeight("fp8_block", *rhs) if len(rhs) == 2 else rhs[0]
    return jmoe.masked_matmul(lhs, weight, counts, layout="out_in", backend="pallas")


def measure(counts: Sequence[int], paddings: Sequence[int]) -> list[list[object]]:
    """A row for each format and count. The padding holds NaN."""
    device = torch.device("cuda", torch.cuda.current_device())
    generator, (shape, _) = torch.Generator(device).manual_seed(0), SHARE.shapes
    stored = formats.draw("fp8_block", shape, formats.BLOCK, generator)
    plain = torch.stack([stored.decode(expert).bfloat16() for expert in range(shape[0])])
    weights = {"bf16": [plain], "fp8_block": [stored.values, stored.scales]}
    sizes = {n: torch.full(shape[:1], n, dtype=torch.int32, device=device) for n in counts}
    padded = {rows: plain.new_empty(shape[0], rows, shape[2]) for rows in paddings}
    for lhs in padded.values():
        lhs.fill_(torch.nan)[:, : max(counts)].normal_(generator=generator)
    with jmoe.device.target(device_of(device)):
        functions = {
            (format, rows): Function(product, lhs, sizes[counts[0]], *weights[format])
            for format, (rows, lhs) in itertools.product(weights, padded.items())
        }

    def check(result: Tensor, lhs: Tensor, count: int, fp8: bool) -> None:
        error = relative_error(result[:, :count], lhs[:, :count] @ plain.mT)
        if not error < JMOE.tolerance + FP8_ROUNDING * fp8:
            raise ArithmeticError(f"the result is wrong: relative error {error:.2g}")

    found: list[list[object]] = []
    for format, count in itertools.product(weights, counts):
        graphs = {}
        for rows, lhs in padded.items():
            call = functools.partial(functions[format, rows], lhs, sizes[count], *weights[format])
            graphs[str(rows)] = {"only": (graph := timing.Graph([call] * CALLS))}
            graph.result.fill_(torch.nan)
            graph.replay()
            check(graph.result, lhs, count, format != "bf16")
        times = [side["only"] for side in timing.race(graphs).values()]
        spread = f"{max(times) / min(times):.2f}"
        found.append([format, count, *(f"{us:.1f}" for us in times), spread])
    return found


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.masked", description=__doc__)
    add = functools.partial(parser.add_argument, type=listed(positive))
    add("--counts", default="8,128,512", help="each expert's live rows")
    add("--padding", default="512,4096", help="each expert's rows in all")
    args = parser.parse_args(argv)
    if max(args.counts) > min(args.padding):
        parser.error("no count may be more than the least --padding")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU, and torch finds none")
    rows = measure(args.counts, args.padding)
    print(f"Microseconds on {torch.cuda.get_device_name()}.\n")
    columns = [f"Padded to {padding}" for padding in args.padding]
    print(table(["Format", "Count", *columns, "Most over least"], rows))


if __name__ == "__main__":
    main()
