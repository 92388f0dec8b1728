"""A backend whose tactics can be made to misbehave, and a runner with a scripted clock."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jmoe
from jmoe.tuning import workload
from jmoe.tuning.key import key_of
from jmoe.tuning.runner import JaxRunner

# Values of a tactic's `up`.
NO_COMPILE, NO_MEMORY, ZEROS, NANS, ONE_BAD_ROW, ILLEGAL = range(-6, 0)


@dataclasses.dataclass(frozen=True)
class Toy:
    up: int
    down: int = 0


@dataclasses.dataclass(frozen=True)
class ToyBackend:
    """Grouped matmuls only."""

    tactics: tuple[Toy, ...]
    name: str = "toy"

    def tactic_type(self, problem):
        return Toy

    def candidates(self, problem):
        return self.tactics

    def unsupported(self, problem, tactic=None):
        if tactic and (tactic.up == ILLEGAL or tactic.up + tactic.down > 100):
            return "it is too large"
        return None

    def forward(self, operands, problem, tactic, keep=False):
        out = jax.lax.ragged_dot(operands.lhs, operands.rhs, operands.groups)
        faults = {ZEROS: 0 * out, NANS: out * jnp.nan, ONE_BAD_ROW: out.at[-1].multiply(1.001)}
        return faults.get(tactic.up, out), None


class ScriptedRunner(JaxRunner):
    """Really runs each candidate, but takes its time from `cost(tactic, live tokens)`."""

    def __init__(self):
        super().__init__(jax.devices()[0])
        self.cost = lambda tactic, tokens: 1.0
        self.busy = None
        self.timed = []  # (bucket, tactic)

    __hash__, __eq__, __setattr__ = object.__hash__, object.__eq__, object.__setattr__

    def refusal(self, target):
        return self.busy

    def compile(self, function, specs, cases):
        problem, _, tactic = function.args
        if tactic.up == NO_COMPILE:
            raise NotImplementedError("no lowering")
        return _Scripted(self, problem, tactic, _compiled(problem, tactic))


@functools.cache
def _compiled(problem, tactic):
    """All well-behaved tactics compute the same, so the tests share their executables."""
    if tactic.up >= 0 and tactic != Toy(0):
        return _compiled(problem, Toy(0))
    function = functools.partial(workload.call, problem, ToyBackend(()), tactic)
    return JaxRunner(jax.devices()[0]).compile(function, workload.specs(problem), 2)


@dataclasses.dataclass
class _Scripted:
    runner: ScriptedRunner
    problem: object
    tactic: Toy
    real: object

    def run(self, case):
        if self.tactic.up == NO_MEMORY:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return self.real.run(case)

    def timer(self, cases):
        def seconds(passes):
            self.runner.timed.append((self.problem.tokens, self.tactic))
            return passes * self.runner.cost(self.tactic, int(cases[0]["live_tokens"][0]))

        return seconds


def matmul(lhs, rhs, sizes):
    return jmoe.grouped_matmul(lhs, rhs, sizes, backend="toy")


def arguments(rows=8, seed=0):
    random = np.random.default_rng(seed)
    lhs, rhs = random.normal(size=(rows, 6)), random.normal(size=(2, 6, 10)) / 6**0.5
    sizes = np.array([rows // 3, rows - rows // 3], np.int32)
    return jnp.asarray(lhs, jnp.float32), jnp.asarray(rhs, jnp.float32), jnp.asarray(sizes)


def assert_right(out, lhs, rhs, sizes):
    owners = np.repeat(np.arange(len(sizes)), sizes)
    expected = np.einsum("ri,rio->ro", np.asarray(lhs, np.float64), np.asarray(rhs)[owners])
    assert np.linalg.norm(out - expected) < 1e-5 * np.linalg.norm(expected)


def choice(*args):
    [only] = jmoe.explain(matmul, *(args or arguments()))
    return only.tactic, only.source


def table_for(fn, args, **tactic):
    """A table that gives every call in `fn(*args)` this tactic."""
    choices = jmoe.explain(fn, *args)
    return jmoe.Table({"key": key_of(c.problem, c.backend), "tactic": tactic} for c in choices)


def toy_table(**tactic):
    return table_for(matmul, arguments(), **tactic)
