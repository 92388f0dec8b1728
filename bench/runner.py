"""Runs the cells: jmoe is tuned, everything is compiled, then each race has the card to itself."""

import collections
import contextlib
import itertools
import logging
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.floor import Limits, Work, floor_us, power_bound
from bench.models import Task
from bench.sides import SIDES
from bench.worker import Worker, WorkerError

log = logging.getLogger(__name__)

type Record = dict[str, Any]
type Batches = Iterator[list[tuple[Job, str]]]  # Jobs, each with a routing.
type Entrants = Mapping[str, Sequence[str]]  # The sides that race under each routing.


@dataclass(frozen=True)
class Settings:
    tasks: Mapping[Task, Entrants]
    table: Path
    tune: bool = True
    profile: bool = False
    jobs: int = 1
    timeout: float = 300
    sustain: float = 0.8  # Seconds for each side of a cell that may reach the power limit.
    jax: bool = False
    missing: Mapping[str, str] = field(default_factory=dict)  # Peers that are left out, and why.
    tuning: str = "bench.tactics:Tuning"
    session: str = "bench.session:Session"


class Job:
    """A task, in the process that compiled it. A side that fails is noted, and the rest go on."""

    worker: Worker

    def __init__(self, task: Task, entrants: Entrants) -> None:
        self.task, self.entrants = task, entrants
        self.compile_s: dict[str, float] = {}
        self.failures: dict[str, str] = {}
        self.cells: dict[str, Record] = {}
        self._work: Work | None = None  # Of the inputs that the process holds.
        self._entered: Record = {}

    def sides(self, *routings: str) -> list[str]:
        named = dict.fromkeys(side for routing in routings for side in self.entrants[routing])
        return [side for side in named if side not in self.failures]

    @property
    def footprint(self) -> float:
        copies = sum(SIDES[side].repacks for side in self.sides(*self.entrants) if side in SIDES)
        return self.task.footprint + copies * self.task.model.cold_bytes

    def compile(self, worker: Worker) -> None:
        self.worker = worker
        for side in [side for side in self.sides(*self.entrants) if side not in self.compile_s]:
            with self._blaming(side):
                self.compile_s[side] = worker.call("compile", self.task, side)
        self.release()
        seconds = (f"{side} {seconds:.1f} s" for side, seconds in self.compile_s.items())
        log.info("%s: compiled %s", self.task, ", ".join(seconds))

    def compile_alone(self) -> None:
        """Another try for the sides that ran out of memory beside other processes."""
        kept = {side: why for side, why in self.failures.items() if "out of memory" not in why}
        if kept != self.failures:
            self.failures = kept
            self.compile(self.worker)

    def enter(self, routing: str, *, alone: bool = False) -> None:
        """Load the inputs, and capture the sides that can be with the card shared or `alone`."""
        while waiting := [
            side
            for side in self.sides(routing)
            if side not in self._entered and (alone or not _tunes_itself(side))
        ]:
            if self._work is None:
                with self._blaming(*self.sides(routing)):
                    self._work = self.worker.call("load", self.task, routing)
                continue
            with self._blaming(side := waiting[0]):
                extra = {"choices": self.worker.call("choices")} if side == "jmoe" else {}
                self._entered[side] = self.worker.call("capture", side) | extra

    def enter_beside_others(self, routing: str) -> None:
        """What fails here, perhaps for want of memory, is tried again with the card to itself."""
        known = dict(self.failures)
        self.enter(routing)
        if self.failures != known:
            self.worker.close()
            self.failures, self._work, self._entered = known, None, {}

    def race(self, routing: str, limits: Limits, sustain: float) -> None:
        """Adds one cell of the results."""
        self.enter(routing, alone=True)
        (model, tokens, train), sides = self.task, {}
        cell: Record = {"model": model.name, "format": model.format, "adapters": model.adapters}
        cell |= {"train": train, "tokens": tokens, "routing": routing}
        if self._work is not None:
            cell |= self._work._asdict() | {"floor_us": floor_us(self.task, self._work, limits)}
            with self._blaming(*self._entered):
                for side, times in self.worker.call("race").items():
                    best = min(times, key=times.get)
                    timed = {"us": times[best], "variant": best, "variants": times}
                    sides[side] = self._entered[side] | timed | {"compile_s": self.compile_s[side]}
                if sustain and power_bound(self.task, self._work, limits):
                    sides = self._sustained(sides, sustain)
        sides = {side: result for side, result in sides.items() if side not in self.failures}
        failures = {s: why for s, why in self.failures.items() if s in self.entrants[routing]}
        self.cells[routing] = cell | {"sides": sides, "failures": failures}
        times = (f"{side} {each['us']:.1f} us" for side, each in sides.items())
        log.info("%s %s: %s", self.task, routing, ", ".join(times))

    def _sustained(self, sides: Record, seconds: float) -> Record:
        variants = {side: result["variant"] for side, result in sides.items()}
        times = self.worker.call("sustain", variants, seconds)
        return {side: it | {"us": times[side], "burst_us": it["us"]} for side, it in sides.items()}

    def profile(self) -> None:
        """Adds each side's kernels to the last cell."""
        *_, routing = self.entrants
        self.enter(routing, alone=True)
        for side, result in self.cells[routing]["sides"].items():
            with self._blaming():
                result["kernels"] = self.worker.call("profile", side, result["variant"])
        self.release()

    def release(self) -> None:
        self._work, self._entered = None, {}
        if self.worker.running:
            with self._blaming():
                self.worker.call("release")

    @contextlib.contextmanager
    def _blaming(self, *culprits: str) -> Iterator[None]:
        """Put a failure down to `culprits`, and replace the process if it has been spoilt."""
        try:
            yield
        except WorkerError as error:
            log.error("%s: %s failed: %s", self.task, ", ".join(culprits) or "a step", error)
            self.failures |= dict.fromkeys(culprits, str(error))
            try:
                if self.worker.running:
                    self.worker.call("ping")
            except WorkerError:
                self.worker.close()
            if not self.worker.running:  # The inputs and graphs went with the process.
                self._work, self._entered = None, {}


