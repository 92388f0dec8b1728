"""The device work for one model at one token count. Each session has a process to itself."""

import gc
import importlib.metadata
import logging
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
from bench.floor import Limits
from bench.limits import measure_limits
from bench.models import Model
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
    """Steps that the runner calls. Those before `load` may share the card with other sessions."""

    def __init__(self, model: Model, tokens: int, train: bool, table: Path) -> None:
        self.model, self.tokens, self.table = model, tokens, table
        self.make_cases = partial(workloads.make_cases, model, tokens, train=train)
        self.cases: list[Case] = []
        self.expected: dict[str, Tensor] = {}
        self.graphs: dict[str, dict[str, timing.Graph]] = {}

    def describe_card(self) -> tuple[str, Limits, dict[str, str]]:
        versions = {name: importlib.metadata.version(name) for name in ("jax", "torch", "triton")}
        return torch.cuda.get_device_name(), measure_limits(), versions

    def compile(self, side: str) -> float:
        """Call every variant of a side once, and return the seconds that this took."""
        [case] = self.make_cases(count=1)
        with jmoe.autotune(False, cache=self.table):
            layers = SIDES[side].variants(self.model, self.tokens)
            start = time.perf_counter()
            for label, layer in layers.items():
                try:
                    step(layer, case)
                except OutOfResources as error:
                    log.warning("%s cannot run %s on this card: %s", side, label, error)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def choices(self) -> list[dict[str, str]]:
        """The tactics that jmoe takes for the loaded cell, and where it finds them."""
        [layer] = SIDES["jmoe"].variants(self.model, self.tokens).values()
        with jmoe.autotune(False, cache=self.table):
            choices = jmoe.explain(step, layer, self.cases[0])
        return [
            {"backend": c.backend, "tactic": str(c.tactic), "source": c.source} for c in choices
        ]

    def load(self, routing: str) -> dict[str, float]:
        """Make the inputs that all sides will meet, and describe their routing."""
        self.release()
        self.cases = self.make_cases(routing)
        self.expected = workloads.expected(self.cases[-1], self.model.top_k)
        return workloads.routing_statistics(self.cases, self.model.top_k)

    def capture(self, side: str) -> dict[str, Any]:
        """Enter a side in the race, once a replay of each of its graphs has proved right."""
        graphs, errors = {}, []
        with jmoe.autotune(False, cache=self.table):
            for label, layer in SIDES[side].variants(self.model, self.tokens).items():
                try:
                    graph = timing.Graph([partial(step, layer, case) for case in self.cases])
                except OutOfResources:
                    continue
                # The graph's memory may hold a right answer that an earlier side left there.
                for result in graph.result.values():
                    result.fill_(torch.nan)
                graph.replay()
                errors.append(check(SIDES[side], graph.result, self.expected, fp8=self.model.fp8))
                graphs[label], runnable = graph, layer
            if not graphs:
                raise RuntimeError("no variant fits this card")
            peak = timing.peak_bytes(partial(step, runnable, self.cases[0]))
        self.graphs[side] = graphs
        return {"error": max(errors), "peak_bytes": peak}

    def race(self) -> dict[str, dict[str, float]]:
        return timing.race(self.graphs)

    def profile(self, side: str, variant: str) -> list[dict[str, Any]]:
        return timing.kernel_times(self.graphs[side][variant])

    def release(self) -> None:
        """Give all memory back to the card."""
        self.cases, self.expected, self.graphs = [], {}, {}
        gc.collect()
        torch.cuda.empty_cache()

    def ping(self) -> None:
        """Raises if a kernel has faulted, after which CUDA does nothing more in this process."""
        torch.cuda.synchronize()
