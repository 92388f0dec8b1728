"""Checks and times compiled candidates against the heuristic's."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jmoe.backends import Tactic
from jmoe.problem import Problem
from jmoe.tuning import workload
from jmoe.tuning.runner import Buffer, Case, Executable, Runner, Timer

# Each of two results may be as far from the oracle as the accuracy contract allows.
_TOLERANCES = {"bfloat16": 2e-2, "float16": 4e-3, "float32": 2e-5}
_FP8_TOLERANCE = 6e-2  # The order of a sum can tip an activation to its other neighbour.
_SAMPLE_SECONDS = 2e-3
LEAST_NOISE = 0.01  # What differs between runs, such as addresses, does not show within one.


class Timing(NamedTuple):
    """For each live token count."""

    seconds: np.ndarray
    ratio: np.ndarray  # To the baseline's time.
    noise: np.ndarray  # Two standard errors of that ratio, and at least LEAST_NOISE.


def race(
    problem: Problem,
    runner: Runner,
    entrants: dict[Tactic, Executable],
    live_counts: tuple[int, ...],
    rounds: int,
    skipped: dict[Tactic, str],
) -> dict[Tactic, Timing]:
    """Times the entrants whose results match the first one's, and adds the rest to `skipped`.

    The first is the baseline, and its failure is raised. `live_counts` starts with a full batch.
    """
    with runner.exclusive():
        cases = workload.scratch(problem, runner, live_counts)
        timers = _checked_timers(problem, runner, entrants, cases, skipped)
        try:
            return _summarize(_sample(timers, rounds, skipped), len(cases[0]))
        finally:
            del cases, timers  # The next process to take the device may need the memory.


@contextlib.contextmanager
def skipping(tactic: Tactic, skipped: dict[Tactic, str]) -> Iterator[None]:
    """Compilers, drivers and allocators raise errors of every type, so all count as a failure."""
    try:
        yield
    except Exception as error:
        skipped[tactic] = summary(error)


def summary(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _checked_timers(
    problem: Problem,
    runner: Runner,
    entrants: dict[Tactic, Executable],
    cases: list[list[Case]],
    skipped: dict[Tactic, str],
) -> dict[Tactic, list[Timer]]:
    (first, baseline), *others = entrants.items()
    checked, decoy, *_ = cases[0]
    expected = baseline.run(checked)
    scales = [_row_scales(runner, array) for array in expected]
    fp8 = any(scheme and scheme.rows for scheme in (problem.w1_format, problem.w2_format))
    tolerance = _FP8_TOLERANCE if fp8 else _TOLERANCES[problem.dtype]
    tolerance *= 2 if problem.direction == "backward" else 1
    timers = {first: [baseline.timer(calls) for calls in cases]}
    for tactic, executable in others:
        with skipping(tactic, skipped):
            # Else a kernel that leaves memory unwritten would inherit the right answer there.
            baseline.run(decoy)
            for array, wanted, scale in zip(executable.run(checked), expected, scales, strict=True):
                error = np.max(runner.row_norms(array, minus=wanted) / scale)
                if not error < tolerance:
                    raise ArithmeticError(f"a row of its result is wrong by {error:.2g}")
            timers[tactic] = [executable.timer(calls) for calls in cases]
    return timers


def _row_scales(runner: Runner, expected: Buffer) -> np.ndarray:
    """Row by row, so that one bad token shows among thousands. Empty rows take the typical norm."""
    norms = runner.row_norms(expected)
    typical = math.sqrt(np.mean(np.square(norms)))
    if not 0 < typical < math.inf:
        raise ArithmeticError("its result is all zeros or not finite, so none can be checked")
    return np.maximum(norms, typical)


def _sample(
    timers: dict[Tactic, list[Timer]], rounds: int, skipped: dict[Tactic, str]
) -> dict[Tactic, np.ndarray]:
    """Seconds for one pass, [round, live count], with the baseline first.

    Entrants take turns, in alternating order, because a card slows down as it meets its power
    limit. An extra first round warms everything up.
    """
    baseline = next(iter(timers))
    passes = math.ceil(_SAMPLE_SECONDS / min(timers[baseline][0](1) for _ in range(2)))
    samples: dict[Tactic, list[list[float]]] = {tactic: [] for tactic in timers}
    for number in range(1 + rounds):
        for tactic in list(timers)[:: (-1) ** number]:
            if tactic not in skipped:
                with contextlib.nullcontext() if tactic == baseline else skipping(tactic, skipped):
                    samples[tactic].append([timer(passes) / passes for timer in timers[tactic]])
    return {tactic: np.array(rows[1:]) for tactic, rows in samples.items() if tactic not in skipped}


def _summarize(samples: dict[Tactic, np.ndarray], calls: int) -> dict[Tactic, Timing]:
    baseline, timings = next(iter(samples.values())), {}
    for tactic, seconds in samples.items():
        ratios = seconds / baseline
        ratio = np.median(ratios, axis=0)
        # A median's standard error is 1.86 median absolute deviations over the root of the count.
        error = 1.86 * np.median(abs(ratios - ratio), axis=0) / math.sqrt(len(ratios))
        noise = np.maximum(2 * error, LEAST_NOISE)
        timings[tactic] = Timing(np.median(seconds, axis=0) / calls, ratio, noise)
    return timings
