"""The device work, one task at a time. Each session has a process to itself."""

import gc
import importlib.metadata
import logging
import random
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

import jmoe
from bench import timing, workloads
from bench.checks import check
from bench.floor import Limits, Work
from bench.limits import measure_limits
from bench.models import Task
from bench.sides import SIDES, Layer
from bench.workloads import Case

log = logging.getLogger(__name__)


def step(layer: Layer, case: Case) -> dict[str, Tensor]:
    """What is timed: the layer, and in training its backward pass."""
    # Autograd ties a leaf to the stream of its first use, which would break a later capture.
    leaves = {name: t.detach().requires_grad_(t.requires_grad) for name, t in case.tensors.items()}
    case = case._replace(**leaves)
    return workloads.with_gradients(layer(case), case)


class Session:
    """Steps that the runner calls. All but `race` and `describe_card` can share the card."""

    task: Task

    def __init__(self, table: Path) -> None:
        self.table = table
        self.cases: list[Case] = []
        self.expected: dict[bool, dict[str, Tensor]] = {}  # By whether adapters are ignored.
        self.graphs: dict[str, dict[str, timing.Graph]] = {}

    def describe_card(self) -> tuple[str, int, Limits, dict[str, str]]:
        versions = {name: importlib.metadata.version(name) for name in ("jax", "torch", "triton")}
        card, limits = torch.cuda.get_device_properties(), measure_limits()
        self.release()
        return card.name, card.total_memory, limits, versions

    def compile(self, task: Task, side: str) -> float:
        """Call every variant of a side once, and return the seconds that this took."""
        model, tokens, train = task
        self.cases = self.cases or workloads.make_cases(model, tokens, train=train, count=1)
        layers = list(SIDES[side].variants(model, tokens).items())
        # Sessions share Triton's disk cache. In different orders they divide the compiling.
        random.SystemRandom().shuffle(layers)
        [case], start = SIDES[side].prepare(self.cases), time.perf_counter()
        with jmoe.autotune(False, cache=self.table), SIDES[side].rehearsal():
            for label, layer in layers:
                try:
                    step(layer, case)
                except OutOfResources as error:
                    log.warning("%s cannot run %s on this card: %s", side, label, error)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def choices(self) -> list[dict[str, str]]:
        """The tactics that jmoe takes for the loaded cell, and where it finds them."""
        [layer] = SIDES["jmoe"].variants(self.task.model, self.task.tokens).values()
        with jmoe.autotune(False, cache=self.table):
            choices = jmoe.explain(step, layer, self.cases[0])
        return [
            {"backend": c.backend, "tactic": str(c.tactic), "source": c.source} for c in choices
        ]

    def load(self, task: Task, routing: str) -> Work:
        """Make the inputs that all sides will meet, and describe their routing."""
        self.task, (model, tokens, train) = task, task
        self.cases = workloads.make_cases(model, tokens, routing, train=train)
        self.expected, self.graphs = {}, {}
        return workloads.routing_statistics(self.cases, model.top_k)

    def capture(self, name: str) -> dict[str, Any]:
        """Enter a side in the race, once a replay of each of its graphs has proved right."""
        side, (model, tokens, _) = SIDES[name], self.task
        graphs: dict[str, timing.Graph] = {}
        errors, expected = [], self._expected(side.ignores_adapters)
        cases = side.prepare(self.cases)
        graph = next((g for entered in self.graphs.values() for g in entered.values()), None)
        with jmoe.autotune(False, cache=self.table):
            for label, layer in side.variants(model, tokens).items():
                try:
                    graph = timing.Graph([partial(step, layer, c) for c in cases], graph)
                except OutOfResources:
                    continue
                # The graph's memory may hold a right answer that an earlier side left there.
                for result in graph.result.values():
                    result.fill_(torch.nan)
                graph.replay()
                errors.append(check(side, graph.result, expected, fp8=model.fp8))
                graph.result.clear()  # The next graph can have that memory too.
                graphs[label], runnable = graph, layer
            if not graphs:
                raise RuntimeError("no variant fits this card")
            peak = timing.peak_bytes(partial(step, runnable, cases[0]))
        torch.cuda.synchronize()
        self.graphs[name] = graphs
        return {"error": max(errors), "peak_bytes": peak}

    def _expected(self, plain: bool) -> dict[str, Tensor]:
        if plain not in self.expected:
            case = self.cases[-1].without_adapters if plain else self.cases[-1]
            self.expected[plain] = workloads.expected(case, self.task.model.top_k)
            torch.cuda.empty_cache()
        return self.expected[plain]

    def race(self) -> dict[str, dict[str, float]]:
        return timing.race(self.graphs)

    def profile(self, side: str, variant: str) -> list[dict[str, Any]]:
        return timing.kernel_times(self.graphs[side][variant])

    def release(self) -> None:
        """Give all memory back to the card."""
        self.cases, self.expected, self.graphs = [], {}, {}
        gc.collect()
        gc.freeze()  # What is left is compiled code, which later collections need not walk.
        torch.cuda.empty_cache()

    def ping(self) -> None:
        """Raises if a kernel has faulted, after which CUDA does nothing more in this process."""
        if not torch.cuda.is_available():
            raise ValueError("the benchmark needs a CUDA GPU, and torch finds none")
        torch.cuda.synchronize()
