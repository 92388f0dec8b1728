"""The combine: each token's weighted sum over the rows that its experts produced."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jmoe.pallas.routing.one_token import OneTokenPlan
from jmoe.pallas.routing.plan import Plan
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import THREADS, WARP, Ref, thread_index
from jmoe.pallas.simt.launch import Target, block_index, launch
from jmoe.pallas.simt.slab import PIECE, ROW_THREADS
from jmoe.pallas.simt.warp import divide, live_count
from jmoe.problem import Problem

_BATCH = 8  # The number of rows that a thread keeps in flight.
_PIECES = 4  # The number of pieces of one row that it keeps in flight instead, if it skips choices.
_MANY_ELEMENTS = 2**21  # A smaller result waits for latency, which skipping would lengthen.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CombineInputs:
    """Which rows belong to each token, and their weights."""

    order: Array | OneTokenPlan  # A plan's `row_of_pair`, or a lone token with its own weights.
    weights: Array | None  # [T, K]. None stands for ones.
    live_tokens: Array | None

    @classmethod
    def of(
        cls, plan: Plan | OneTokenPlan, weights: Array | None, live_tokens: Array | None
    ) -> "CombineInputs":
        return cls(plan.row_of_pair if isinstance(plan, Plan) else plan, weights, live_tokens)

    @property
    def reads_early(self) -> Any:
        """The arrays with which the kernel finds its first rows, while the GEMM still runs."""
        return self.order, self.live_tokens


def combine(
    rows: Array, terms: CombineInputs, problem: Problem, target: Target, addend: Array | None = None
) -> Array:
    """Sums each token's weighted rows, in float32 and in order of choice, and then any `addend`.

    The weight of a dropped pair is never read.
    """
    width, tokens, top_k = rows.shape[1], problem.tokens, problem.top_k
    # A team of threads takes `pieces` strips of one token. A strip has a piece for each thread.
    skips = _skips_choices(problem)
    team, pieces = (THREADS, min(pl.cdiv(width, THREADS * PIECE), _PIECES)) if skips else (WARP, 1)
    shares, teams = pl.cdiv(width, pieces * team * PIECE), THREADS // team
    batch, run = min(top_k, _BATCH), math.gcd(ROW_THREADS, width // PIECE)

    def body(inputs: tuple[Ref, CombineInputs, Ref], out_gmem: Ref, _: object) -> None:
        (rows_gmem, terms, addend_gmem), (own, place) = inputs, divide(thread_index(), team)
        token, share = divide(block_index() * teams + own, shares)
        cols = [((share * pieces + i) * team + place) * PIECE for i in range(pieces)]
        live, single = token < live_count(terms.live_tokens, tokens), None
        if isinstance(terms.order, OneTokenPlan):
            expert, weight = terms.order.resolve()
            single = expert, weight()

        def row_of(choice: Array) -> Array:
            where = live & (choice < top_k)
            if single:
                return jnp.where(where & (intrinsics.shuffle(single[0], choice) >= 0), choice, -1)
            row = intrinsics.load(terms.order, token * top_k + choice, where=where)
            return jnp.where(where, row, -1)

        def weight_of(choice: Array, kept: Array) -> Array | int:
            if single:
                return jnp.where(kept, intrinsics.shuffle(single[1], choice), 0)
            if terms.weights is None:
                return 1
            return intrinsics.load(terms.weights, token, choice, where=kept)

        def load(array: Ref, row: Array, where: Array) -> list[Array]:
            return [
                intrinsics.load(array, row, col, where=where & (col < width), width=PIECE)
                for col in cols
            ]

        def add_row(choice: Array, row: Array, totals: list[Array]) -> list[Array]:
            values, weight = load(rows_gmem, row, row >= 0), weight_of(choice, row >= 0)
            return [total + own * weight for total, own in zip(totals, values, strict=True)]

        def add_batch(step: Array | int, totals: list[Array], first: bool = False) -> list[Array]:
            choices = [jnp.int32(step * batch + i) for i in range(batch)]
            rows = [*map(row_of, choices)]
            if first:
                intrinsics.follow_previous_kernel()
            for choice, row in zip(choices, rows, strict=True):
                add = functools.partial(add_row, choice, row)
                if skips:
                    totals = lax.cond(intrinsics.uniform(row) >= 0, add, list, totals)
                else:
                    totals = add(totals)
            return totals

        totals = add_batch(0, [intrinsics.zeros(PIECE)] * pieces, first=True)
        totals = lax.fori_loop(1, pl.cdiv(top_k, batch), add_batch, totals)
        if addend_gmem is not None:
            totals = [*map(jnp.add, totals, load(addend_gmem, token, live))]
        for col, total in zip(cols, totals, strict=True):
            intrinsics.store(out_gmem, token, col, value=total, where=live & (col < width), run=run)

    out_type = jax.ShapeDtypeStruct((tokens, width), problem.dtype)
    return launch(
        body,
        (rows, terms, addend),
        out_type,
        name="combine",
        target=target,
        blocks=pl.cdiv(tokens * shares, teams),
        reads_early=terms.reads_early,
    )


def _skips_choices(problem: Problem) -> bool:
    """Whether to branch around the choices whose experts are on other cards.

    Where most are, their idle instructions would take longer than moving the rows that there are.
    """
    large = problem.tokens * problem.model >= _MANY_ELEMENTS
    return large and 4 * problem.experts <= problem.global_experts
