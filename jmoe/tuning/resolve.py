"""Which tactic a call gets."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Literal

from jmoe.backends import Backend, Tactic
from jmoe.problem import Problem
from jmoe.tuning import folders, scope, tactics
from jmoe.tuning.key import bucketed, describe, key_of
from jmoe.tuning.table import Table, stored_tactic

Source = Literal["explicit", "table", "shipped", "heuristic"]


@dataclasses.dataclass(frozen=True)
class Choice:
    """A call's problem, the backend and tactic that it gets, and where that tactic came from."""

    problem: Problem
    backend: str
    tactic: Tactic
    source: Source


def resolve(problem: Problem, backend: Backend, tactic: Tactic | None = None) -> Choice:
    """The explicit tactic, else the user's tables', else a shipped one, else the heuristic's."""
    if tactic is None:
        choice = _look_up(problem, backend) or _on_miss(problem, backend)
    else:
        choice = _explicit(problem, backend, tactic)
    if log := scope.current().log:
        log.choices[choice] = None
    return choice


def is_tunable(problem: Problem, backend: str) -> bool:
    """No table may sway a batch-invariant call, and the interpreter's speed means nothing."""
    return not problem.batch_invariant and backend != "interpret"


def _explicit(problem: Problem, backend: Backend, tactic: Tactic) -> Choice:
    kind = backend.tactic_type(problem)
    if not isinstance(tactic, kind):
        raise TypeError(
            f'tactic must be a {kind.__module__}.{kind.__name__} for backend "{backend.name}", '
            f"got {tactic!r}. jmoe.explain shows the one that a call gets."
        )
    if reason := backend.unsupported(problem, tactic):
        raise ValueError(f"tactic={tactic} cannot run this call: {reason}. Leave it out.")
    return Choice(problem, backend.name, tactic, "explicit")


def _look_up(problem: Problem, backend: Backend) -> Choice | None:
    if not is_tunable(problem, backend.name):
        return None
    key = key_of(problem, backend.name)
    for table, source in _tables():
        if (fields := stored_tactic(table, key)) is None:
            continue
        try:
            tactic = tactics.decode(backend.tactic_type(problem), fields)
            reason = backend.unsupported(bucketed(problem), tactic)
        except (ValueError, ArithmeticError) as error:  # A file may hold a tile of height 0.
            reason = str(error)
        if not reason:
            return Choice(problem, backend.name, tactic, source)
        warnings.warn(
            f"jmoe is passing over the tuned tactic for {describe(key)}: {reason}. Tune it again.",
            stacklevel=2,
        )
    return None


def _tables() -> Iterator[tuple[Table, Source]]:
    for table in (*scope.current().without_tuner().tables, *folders.user_tables()):
        yield table, "table"
    for table in folders.shipped_tables():
        yield table, "shipped"


def _on_miss(problem: Problem, backend: Backend) -> Choice:
    current = scope.current()
    if is_tunable(problem, backend.name) and current.strict and not current.log:
        raise ValueError(
            f"strict=True, but no table has a tactic for {describe(key_of(problem, backend.name))}."
            " Tune this call, with max_tokens if its token count varies."
        )
    return Choice(problem, backend.name, _heuristic(bucketed(problem), backend), "heuristic")


@functools.lru_cache(maxsize=1024)
def _heuristic(problem: Problem, backend: Backend) -> Tactic:
    return backend.candidates(problem)[0]
