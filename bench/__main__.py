"""Time jmoe beside its peers and the hardware floor, from router logits to output.

The table goes to stdout and progress to stderr. docs/benchmark.md describes the method.
"""

import argparse
import importlib.util
import itertools
import json
import logging
import math
import os
import sys
import tarfile
import tempfile
from collections.abc import Callable, Collection, Sequence
from functools import partial
from multiprocessing import forkserver
from pathlib import Path

from bench import pack, report, runner
from bench.models import (
    ADAPTERS,
    FORMATS,
    LORA_MODELS,
    LORA_RANK,
    LORA_TOKENS,
    NAMES,
    SKEWS,
    TOKENS,
    Task,
    find_models,
)
from bench.sides import FROM_JAX, SERVING, SIDES, TRAINING, Side
from bench.worker import CONTEXT, WorkerError

log = logging.getLogger("bench")
PEERS = [name for name in SIDES | FROM_JAX if name not in ("jmoe", "no_lora")]
AND = "--and"
UNSTORABLE = "D and F must make each row of quantised weights a multiple of 16 bytes"
CELL_OPTIONS = ("models", "format", "tokens", "routing", "peers", "train", "lora")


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


def seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected seconds from 0 up, got {text!r}")
    return float(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    group = parser.add_argument_group("the cells", f"{AND} starts another set of these options")
    add = group.add_argument
    add(
        "--models",
        type=listed(find_models),
        help=f"any of {', '.join(NAMES)}, or sizes as ExKxDxF or, for one of N GPUs' share, "
        f"ExKxDxF/N (default: standard; with --lora, {', '.join(LORA_MODELS)})",
    )
    add(
        "--format",
        type=listed(partial(one_of, FORMATS)),
        help=f"the weights': any of {', '.join(FORMATS)} (default: bf16)",
    )
    add(
        "--tokens",
        type=listed(positive),
        help=f"default: {TOKENS}; with --train, the last; with --lora, {LORA_TOKENS}",
    )
    add(
        "--routing",
        type=listed(partial(one_of, SKEWS)),
        help=f"any of {', '.join(SKEWS)} (default: uniform)",
    )
    add(
        "--peers",
        type=listed(partial(one_of, [*PEERS, "none"])),
        help=f"any of {', '.join(PEERS)}, or none (default: those for serving; with --train, "
        "grouped_mm and sonic; with --jax, tokamax)",
    )
    add("--train", action="store_true", help="time forward plus backward")
    add("--lora", action="store_true", help=f"add {ADAPTERS} adapters of rank {LORA_RANK}")
    add = parser.add_argument_group("the run").add_argument
    add("--pack", type=Path, action="append", default=[], help="an archive from bench.pack")
    add("--jax", action="store_true", help="time calls from JAX, and not from torch")
    add(
        "--sustain",
        type=seconds,
        default=runner.Settings.sustain,
        help="seconds for which each side runs alone in a cell that may reach the power limit",
    )
    add("--no-tune", action="store_true", help="do not tune jmoe first")
    add("--table", type=Path, help="tactics for jmoe; tuning adds those that it lacks")
    add("--profile", action="store_true", help="list each side's kernels with their times")
    add("--json", type=Path, help="write the results here as they come")
    cores = min(16, len(os.sched_getaffinity(0)))
    add("--jobs", type=positive, default=cores, help="processes that compile and capture at once")
    add("--timeout", type=positive, default=300, help="seconds before a step counts as hung")
    return parser


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> list[argparse.Namespace]:
    """A namespace for each set of cells. The last has all of the run's own options."""
    sets = [argparse.Namespace()]
    for index, word in enumerate([AND, *argv]):
        if word == AND:
            kept = {name: v for name, v in vars(sets[-1]).items() if name not in CELL_OPTIONS}
            words = itertools.takewhile(AND.__ne__, argv[index:])
            sets.append(parser.parse_args(list(words), argparse.Namespace(**kept)))
    return sets[1:]


def choose_peers(args: argparse.Namespace, *, jax: bool) -> list[Side]:
    sides = FROM_JAX if jax else SIDES
    usual = ["tokamax"] if jax else [side.name for side in (TRAINING if args.train else SERVING)]
    names = [name for name in args.peers or usual if name != "none"]
    for name in names:
        if name not in sides:
            raise ValueError(f"{name} runs only {'without' if jax else 'with'} --jax")
        if args.train and not sides[name].trains:
            raise ValueError(f"{name} has no backward pass: leave it out of --peers with --train")
    return [sides[name] for name in names]


def choose_tasks(args: argparse.Namespace, *, jax: bool) -> list[Task]:
    formats, adapters = args.format or ["bf16"], ADAPTERS * args.lora
    sets = args.models or map(find_models, LORA_MODELS if args.lora else ["standard"])
    models = dict.fromkeys(model for named in sets for model in named)
    if args.train and args.lora:
        raise ValueError("--train times layers with no adapters: leave out --lora")
    if jax and (formats != ["bf16"] or args.lora or any(model.shards > 1 for model in models)):
        raise ValueError("--jax times whole models in bf16, with no adapters")
    if args.lora and (shares := [model for model in models if model.shards > 1]):
        raise ValueError(f"--lora takes whole models, and {shares[0].name} is one GPU's share")
    counts = args.tokens or (LORA_TOKENS if args.lora else TOKENS[-1:] if args.train else TOKENS)
    stored = [m._replace(format=format, adapters=adapters) for format in formats for m in models]
    if not any(model.storable for model in stored):
        raise ValueError(f"{stored[0].name} in {stored[0].format}: {UNSTORABLE}")
    return [Task(model, tokens, args.train) for model in stored for tokens in counts]


def choose_cells(
    sets: Sequence[argparse.Namespace],
) -> tuple[dict[Task, dict[str, list[str]]], dict[str, str]]:
    """Each cell's sides, and why each peer that a cell lacks is missing.

    A cell that several sets name is raced once, by all of their sides that can run it.
    """
    cells: dict[Task, dict[str, list[str]]] = {}
    missing, jax = {}, sets[-1].jax
    for args in sets:
        sides = [SIDES["jmoe"], *choose_peers(args, jax=jax), *[SIDES["no_lora"]] * args.lora]
        for task in choose_tasks(args, jax=jax):
            if not (model := task.model).storable:
                missing[f"{model.name} in {model.format}"] = UNSTORABLE
                continue
            able = [side for side in sides if side.runs(model)]
            missing |= {side.name: _remedy(side) for side in able if side.lacks()}
            for routing in args.routing or ["uniform"]:
                entered = cells.setdefault(task, {}).setdefault(routing, [])
                entered += [s.name for s in able if s.name not in (*entered, *missing)]
    return cells, missing


def _remedy(side: Side) -> str:
    commands = " and ".join(f"`python -m bench.pack {name}`" for name in side.lacks())
    return f"it is not installed. Run {commands}, and name what that writes with --pack"


def write_json(path: Path | None, results: runner.Record) -> None:
    if path is not None:
        partial_file = path.with_name(f"{path.name}.partial")
        partial_file.write_text(json.dumps(results, indent=1) + "\n")
        partial_file.replace(path)


def benchmark(sets: Sequence[argparse.Namespace], scratch: Path) -> runner.Record:
    args = sets[-1]
    for path in filter(None, (args.json, args.table)):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"expected a file in an existing folder, got {path}")
    if args.no_tune and args.table and not args.table.exists():
        raise ValueError(f"{args.table} does not exist: leave out --no-tune to create it")
    if not all(map(importlib.util.find_spec, ("torch", "triton"))):
        raise ValueError("the benchmark needs torch and Triton: pip install '.[bench]'")
    if args.jax and args.profile:
        raise ValueError(
            "--profile lists the kernels of a CUDA graph, so it does not go with --jax"
        )
    choose_cells(sets)  # To refuse bad options before the wait.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    CONTEXT.set_forkserver_preload(["bench.session", "torch_bridge.runtime.call", "torch._dynamo"])
    forkserver.ensure_running()  # It imports those while the packs are opened.
    pack.activate(args.pack, scratch)
    tasks, missing = choose_cells(sets)
    for name, why in missing.items():
        log.warning("%s is left out: %s", name, why)
    settings = runner.Settings(
        tasks=tasks,
        table=args.table or scratch / "tactics.json",
        tune=not args.no_tune,
        profile=args.profile,
        jobs=args.jobs,
        timeout=args.timeout,
        sustain=args.sustain,
        jax=args.jax,
        missing=missing,
        session="bench.jax_session:JaxSession" if args.jax else runner.Settings.session,
    )
    return runner.run(settings, partial(write_json, args.json))


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    sets = parse(parser, sys.argv[1:] if argv is None else argv)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", datefmt="%X"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            results = benchmark(sets, Path(scratch))
    except (ValueError, OSError, tarfile.TarError, WorkerError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    except KeyboardInterrupt:
        return 130
    print(report.markdown(results))
    return int(any(cell["failures"] for cell in results["cells"]))


if __name__ == "__main__":
    sys.exit(main())
