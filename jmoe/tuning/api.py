"""`tune` and `explain`, which find a function's jmoe calls by tracing it."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jmoe.backends import BACKENDS
from jmoe.tuning import scope
from jmoe.tuning.buckets import bucket_of, buckets
from jmoe.tuning.key import label
from jmoe.tuning.resolve import Choice, is_tunable
from jmoe.tuning.runner import Runner
from jmoe.tuning.search import Task, across, search
from jmoe.tuning.table import Table


def tune(fn: Callable[..., Any], *args: Any, max_tokens: int | None = None) -> Table:
    """Times tactics for every distinct jmoe call in `fn(*args)`, and returns the best.

    Nothing changes until the table is given to `use_tactics`. Only scratch arrays are used, and
    each problem is timed afresh, whatever tables exist.

    Args:
        fn: Any function, jitted or not. To tune the backward pass too, pass its `jax.grad`.
        args: As for `explain`: shapes will do.
        max_tokens: Also tunes each call for every bucket up to this many tokens (or rows, for a
            grouped matmul). Inside `shard_map` that counts one shard's.
    """
    tasks = find_tasks(fn, args, () if max_tokens is None else buckets(max_tokens))
    if not tasks:
        warnings.warn(
            "tune found nothing to tune: fn makes no jmoe call, or only calls that are empty, "
            "interpreted, batch-invariant or given a tactic.",
            stacklevel=2,
        )
    return Table(entry for entry in search(tasks) if entry)


def explain(fn: Callable[..., Any], *args: Any) -> list[Choice]:
    """The backend and tactic of each distinct jmoe call in `fn(*args)`, in the order of tracing.

    Arrays among `args` may be `jax.ShapeDtypeStruct`s, and are not read. Other arguments reach `fn`
    as they are. Nothing is timed, and nothing runs, unless `args` holds torch tensors: those
    cannot be traced, so `fn` is then called once.
    """
    choices, jaxpr = _record(fn, args)
    # `vmap` traces a call for one example, and then replaces it by one for the whole batch.
    traced = set(_names(jaxpr)) if jaxpr else set()
    kept = [choice for choice in choices if label(choice.problem) in traced]
    return kept or list(choices)  # Calls from torch or under `eval_shape` leave no names.


def find_tasks(
    fn: Callable[..., Any], args: Sequence[Any], more_buckets: Sequence[int] = ()
) -> list[Task]:
    tasks = []
    for choice, runner in _record(fn, args)[0].items():
        if choice.source != "explicit" and is_tunable(choice.problem, choice.backend):
            if reason := runner.refusal(choice.problem.device):
                raise ValueError(f"Nothing can be tuned here: {reason}.")
            task = Task(choice.problem, BACKENDS[choice.backend], runner)
            tasks += across(task, (bucket_of(choice.problem.tokens), *more_buckets))
    return list(dict.fromkeys(tasks))


def _record(
    fn: Callable[..., Any], args: Sequence[Any]
) -> tuple[dict[Choice, Runner], core.Jaxpr | None]:
    """Every choice made while tracing `fn`, and its jaxpr unless it had to be run instead."""
    if not callable(fn):
        raise TypeError(f"fn must be a function that calls jmoe, got {type(fn).__name__}.")
    leaves, tree = jax.tree.flatten(tuple(args))
    kinds = jax.Array | np.ndarray | jax.ShapeDtypeStruct
    arrays = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def call(arrays: dict[int, Any]) -> None:
        fn(*jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]))

    log, torch = scope.Log(), sys.modules.get("torch")
    with scope.entered(scope.current().without_tuner()._replace(log=log)):
        if torch and any(isinstance(leaf, torch.Tensor) for leaf in leaves):
            fn(*args)
            return log.choices, None
        return log.choices, jax.make_jaxpr(call)(arrays)


def _names(jaxpr: core.Jaxpr) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield from re.findall(r"\w+", str(equation.source_info.name_stack))
    for inner in core.subjaxprs(jaxpr):
        yield from _names(inner)
