"""A batch of one token, which needs no plan: the row of each choice is its rank.

Routing one token takes less time than a launch, so each kernel routes the token for itself.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.checks import static
from jmoe.operands import LayerOperands, RouteOperands
from jmoe.pallas.gemm.schedule import RowTiling, Schedule, Work
from jmoe.pallas.routing.plan import held_here
from jmoe.pallas.routing.route import TokenLogits, choices_of
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import WARP, Ref
from jmoe.pallas.simt.launch import block_index, cluster_rank
from jmoe.pallas.simt.warp import divide, live_count, warp_and_lane
from jmoe.problem import Problem
from jmoe.routing import Routing

_MOST_EXPERTS = 512  # The most experts whose logits fit in a producer's registers.


def needs_no_plan(problem: Problem) -> bool:
    small = problem.top_k <= WARP and problem.global_experts <= _MOST_EXPERTS
    return problem.tokens == 1 and small and not problem.weight_on_input


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OneTokenPlan:
    """A stand-in for a plan. Each of the `count` choices is a GEMM's group, of one row or none."""

    pair_of_row: ClassVar[Any] = None
    row_of_pair: ClassVar[Any] = None

    routing: Routing | RouteOperands
    expert_map: Array | None
    live_tokens: Array | None
    experts: int = static()
    count: int = static()

    @classmethod
    def of(cls, operands: LayerOperands, problem: Problem) -> "OneTokenPlan":
        arrays = operands.routing, operands.expert_map, operands.live_tokens
        return cls(*arrays, problem.experts, problem.top_k)

    @property
    def groups(self) -> "OneTokenPlan":
        return self

    def resolve(self) -> tuple[Array, Callable[[], Array]]:
        """Gives lane l of every warp the local expert of choice l, or -1, and that choice's weight.

        The weight comes as a function, so that a GEMM's first loads need not wait for it.
        """
        routing, (warp, lane) = self.routing, warp_and_lane()
        live = lane < live_count(self.live_tokens, 1) * self.count

        def held(id_: Array, where: Array) -> Array:
            return held_here([id_], [where], self.expert_map, self.experts)[0]

        if isinstance(routing, Routing):
            load = functools.partial(intrinsics.load, where=live)
            return held(load(routing.ids, 0, lane), live), lambda: load(routing.weights, 0, lane)
        token = TokenLogits(routing._replace(live_tokens=self.live_tokens), -warp)
        ids, find_weights = choices_of(token, routing.shared)
        return held(ids[0], live & token.routed), lambda: find_weights()[0]

    def table_type(self) -> Ref:
        return plgpu.SMEM((self.count + 1,), jnp.int32)

    def schedule(self, tiling: RowTiling, *arguments: Any) -> Schedule:
        return _OneTokenSchedule(tiling, self, *arguments)


class _OneTokenSchedule(Schedule):
    """The schedule for one token, with one row tile for each choice that is kept.

    `row_starts` lists the rows of those choices, and `tile_starts` their experts. The last entry of
    each table is their count.
    """

    def build(self, rows: int) -> None:
        (expert, _), (warp, lane) = self.groups.resolve(), warp_and_lane()
        kept = expert >= 0
        before, alike = intrinsics.match(kept.astype(jnp.int32))
        total, first = jnp.where(kept, alike, WARP - alike), intrinsics.thread_index() == 0
        for table, value in (self.row_starts, lane), (self.tile_starts, expert):
            intrinsics.assign(table, before, value=value, where=kept & (warp == 0))
            intrinsics.assign(table, self.groups.count, value=total, where=first)
        intrinsics.sync_threads()

    def work(self, turn: Array) -> Work:
        number, col_tile = divide(block_index() + turn * self.clusters, self.col_tiles)
        return Work(self.tile_starts[number], self.row_starts[number], 1 - cluster_rank(), col_tile)
