"""The combine: each token's weighted sum over the rows that its experts produced."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jmoe.pallas.routing.one_token import OneTokenPlan
from jmoe.pallas.routing.plan import Plan
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import WARP, WARPS, Ref
from jmoe.pallas.simt.launch import Target, block_index, launch
from jmoe.pallas.simt.slab import PIECE, ROW_THREADS
from jmoe.pallas.simt.warp import divide, live_count, warp_and_lane
from jmoe.problem import Problem

_BATCH = 8  # The number of rows that a thread keeps in flight.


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
    # A warp takes one strip of one token: a piece for each of its lanes.
    strips = pl.cdiv(width, WARP * PIECE)
    batch, run = min(top_k, _BATCH), math.gcd(ROW_THREADS, width // PIECE)

    def body(inputs: tuple[Ref, CombineInputs, Ref], out_gmem: Ref, _: object) -> None:
        (rows_gmem, terms, addend_gmem), (warp, lane) = inputs, warp_and_lane()
        token, strip = divide(block_index() * WARPS + warp, strips)
        col = (strip * WARP + lane) * PIECE
        live, single = (token < live_count(terms.live_tokens, tokens)) & (col < width), None
        if isinstance(terms.order, OneTokenPlan):
            expert, weight = terms.order.resolve()
            single = expert, weight()

        def row_of(choice: Array) -> Array:
            where = live & (choice < top_k)
            if single:
                return jnp.where(where & (intrinsics.shuffle(single[0], choice) >= 0), choice, -1)
            row = intrinsics.load(terms.order, token * top_k + choice, where=where)
            return jnp.where(where, row, -1)

        def term(choice: Array, row: Array) -> Array:
            values = intrinsics.load(rows_gmem, row, col, where=row >= 0, width=PIECE)
            if single:
                return values * jnp.where(row >= 0, intrinsics.shuffle(single[1], choice), 0)
            if terms.weights is None:
                return values
            return values * intrinsics.load(terms.weights, token, choice, where=row >= 0)

        def add_batch(step: Array | int, total: Array, first: bool = False) -> Array:
            choices = [jnp.int32(step * batch + i) for i in range(batch)]
            rows = [*map(row_of, choices)]
            if first:
                intrinsics.follow_previous_kernel()
            return sum(map(term, choices, rows), start=total)

        total = add_batch(0, intrinsics.zeros(PIECE), first=True)
        total = lax.fori_loop(1, pl.cdiv(top_k, batch), add_batch, total)
        if addend_gmem is not None:
            total += intrinsics.load(addend_gmem, token, col, where=live, width=PIECE)
        intrinsics.store(out_gmem, token, col, value=total, where=live, run=run)

    out_type = jax.ShapeDtypeStruct((tokens, width), problem.dtype)
    return launch(
        body,
        (rows, terms, addend),
        out_type,
        name="combine",
        target=target,
        blocks=pl.cdiv(tokens * strips, WARPS),
        reads_early=terms.reads_early,
    )