def _tunes_itself(side: str) -> bool:
    return side in SIDES and SIDES[side].tunes_itself


def tune(tasks: Sequence[Task], settings: Settings) -> None:
    """Together if possible, which shares compiles. A model that cannot be tuned runs untuned."""
    worker = Worker(settings.tuning, settings.table, timeout=settings.timeout * len(tasks))
    models = dict.fromkeys(task.model for task in tasks)
    log.info("tuning %s", ", ".join(f"{model.name} {model.format}" for model in models))
    try:
        with contextlib.closing(worker):
            worker.call("tune", tasks)
    except WorkerError as error:
        log.error("tuning failed: %s", error)
        if len(models) > 1:
            for model in models:
                tune([task for task in tasks if task.model == model], settings)


def batches(jobs: Sequence[Job], memory: float) -> Batches:
    """Jobs with a routing, in groups that have a process each and fit in `memory` together."""
    queues: dict[Worker, list[tuple[Job, str]]] = collections.defaultdict(list)
    for job in jobs:
        queues[job.worker] += [(job, routing) for routing in job.entrants]
    while any(queues.values()):
        batch: list[tuple[Job, str]] = []
        room = memory
        for queue in sorted(queues.values(), key=len, reverse=True):
            if fitting := [it for it in queue if not batch or it[0].footprint <= room]:
                queue.remove(fitting[0])
                batch.append(fitting[0])
                room -= fitting[0][0].footprint
        yield batch


def compile_all(jobs: Sequence[Job], workers: Sequence[Worker], pool: ThreadPoolExecutor) -> None:
    """Unlike tasks run together, so that none compiles a kernel that another is working on."""
    shuffled = random.Random(0).sample(jobs, len(jobs))
    # Those with most to compile go first, and the last to start are then soon done.
    slowest_last = sorted(shuffled, key=lambda job: (len(job.sides(*job.entrants)), job.task[1:]))
    queue = collections.deque(slowest_last)

    def drain(worker: Worker, first: Job) -> None:
        first.compile(worker)
        with contextlib.suppress(IndexError):
            while True:
                queue.pop().compile(worker)

    # A job races in the process that compiled it, so none is left without one.
    list(pool.map(drain, workers, [queue.pop() for _ in workers]))
    for job in jobs:
        job.compile_alone()


def _together(
    jobs: Sequence[Job], workers: Sequence[Worker], pool: ThreadPoolExecutor, memory: float
) -> Batches:
    """Yields what is ready to race."""
    compile_all(jobs, workers, pool)
    for batch in batches(jobs, memory / 2):
        list(pool.map(Job.enter_beside_others, *zip(*batch, strict=True)))
        yield batch
        list(pool.map(Job.release, [job for job, _ in batch]))


def _apart(jobs: Sequence[Job], workers: Sequence[Worker], pool: ThreadPoolExecutor) -> Batches:
    """The same for JAX, whose memory comes back only when its process ends."""
    for wave in itertools.batched(jobs, len(workers)):
        list(pool.map(Job.compile, wave, workers))
        for job in wave:
            job.compile_alone()
            for routing in job.entrants:
                yield [(job, routing)]
                job.release()
            job.worker.close()


def run(settings: Settings, save: Callable[[Record], None]) -> Record:
    """Measure every cell, handing the results so far to `save` now and then."""
    jobs = list(itertools.starmap(Job, settings.tasks.items()))
    workers = [
        Worker(settings.session, settings.table, timeout=settings.timeout)
        for _ in jobs[: settings.jobs]
    ]
    sides = dict.fromkeys(side for job in jobs for side in job.sides(*job.entrants))
    results: Record = {"sides": list(sides), "models": {}, "missing": dict(settings.missing)}
    results["from_jax"] = settings.jax
    for model, _, _ in settings.tasks:
        results["models"][model.name] = sizes = model._asdict()
        del sizes["format"], sizes["adapters"]
    with ThreadPoolExecutor(len(workers)) as pool, contextlib.ExitStack() as cleanup:
        cleanup.callback(_stop, jobs, workers)
        list(pool.map(lambda worker: worker.call("ping"), workers))
        log.info("started %d processes for %d tasks", len(workers), len(jobs))
        if settings.tune:
            tune(list(settings.tasks), settings)
        device, memory, limits, versions = workers[0].call("describe_card")
        results |= {"device": device, "limits": limits._asdict(), "versions": versions}
        ready = (
            _apart(jobs, workers, pool) if settings.jax else _together(jobs, workers, pool, memory)
        )
        for batch in ready:
            for job, routing in batch:
                job.race(routing, limits, settings.sustain)
            results["cells"] = [j.cells[r] for j in jobs for r in j.entrants if r in j.cells]
            save(results)
        # A process that has been profiled launches more slowly, so this comes after all timing.
        for job in jobs if settings.profile else ():
            job.profile()
            save(results)
    return results


def _stop(jobs: Sequence[Job], workers: Sequence[Worker]) -> None:
    for job in jobs:  # Or an interrupted one would go on.
        job.failures |= dict.fromkeys(job.sides(*job.entrants), "stopped")
    with ThreadPoolExecutor(len(workers)) as stopping:
        stopping.map(Worker.close, workers)
