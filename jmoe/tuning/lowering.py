"""Lowers candidates in worker processes, since tracing a Pallas kernel holds the GIL for seconds.

The workers are plain subprocesses: `multiprocessing` would run the user's script again in each.
"""

import dataclasses
import functools
import os
import pickle
import queue
import subprocess
import sys
import warnings
from typing import Any

import jax

from jmoe import activations
from jmoe.backends import Backend, Tactic
from jmoe.problem import Problem
from jmoe.tuning import workload
from jmoe.tuning.runner import Function

VARIABLE = "JMOE_TUNING_WORKERS"
_MAX_WORKERS = 16  # Each holds a copy of JAX in memory.


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return usable or 1


def worker_count() -> int:
    setting = os.environ.get(VARIABLE, "").strip()
    if not setting:
        return min(cores(), _MAX_WORKERS) if cores() > 2 else 0
    if not setting.isdecimal():
        raise ValueError(f"{VARIABLE} must be a number of processes, or 0, got {setting!r}.")
    return int(setting)


class Workers:
    """Starts a process for each thread that calls `function` while the others are busy."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()

    def function(self, problem: Problem, backend: Backend, tactic: Tactic) -> Function:
        """`workload.call` for this candidate, already lowered if a worker can do that."""
        here = functools.partial(workload.call, problem, backend, tactic)
        spec = problem.activation and problem.activation.spec
        portable = spec is None or type(spec) in (str, activations.SwiGLU)  # Unlike a user's own.
        if not (self._enabled and portable and backend.name == "pallas"):
            return here
        job = pickle.dumps((dataclasses.replace(problem, activation=None), spec, backend, tactic))
        try:
            answer = self._ask(job)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self._enabled = False
            warnings.warn(
                f"jmoe lost a worker process and will tune slowly: {error!r}", stacklevel=2
            )
            return here
        if isinstance(answer, str):
            raise RuntimeError(answer)
        return answer.call

    def close(self) -> None:
        while not self._idle.empty():
            _stop(self._idle.get())

    def _ask(self, job: bytes) -> Any:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            worker = _start()
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(job)
            worker.stdin.flush()
            answer = pickle.load(worker.stdout)
        except BaseException:
            _stop(worker)
            raise
        self._idle.put(worker)
        return answer


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-c", f"import {__name__} as module; module.serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is for the parent, which then stops its workers.
    )


def _stop(worker: subprocess.Popen[bytes]) -> None:
    worker.kill()
    worker.communicate()


def serve() -> None:
    """Answers each job on stdin with a `jax.export.Exported`, or the text of an error."""
    jobs, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not land among the answers.
    while jobs.peek(1):
        job = pickle.load(jobs)
        try:
            answer = pickle.dumps(_export(*job))
        except Exception as error:
            answer = pickle.dumps(f"{type(error).__name__}: {error}")
        answers.write(answer)
        answers.flush()


def _export(problem: Problem, spec: Any, backend: Backend, tactic: Tactic) -> jax.export.Exported:
    if spec is not None:
        activation = activations.resolve(spec, gated=problem.gate is not None)
        problem = dataclasses.replace(problem, activation=activation)
    function = jax.jit(functools.partial(workload.call, problem, backend, tactic))
    exported = jax.export.export(function, platforms=["cuda"])(workload.specs(problem))
    return dataclasses.replace(exported, _get_vjp=None)  # The one field that is a closure.
