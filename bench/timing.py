"""The one harness that times every side: CUDA graphs, replayed in turn."""

import gc
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

SCREENING_ROUNDS = 3
FEWEST_ROUNDS, MOST_ROUNDS = 7, 50
BUDGET_US = 150_000
# A variant this much slower than its side's best cannot win, and would only heat the card.
HOPELESS = 1.1


class Graph:
    """Some calls captured together. `result` is what the last one returned in the last replay."""

    def __init__(self, calls: Sequence[Callable[[], Any]]) -> None:
        self.calls = len(calls)
        # Capture allows no compiling or tuning, so the calls' stream sees one of them first.
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            calls[0]()
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        gc.disable()  # Collecting an old graph would invalidate the capture.
        try:
            with torch.cuda.graph(self._graph, stream=stream):
                for call in calls[:-1]:
                    call()
                self.result = calls[-1]()
        finally:
            gc.enable()

    def replay(self) -> float:
        """Run all the calls, and return the microseconds that they took."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end)


def race(sides: Mapping[str, Mapping[str, Graph]]) -> dict[str, dict[str, float]]:
    """The median microseconds per call of every variant of every side.

    A busy card lowers its clock to stay within its power limit, so whoever runs first is
    favoured. Each round therefore replays every graph once, in a new random order.
    """
    samples: dict[str, dict[str, list[float]]] = {
        side: {variant: [] for variant in graphs} for side, graphs in sides.items()
    }
    running = [(side, variant) for side, graphs in sides.items() for variant in graphs]
    shuffle = random.Random(0).shuffle

    def medians(side: str) -> dict[str, float]:
        return {
            variant: statistics.median(times) / sides[side][variant].calls
            for variant, times in samples[side].items()
        }

    for rounds in range(1, MOST_ROUNDS + 1):
        shuffle(running)
        for side, variant in running:
            samples[side][variant].append(sides[side][variant].replay())
        if rounds == SCREENING_ROUNDS:
            running = [
                (side, variant)
                for side, variant in running
                if medians(side)[variant] <= HOPELESS * min(medians(side).values())
            ]
        if rounds >= FEWEST_ROUNDS and all(sum(samples[s][v]) >= BUDGET_US for s, v in running):
            break
    return {side: medians(side) for side in sides}


def peak_bytes(call: Callable[[], Any]) -> int:
    """The most memory that a call holds at once, its results included and its inputs not."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def kernel_times(graph: Graph) -> list[dict[str, Any]]:
    """One call's kernels in launch order, with their median start and length in microseconds."""
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        # The profiler can miss kernels at either edge of its window, so only the second counts.
        graph.replay()
        graph.replay()
        time.sleep(0.01)
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    launches = max(1, math.ceil(len(events) / (2 * graph.calls)))
    calls = list(itertools.batched(events[-launches * graph.calls :], launches))
    if len({tuple(event.name for event in call) for call in calls}) != 1:
        raise RuntimeError(f"the profiler's {len(events)} events do not form equal calls")
    return [
        {
            "name": calls[-1][index].name,
            "start_us": statistics.median(
                call[index].time_range.start - call[0].time_range.start for call in calls
            ),
            "us": statistics.median(call[index].time_range.elapsed_us() for call in calls),
        }
        for index in range(launches)
    ]
