"""Serve a model with random weights in vLLM, with and without jmoe's plug-in, and compare.

    python -m bench.serve [--formats bf16,fp8_block,int4,mxfp4] [--layers 4] [--repeats 12]

mxfp4 is gpt-oss-20b, and the other formats are Qwen3-30B-A3B. All engines share one GPU. They start
side by side, and are then timed one at a time.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from bench.serve import engine, report
from bench.serve.engine import Case
from bench.serve.models import FORMATS, config_of

CASES = *(Case("decode", count) for count in (1, 8, 32, 128)), Case("prefill", 16)
PROFILED = CASES[0], CASES[2], CASES[4]
ROUNDS = 3
# Stock is credited with the best of its default and these, which come with vLLM or are easy to add.
BACKENDS = {"fp8_block": "deep_gemm", "int4": "marlin", "mxfp4": "humming"}
# These start one after another, to time the start-up. The last finds the second's cache on disk.
ALONE = "stock-alone", "jmoe-cold", "jmoe-warm"
_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "CUDA_LOG_FILE": "stderr",  # The driver then names any call of its own that fails.
    # The engines talk to nothing but loopback.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}


class Side:
    """An engine in its own process. Its first failure is recorded, and ends only this engine."""

    def __init__(
        self, format: str, name: str, folder: Path, timeout: float, backend: str | None = None
    ) -> None:
        self.record: dict[str, Any] = {"format": format, "side": name, "backend": backend}
        self._folder, self._timeout = folder / f"{format}-{name}", timeout
        self._folder.mkdir(parents=True)
        environment = {
            **_ENVIRONMENT,
            "JMOE_VLLM": "1" if name.startswith("jmoe") else "0",
            "JMOE_CACHE_DIR": str(folder / ("cache-alone" if name in ALONE else "cache")),
        }
        if name not in ALONE:  # The engines that start together share the cores.
            environment["JMOE_TUNING_WORKERS"] = "4"
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._pool.submit(os.getpid)
        self._imported = self._pool.submit(engine.prepare, environment, self._folder / "log")

    def start(self, layers: int, repeats: int, options: dict[str, Any]) -> Callable[[], None]:
        config = config_of(self.record["format"], layers)
        if backend := self.record["backend"]:
            options = options | {"moe_backend": backend}
        wait = self.submit(engine.start, self._folder, config, repeats, options)
        return lambda: self.record.update(wait() or {}, layers=layers * repeats)

    def submit(self, function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
        """Starts a call. Returns a function that waits for its result, which is None on failure."""
        if "error" in self.record:
            return lambda: None
        future = self._pool.submit(function, *args)
        return lambda: self._result(future)

    def _result(self, future: Future[Any]) -> Any:
        try:
            self._imported.result(self._timeout)
            return future.result(self._timeout)
        except Exception as error:
            self.record["error"] = f"{error!r}{error.__cause__ or ''}"
            self.close()
            return None

    def close(self) -> None:
        """Kills the engine, which may hang, and waits until its memory is free."""
        for child in multiprocessing.active_children():
            if child.pid == self._pid.result():
                child.kill()
        self._pool.shutdown()


def compare(sides: Sequence[Side]) -> None:
    """Takes them in turns, because a card that grows hot lowers its clock."""
    for case in CASES:
        rounds = [[side.submit(engine.measure, case)() for side in sides] for _ in range(ROUNDS)]
        for side, rates in zip(sides, zip(*rounds, strict=True), strict=True):
            if None not in rates:
                side.record.setdefault("tokens_per_s", {})[str(case)] = statistics.median(rates)


def check(races: Sequence[Sequence[Side]]) -> None:
    """Compares the outputs with those of the first side in each race.

    It also runs each case once, for whatever vLLM compiles late.
    """
    waits = [[side.submit(engine.outputs) for side in race] for race in races]
    warming = [side.submit(engine.measure, c) for race in races for side in race for c in CASES]
    for (_, *others), own in zip(races, waits, strict=True):
        stock, *found = (wait() for wait in own)
        for side, outputs in zip(others, found, strict=True):
            if stock and outputs:
                side.record |= report.agreement(stock, outputs)
    for wait in warming:
        wait()


def formats(text: str) -> list[str]:
    if not set(names := text.split(",")) <= set(FORMATS):
        raise argparse.ArgumentTypeError(f"the formats are {', '.join(FORMATS)}, got {text!r}")
    return names


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.serve", description=__doc__)
    add = parser.add_argument
    add("--formats", type=formats, default=FORMATS, help="a comma-separated list")
    add("--skip", nargs="+", default=[], choices=BACKENDS.values(), help="stock's other backends")
    add("--layers", type=int, default=4, help="the layers that have weights of their own")
    add("--repeats", type=int, default=12, help="how often a pass goes through those layers")
    add("--engine", type=json.loads, default={}, help="more arguments of vllm.LLM, as JSON")
    add("--profile", action="store_true", help="also list the kernels of a whole step")
    add("--folder", type=Path, help="a new folder for results.json and the engines' logs")
    add("--timeout", type=float, default=600, help="seconds after which an engine counts as hung")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(arguments)
    folder = args.folder or Path(tempfile.mkdtemp(prefix="jmoe-serve-"))
    print(f"The logs are in {folder}.", file=sys.stderr)
    with contextlib.ExitStack() as stack:

        def spawn(format: str, name: str, backend: str | None = None) -> Side:
            side = Side(format, name, folder, args.timeout, backend)
            stack.callback(side.close)
            return side

        def race(format: str) -> list[Side]:
            name = BACKENDS.get(format)
            other = [spawn(format, f"stock-{name}", name)] if name not in (None, *args.skip) else []
            return [spawn(format, "stock"), *other, spawn(format, "jmoe")]

        # All of them import vLLM at once. They take no GPU memory until they are started.
        races = [*map(race, args.formats)]
        sides = [side for each in races for side in each]
        alone = [spawn(args.formats[0], name) for name in ALONE]
        records = [side.record for side in sides + alone]

        def save() -> None:
            (folder / "results.json").write_text(json.dumps(records, indent=1))

        for wait in [side.start(args.layers, args.repeats, args.engine) for side in sides]:
            wait()
        check(races)
        save()
        for each in races:
            compare(each)
            save()
        for side in alone:
            side.start(1, 1, args.engine)()  # What is compiled does not depend on the depth.
            side.close()
            save()
        for side in sides if args.profile else ():
            side.record["profiles"] = {str(c): side.submit(engine.profile, c)() for c in PROFILED}
            save()
    print(report.tables(records))
    problems = report.problems(records)
    print(*problems, sep="\n", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
