"""The name under which a problem's tactic is stored."""

import dataclasses
from typing import Any

from jmoe.problem import Problem
from jmoe.tuning.buckets import bucket_of

_UNKEYED = "max_rows", "masters"


def bucketed(problem: Problem) -> Problem:
    """The problem that stands for every token count in this one's bucket."""
    return dataclasses.replace(problem, tokens=bucket_of(problem.tokens))


def key_of(problem: Problem, backend: str) -> dict[str, Any]:
    """The key for tuning and for look-up alike: the fields of `problem`, as plain JSON.

    Fields that are None, False or 0 are left out. A field added to `Problem` with such a default
    therefore leaves the keys in older tables as they were.
    """
    key = {"device": None, "backend": backend, **vars(bucketed(problem))}
    key |= {"device": problem.device.name, "fp8_backward": problem.fp8_backward}
    key["activation"] = problem.activation and problem.activation.name
    for name in ("w1_format", "w2_format", "x_format"):
        key[name] = key[name] and str(key[name])
    return {name: value for name, value in key.items() if value and name not in _UNKEYED}


def describe(key: dict[str, Any]) -> str:
    return " ".join(name if value is True else f"{name}={value}" for name, value in key.items())


def label(problem: Problem) -> str:
    """Names a call's operations, in profiles and in the jaxpr that `explain` reads."""
    sizes = f"T{problem.tokens}_E{problem.experts}_D{problem.model}_F{problem.hidden}"
    return f"jmoe_{problem.op}_{problem.direction}_{sizes}_K{problem.top_k}"
