"""The device work, one task at a time. Each session has a process to itself."""

import gc
import importlib.metadata
import logging
import random
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import jmoe
from bench import timing, workloads
from bench.checks import check
from bench.floor import Limits, Work
from bench.limits import measure_limits
from bench.models import Task
from bench.sides import SIDES, Layer, Side
from bench.worker import reason
from bench.workloads import Case
from torch_bridge.launcher.program import device_of

log = logging.getLogger(__name__)


def step(layer: Layer, case: Case) -> dict[str, Tensor]:
    """What is timed: the layer, and in training its backward pass."""
    # Autograd ties a leaf to the stream of its first use, which would break a later capture.
    leaves = {name: t.detach().requires_grad_(t.requires_grad) for name, t in case.tensors.items()}
    case = case._replace(**leaves)
    return workloads.with_gradients(layer(case), case)


def survivors[T](
    variants: Mapping[str, Layer], attempt: Callable[[str, Layer], T]
) -> tuple[dict[str, T], dict[str, str]]:
    """What each variant gave, and why each of the others failed. Raises if all do.

    A peer keeps its other variants, since jmoe would gain by its absence.
    """
    kept, dropped = {}, {}
    for label, layer in variants.items():
        try:
            kept[label] = attempt(label, layer)
        except torch.OutOfMemoryError:  # The runner tries again with the card to itself.
            raise
        except Exception as error:
            dropped[label] = reason(error)
            if len(dropped) == len(variants):
                raise
            log.warning("dropped %s: %s", label, dropped[label])
            torch.cuda.synchronize()  # After a fault in a kernel, no other can run.
    return kept, dropped


class Session:
    """Steps that the runner calls. Those that time something need the card to themselves."""

    sides, device = SIDES, "cuda"
    task: Task

    def __init__(self, table: Path) -> None:
        self.table = table
        self.cases: list[Case] = []
        self.expected: dict[bool, dict[str, Tensor]] = {}  # By whether adapters are ignored.
        self.graphs: dict[str, dict[str, Any]] = {}
        self.last_graph: timing.Graph | None = None

    def describe_card(self) -> tuple[str, int, Limits, dict[str, str]]:
        versions = {name: importlib.metadata.version(name) for name in ("jax", "torch", "triton")}
        card, limits = torch.device("cuda", 0), measure_limits()
        self.release()
        memory = torch.cuda.get_device_properties(card).total_memory
        return device_of(card).name, memory, limits, versions  # The name tells of a forced card.

    def compile(self, task: Task, name: str) -> float:
        """Call every variant of a side once, and return the seconds that this took."""
        self.task, side, (model, tokens, train) = task, self.sides[name], task
        self.cases = self.cases or workloads.make_cases(
            model, tokens, train=train, count=1, device=self.device
        )
        layers = list(side.variants(model, tokens).items())
        # Sessions share the peers' disk caches. In different orders they divide the compiling.
        random.SystemRandom().shuffle(layers)
        [case], start = side.prepare(self.cases), time.perf_counter()
        with jmoe.autotune(False, cache=self.table), side.rehearsal():
            survivors(dict(layers), partial(self._compile, side, case=case))
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        del case
        torch.cuda.empty_cache()
        return seconds

    def _compile(self, side: Side, label: str, layer: Layer, case: Case) -> Any:
        step(layer, case)

    def _traced(self, layer: Layer, case: Case) -> tuple[Any, ...]:
        """The arguments of `jmoe.explain`."""
        return step, layer, case

    def choices(self) -> list[dict[str, str]]:
        """The tactics that jmoe takes for the loaded cell, and where it finds them."""
        side = self.sides["jmoe"]
        [layer] = side.variants(self.task.model, self.task.tokens).values()
        [case] = side.prepare(self.cases[:1])
        with jmoe.autotune(False, cache=self.table):
            choices = jmoe.explain(*self._traced(layer, case))
        return [
            {"backend": c.backend, "tactic": str(c.tactic), "source": c.source} for c in choices
        ]

    def load(self, task: Task, routing: str) -> Work:
        """Make the inputs that all sides will meet, and describe their routing."""
        self.task, (model, tokens, train) = task, task
        self.cases = workloads.make_cases(model, tokens, routing, train=train, device=self.device)
        self.expected, self.graphs, self.last_graph = {}, {}, None
        return workloads.routing_statistics(self.cases, model.top_k)

    def capture(self, name: str) -> dict[str, Any]:
        """Enter a side in the race, with each of its variants whose results prove right."""
        side, model = self.sides[name], self.task.model
        expected, cases = self._expected(side.ignores_adapters), side.prepare(self.cases)

        def checked(label: str, layer: Layer) -> tuple[Any, float, int]:
            graph, results, peak = self._enter(side, label, layer, cases)
            return graph, check(side, results, expected, fp8=model.fp8), peak

        with jmoe.autotune(False, cache=self.table):
            kept, dropped = survivors(side.finalists(model, cases), checked)
        torch.cuda.synchronize()
        graphs, errors, peaks = zip(*kept.values(), strict=True)
        self.graphs[name] = dict(zip(kept, graphs, strict=True))
        return {"error": max(errors), "peak_bytes": min(peaks), "dropped": dropped}

    def _enter(
        self, side: Side, label: str, layer: Layer, cases: list[Case]
    ) -> tuple[Any, dict[str, Tensor], int]:
        """What to replay, its results for the last case, and the peak memory of one step."""
        graph = timing.Graph([partial(step, layer, case) for case in cases], self.last_graph)
        # The graph lets go of its results, so that the next one can have that memory too.
        self.last_graph, results, graph.result = graph, graph.result, None
        for result in results.values():  # An earlier side may have left a right answer there.
            result.fill_(torch.nan)
        graph.replay()
        return graph, results, timing.peak_bytes(partial(step, layer, cases[0]))

    def _expected(self, plain: bool) -> dict[str, Tensor]:
        if plain not in self.expected:
            case = self.cases[-1].without_adapters if plain else self.cases[-1]
            self.expected[plain] = workloads.expected(case, self.task.model.top_k)
            torch.cuda.empty_cache()
        return self.expected[plain]

    def race(self) -> dict[str, dict[str, float]]:
        return timing.race(self.graphs)

    def sustain(self, variants: Mapping[str, str], seconds: float) -> dict[str, float]:
        """jmoe goes last, so that a card that warms up cannot favour it."""
        order = sorted(variants, key="jmoe".__eq__)
        return {
            side: timing.sustained(self.graphs[side][variants[side]], seconds) for side in order
        }

    def profile(self, side: str, variant: str) -> list[dict[str, Any]]:
        return timing.kernel_times(self.graphs[side][variant])

    def release(self) -> None:
        """Give all memory back to the card."""
        self.cases, self.expected, self.graphs, self.last_graph = [], {}, {}, None
        gc.collect()
        gc.freeze()  # What is left is compiled code, which later collections need not walk.
        torch.cuda.empty_cache()

    def ping(self) -> None:
        """Raises if a kernel has faulted, after which CUDA does nothing more in this process."""
        if not torch.cuda.is_available():
            raise ValueError("the benchmark needs a CUDA GPU, and torch finds none")
        torch.cuda.synchronize()
