"""Runs the cells: jmoe is tuned, all cells compile at once, then each has the card to itself."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.floor import Limits, floor_us
from bench.models import Model
from bench.sides import SIDES
from bench.worker import Worker, WorkerError

log = logging.getLogger(__name__)

type Record = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    models: Sequence[Model]
    tokens: Sequence[int]
    routings: Sequence[str]
    sides: Sequence[str]
    table: Path
    train: bool = False
    tune: bool = True
    profile: bool = False
    jobs: int = 1
    timeout: float = 300
    tuning: str = "bench.tactics:Tuning"
    session: str = "bench.session:Session"


class Job:
    """One model at one token count. A side that fails is noted, and the others carry on."""

    def __init__(self, model: Model, tokens: int, settings: Settings) -> None:
        self.model, self.tokens, self.settings = model, tokens, settings
        arguments = (model, tokens, settings.train, settings.table)
        self.worker = Worker(settings.session, *arguments, timeout=settings.timeout)
        self.compile_s: dict[str, float] = {}
        self.failures: dict[str, str] = {}

    def __str__(self) -> str:
        return f"{self.model.name} {self.model.format} T={self.tokens}"

    @property
    def sides(self) -> list[str]:
        """Those that have the model's format, and have not failed."""
        format = self.model.format
        able = (s for s in self.settings.sides if format == "bf16" or format in SIDES[s].formats)
        return [side for side in able if side not in self.failures]

    @contextlib.contextmanager
    def blaming(self, *culprits: str) -> Iterator[None]:
        """Put a failure down to `culprits`, and replace the process if it has been spoilt."""
        try:
            yield
        except WorkerError as error:
            log.error("%s: %s failed: %s", self, ", ".join(culprits) or "a step", error)
            self.failures |= dict.fromkeys(culprits, str(error))
            try:
                if self.worker.running:
                    self.worker.call("ping")
            except WorkerError:
                self.worker.close()

    def compile(self) -> None:
        for side in self.sides:
            with self.blaming(side):
                self.compile_s[side] = self.worker.call("compile", side)
        self.release()
        log.info("%s: compiled", self)

    def release(self) -> None:
        if self.worker.running:
            with self.blaming():
                self.worker.call("release")

    def measure(self, routing: str, limits: Limits) -> Record:
        """One cell of the results."""
        cell: Record = {"model": self.model.name, "format": self.model.format}
        cell |= {"tokens": self.tokens, "routing": routing}
        sides: Record = {}
        with self.blaming(*self.sides):
            statistics, sides = self._race(routing)
            train, touched = self.settings.train, statistics["touched"]
            floor = floor_us(self.model, self.tokens, touched, limits, train=train)
            cell |= statistics | {"floor_us": floor}
        # A process that has been profiled launches more slowly, so this comes after all timing.
        if self.settings.profile and routing == self.settings.routings[-1]:
            for side, result in sides.items():
                with self.blaming():
                    result["kernels"] = self.worker.call("profile", side, result["variant"])
        return cell | {"sides": sides, "failures": dict(self.failures)}

    def _race(self, routing: str) -> tuple[Record, Record]:
        statistics, results = self.worker.call("load", routing), {}
        for side in self.sides:
            with self.blaming(side):
                extra = {"choices": self.worker.call("choices")} if side == "jmoe" else {}
                results[side] = self.worker.call("capture", side) | extra
            if not self.worker.running:  # The other sides' graphs went with the process.
                return self._race(routing)
        for side, times in self.worker.call("race").items():
            best = min(times, key=times.get)
            results[side] |= {"us": times[best], "variant": best, "variants": times}
            results[side]["compile_s"] = self.compile_s[side]
        return statistics, results


def tune(models: Sequence[Model], settings: Settings) -> None:
    """Together if possible, which shares compiles. A model that cannot be tuned runs untuned."""
    arguments = (settings.tokens, settings.train, settings.table)
    timeout = settings.timeout * len(models) * len(settings.tokens)
    worker = Worker(settings.tuning, *arguments, timeout=timeout)
    log.info("tuning %s", ", ".join(f"{model.name} {model.format}" for model in models))
    try:
        with contextlib.closing(worker):
            worker.call("tune", models)
    except WorkerError as error:
        log.error("tuning failed: %s", error)
        if len(models) > 1:
            for model in models:
                tune([model], settings)


def run(settings: Settings, save: Callable[[Record], None]) -> Record:
    """Measure every cell, handing the results so far to `save` after each."""
    if settings.tune:
        tune(settings.models, settings)
    jobs = [Job(model, tokens, settings) for model in settings.models for tokens in settings.tokens]
    results: Record = {"train": settings.train, "sides": list(settings.sides), "cells": []}
    results["models"] = {
        model.name: {key: value for key, value in model._asdict().items() if key != "format"}
        for model in settings.models
    }
    limits = None
    # A waiting process keeps its CUDA context, so only so many can wait at once.
    for wave in itertools.batched(jobs, 2 * settings.jobs):
        with ThreadPoolExecutor(settings.jobs) as pool, contextlib.ExitStack() as cleanup:
            cleanup.callback(_stop, wave, pool)
            list(pool.map(Job.compile, wave))
            if limits is None:
                device, limits, versions = wave[0].worker.call("describe_card")
                results |= {"device": device, "limits": limits._asdict(), "versions": versions}
            for job in wave:
                for routing in settings.routings:
                    cell = job.measure(routing, limits)
                    results["cells"].append(cell)
                    save(results)
                    times = (f"{side} {each['us']:.1f} us" for side, each in cell["sides"].items())
                    log.info("%s %s: %s", job, routing, ", ".join(times))
                job.release()
    return results


def _stop(wave: Sequence[Job], pool: ThreadPoolExecutor) -> None:
    pool.shutdown(wait=False, cancel_futures=True)
    for job in wave:
        job.failures |= dict.fromkeys(job.sides, "stopped")  # Or an interrupted job would go on.
    with ThreadPoolExecutor(len(wave)) as stopping:
        stopping.map(Worker.close, [job.worker for job in wave])
