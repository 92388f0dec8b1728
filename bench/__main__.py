"""Time jmoe beside its peers and the hardware floor, from router logits to output.

The table goes to stdout and progress to stderr. docs/benchmark.md describes the method.
"""

import argparse
import importlib.util
import json
import logging
import os
import sys
import tarfile
import tempfile
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

from bench import pack, report, runner
from bench.models import FORMATS, NAMES, SKEWS, TOKENS, find_models
from bench.sides import SIDES
from bench.worker import CONTEXT, WorkerError

log = logging.getLogger("bench")
PEERS = [name for name in SIDES if name != "jmoe"]


def listed[T](parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    """An argparse type for comma-separated values."""

    def parse_all(text: str) -> list[T]:
        try:
            items = dict.fromkeys(item.strip() for item in text.split(",") if item.strip())
            if not items:
                raise ValueError("expected at least one value")
            return [parse(item) for item in items]
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_all


def one_of(names: Collection[str], name: str) -> str:
    if name not in names:
        raise ValueError(f"expected any of {', '.join(names)}, got {name!r}")
    return name


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add(
        "--models",
        type=listed(find_models),
        default="standard",
        help=f"any of {', '.join(NAMES)}, or sizes as ExKxDxF (default: standard)",
    )
    add(
        "--format",
        type=listed(partial(one_of, FORMATS)),
        default="bf16",
        help=f"the weights': any of {', '.join(FORMATS)} (default: bf16)",
    )
    add("--tokens", type=listed(positive), help=f"default: {TOKENS}, or the last with --train")
    add(
        "--routing",
        type=listed(partial(one_of, SKEWS)),
        default="uniform",
        help=f"any of {', '.join(SKEWS)} (default: uniform)",
    )
    add(
        "--peers",
        type=listed(partial(one_of, [*PEERS, "none"])),
        help=f"any of {', '.join(PEERS)}, or none (default: vllm; with --train, the others)",
    )
    add("--pack", type=Path, action="append", default=[], help="an archive from bench.pack")
    add("--train", action="store_true", help="time forward plus backward")
    add("--no-tune", action="store_true", help="do not tune jmoe first")
    add("--table", type=Path, help="tactics for jmoe; tuning adds those that it lacks")
    add("--profile", action="store_true", help="list each side's kernels with their times")
    add("--json", type=Path, help="write the results here after every cell")
    cores = min(16, len(os.sched_getaffinity(0)))
    add("--jobs", type=positive, default=cores, help="cells that compile at once")
    add("--timeout", type=positive, default=300, help="seconds before a step counts as hung")
    return parser


def choose_sides(peers: Sequence[str] | None, *, train: bool) -> list[str]:
    """jmoe and the peers that can run here, saying why for each that cannot."""
    sides = ["jmoe"]
    for name in peers or (["grouped_mm", "sonic"] if train else ["vllm"]):
        if name == "none":
            continue
        if train and not SIDES[name].trains:
            raise ValueError(f"{name} has no backward pass: leave it out of --peers with --train")
        if SIDES[name].installed():
            sides.append(name)
        else:
            log.warning(
                "%s is missing and is left out: install it, or run `python -m bench.pack %s` "
                "and give the archive to --pack",
                name,
                name,
            )
    return sides


def write_json(path: Path | None, results: runner.Record) -> None:
    if path is not None:
        partial_file = path.with_name(f"{path.name}.partial")
        partial_file.write_text(json.dumps(results, indent=1) + "\n")
        partial_file.replace(path)


def benchmark(args: argparse.Namespace, scratch: Path) -> runner.Record:
    for path in filter(None, (args.json, args.table)):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"expected a file in an existing folder, got {path}")
    if args.no_tune and args.table and not args.table.exists():
        raise ValueError(f"{args.table} does not exist: leave out --no-tune to create it")
    if args.train and args.format != ["bf16"]:
        raise ValueError("--train times bf16 weights only: leave out --format")
    models = dict.fromkeys(model for named in args.models for model in named)
    if args.format != ["bf16"] and (odd := [m for m in models if (m.width | m.expert_width) % 64]):
        raise ValueError(f"with --format, D and F must be multiples of 64, unlike {odd[0].name}'s")
    for archive in args.pack:
        pack.activate(archive, scratch)
    sides = choose_sides(args.peers, train=args.train)
    if not all(map(importlib.util.find_spec, ("torch", "triton"))):
        raise ValueError("the benchmark needs torch and Triton: pip install '.[bench]'")
    import torch

    if not torch.cuda.is_available():
        raise ValueError("the benchmark needs a CUDA GPU, and torch finds none")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    CONTEXT.set_forkserver_preload(["bench.session", "torch._dynamo"])
    settings = runner.Settings(
        models=[model._replace(format=format) for format in args.format for model in models],
        tokens=args.tokens or (TOKENS[-1:] if args.train else TOKENS),
        routings=args.routing,
        sides=sides,
        table=args.table or scratch / "tactics.json",
        train=args.train,
        tune=not args.no_tune,
        profile=args.profile,
        jobs=args.jobs,
        timeout=args.timeout,
    )
    return runner.run(settings, partial(write_json, args.json))


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", datefmt="%X"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            results = benchmark(args, Path(scratch))
    except (ValueError, OSError, tarfile.TarError, WorkerError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    except KeyboardInterrupt:
        return 130
    print(report.markdown(results))
    return int(any(cell["failures"] for cell in results["cells"]))


if __name__ == "__main__":
    sys.exit(main())
