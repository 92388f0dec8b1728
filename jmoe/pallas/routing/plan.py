"""Sorting (token, choice) pairs by expert: a stable counting sort.

Each warp places a run of consecutive pairs. For that it must know how many pairs of each expert
come before its run, and how many there are in all. In a small batch every block counts all the
pairs itself. In a large one a first kernel counts each block's share. The smallest batches are
routed here too, which saves a launch.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jmoe.operands import RouteOperands
from jmoe.pallas.gemm.schedule import Groups
from jmoe.pallas.routing.route import route, route_tokens, routing_type
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import THREADS, WARP, WARPS, Ref
from jmoe.pallas.simt.launch import Target, block_index, launch, warpgroup_index
from jmoe.pallas.simt.warp import divide, live_count, scan_into, warp_and_lane
from jmoe.routing import Routing

_MOST_RECOUNTED = 2048  # Past this many pairs a launch costs less than counting in every block.
_MOST_BLOCKS = 64  # The grid stays small, because every block reads every block's counts.
# The most tokens that one block can route without running out of registers.
_MOST_ROUTED = 4 * WARPS
_BATCH = 16  # The number of loads that a thread keeps in flight.


class Plan(NamedTuple):
    """The order of the rows, which are packed by expert and then by pair.

    Token t's choice k is pair t * K + k.
    """

    sizes: Array  # [E]: the rows of each expert.
    pair_of_row: Array  # [T * K], unspecified past the last expert's rows.
    row_of_pair: Array  # [T * K], -1 where the id was dropped.

    @property
    def groups(self) -> Groups:
        return Groups(self.sizes)


class Pairs(NamedTuple):
    """The (token, choice) pairs to sort, and the arrays that say which of them are dropped."""

    ids: Array  # [T, K]
    expert_map: Array | None
    live_tokens: Array | None
    block_counts: Array | None = None  # [blocks, E]

    def live_count(self) -> Array:
        tokens, top_k = self.ids.shape
        return live_count(self.live_tokens, tokens) * top_k

    def local_experts(self, indices: list[Array], limit: Array, experts: int) -> list[Array]:
        """The local expert that each pair chose, or -1 if it is dropped or not below `limit`."""
        live = [_is_below(pair, limit) for pair in indices]
        ids = [
            intrinsics.load(self.ids, *divide(pair, self.ids.shape[1]), where=where)
            for pair, where in zip(indices, live, strict=True)
        ]
        return held_here(ids, live, self.expert_map, experts)


def held_here(
    ids: list[Array], live: list[Array], expert_map: Ref | None, experts: int
) -> list[Array]:
    """The local index of the expert that each live id names, or -1 if it is not held here."""

    def checked(ids: list[Array], wanted: list[Array], bound: int) -> list[Array]:
        return [jnp.where(w & _is_below(i, bound), i, -1) for i, w in zip(ids, wanted, strict=True)]

    if expert_map is not None:
        ids = checked(ids, live, expert_map.shape[0])
        live = [i >= 0 for i in ids]
        ids = [intrinsics.load(expert_map, i, where=i >= 0) for i in ids]
    return checked(ids, live, experts)


class _Scratch(NamedTuple):
    counts: Ref  # [6, E]: the pairs before this block's, in each of its warps' runs, and after.
    starts: Ref  # [E + 1]


def most_experts(shared_bytes: int) -> int:
    """The most experts whose `_Scratch` fits a block. Rounding down leaves room for the ids."""
    return shared_bytes // (4 * (WARPS + 3)) // 1024 * 1024


def sort_by_expert(
    ids: Array,
    experts: int,
    target: Target,
    expert_map: Array | None = None,
    live_tokens: Array | None = None,
    max_rows: int | None = None,
) -> Plan:
    """The plan for `ids` [T, K]. An id that names none of the `experts` held here is dropped."""
    run = WARP * pl.cdiv(ids.size, THREADS * _MOST_BLOCKS)
    blocks = pl.cdiv(ids.size, WARPS * run)
    sort = _Sort(experts, run)
    pairs = Pairs(ids, expert_map, live_tokens)
    start = functools.partial(launch, scratch=sort.scratch(), blocks=blocks)
    if ids.size > _MOST_RECOUNTED:
        types = _ints(blocks, experts)
        counts = start(sort.count_kernel, pairs, types, name="count", target=target.internal())
        pairs = pairs._replace(block_counts=counts)
    plan_type = _plan_type(experts, ids.size, max_rows)
    return start(sort.place_kernel, pairs, plan_type, name="plan", target=target)


def route_and_sort(
    operands: RouteOperands,
    experts: int,
    target: Target,
    expert_map: Array | None,
    max_rows: int | None,
) -> tuple[Routing, Plan]:
    """Routes the tokens and sorts their pairs. A small batch takes one kernel for both."""
    tokens, top_k = len(operands.logits), operands.choices
    if tokens > _MOST_ROUTED:
        routing = route(operands, target)
        return routing, sort_by_expert(
            routing.ids, experts, target, expert_map, operands.live_tokens, max_rows
        )
    sort = _Sort(experts, WARP * pl.cdiv(tokens * top_k, THREADS))
    warpgroups = pl.cdiv(tokens, WARPS)

    def body(
        inputs: tuple[RouteOperands, Ref],
        outputs: tuple[Routing, Plan],
        scratch: tuple[_Scratch, Ref, Ref],
    ) -> None:
        (operands, map_gmem), (tables, ids_smem, routed) = inputs, scratch
        intrinsics.follow_previous_kernel()
        route_tokens(operands, outputs[0], warpgroup_index() * WARPS, ids_smem)
        plgpu.barrier_arrive(routed)

        @pl.when(warpgroup_index() == 0)
        def _() -> None:
            sort.clear(tables)
            plgpu.barrier_wait(routed)
            sort.place(Pairs(ids_smem, map_gmem, operands.live_tokens), outputs[1], tables)

    ids_type, routed_type = (
        plgpu.SMEM((tokens, top_k), jnp.int32),
        plgpu.Barrier(num_arrivals=warpgroups),
    )
    return launch(
        body,
        (operands, expert_map),
        (routing_type(operands), _plan_type(experts, tokens * top_k, max_rows)),
        (sort.scratch(), ids_type, routed_type),
        name="route_and_plan",
        target=target,
        blocks=1,
        warpgroups=warpgroups,
    )


@dataclasses.dataclass(frozen=True)
class _Sort:
    """The steps of the counting sort, as one block runs them."""

    experts: int
    run: int  # The number of pairs that each warp places.

    def scratch(self) -> _Scratch:
        shapes = (WARPS + 2, self.experts), (self.experts + 1,)
        return _Scratch(*(plgpu.SMEM(shape, jnp.int32) for shape in shapes))

    def count_kernel(self, pairs: Pairs, counts_gmem: Ref, scratch: _Scratch) -> None:
        """Writes the number of this block's pairs that chose each expert."""
        self.clear(scratch)
        intrinsics.follow_previous_kernel()
        self._count(pairs, scratch, own_only=True)

        @self._for_experts
        def _(expert: Array, where: Array) -> None:
            runs = [
                intrinsics.load(scratch.counts, 1 + w, expert, where=where) for w in range(WARPS)
            ]
            intrinsics.store(counts_gmem, block_index(), expert, value=sum(runs), where=where)

    def place_kernel(self, pairs: Pairs, plan: Plan, scratch: _Scratch) -> None:
        self.clear(scratch)
        intrinsics.follow_previous_kernel()
        self.place(pairs, plan, scratch)

    def clear(self, scratch: _Scratch) -> None:
        @self._for_experts
        def _(expert: Array, where: Array) -> None:
            for part in range(WARPS + 2):
                intrinsics.assign(scratch.counts, part, expert, value=0, where=where)

        intrinsics.sync_threads()

    def place(self, pairs: Pairs, plan: Plan, scratch: _Scratch) -> None:
        """Gives each of this block's pairs its row. `clear` must have zeroed the counts."""
        self._count(pairs, scratch, own_only=pairs.block_counts is not None)
        self._accumulate(pairs.block_counts, plan.sizes, scratch.counts)
        scan_into(
            scratch.starts,
            lambda e, where: intrinsics.load(scratch.counts, WARPS + 1, e, where=where),
        )
        warp, lane = warp_and_lane()
        limit = pairs.live_count()

        @pl.loop(0, self.run // WARP)
        def _(step: Array) -> None:
            pair = (block_index() * WARPS + warp) * self.run + step * WARP + lane
            [expert] = pairs.local_experts([pair], limit, self.experts)
            kept = expert >= 0
            before, same = intrinsics.match(expert)
            cursor = intrinsics.load(scratch.counts, warp, expert, where=kept)
            row = intrinsics.load(scratch.starts, expert, where=kept) + cursor + before
            intrinsics.store(plan.pair_of_row, row, value=pair, where=kept)
            where = _is_below(pair, limit)
            intrinsics.store(plan.row_of_pair, pair, value=jnp.where(kept, row, -1), where=where)
            intrinsics.sync_threads("warp")
            intrinsics.assign(
                scratch.counts, warp, expert, value=cursor + same, where=kept & (before == 0)
            )
            intrinsics.sync_threads("warp")

    def _count(self, pairs: Pairs, scratch: _Scratch, own_only: bool) -> None:
        """Counts all the pairs, or with `own_only` this block's, into `scratch.counts`."""
        own, limit = block_index() * (WARPS * self.run), pairs.live_count()
        first, count = (own, WARPS * self.run) if own_only else (0, pairs.ids.size)
        limit = jnp.minimum(limit - first, count) + first
        batch = min(_BATCH, pl.cdiv(count, THREADS))

        @pl.loop(0, pl.cdiv(count, batch * THREADS))
        def _(step: Array) -> None:
            start = first + step * (batch * THREADS) + intrinsics.thread_index()
            indices = [start + i * THREADS for i in range(batch)]
            for pair, expert in zip(
                indices, pairs.local_experts(indices, limit, self.experts), strict=True
            ):
                part = jnp.where(
                    pair < own, 0, 1 + jnp.minimum(divide(pair - own, self.run)[0], WARPS)
                )
                intrinsics.increment(scratch.counts, part, expert, where=expert >= 0)

        intrinsics.sync_threads()

    def _accumulate(self, block_counts: Ref | None, sizes_gmem: Ref, counts_smem: Ref) -> None:
        """Turns the counts into running totals, and writes the experts' sizes.

        Row w then counts the pairs before warp w's run, and the last row counts all the pairs.
        """

        @self._for_experts
        def _(expert: Array, where: Array) -> None:
            parts = [intrinsics.load(counts_smem, p, expert, where=where) for p in range(WARPS + 2)]
            if block_counts is not None:
                for block in range(block_counts.shape[0]):
                    count = intrinsics.load(block_counts, block, expert, where=where)
                    parts[0] += jnp.where(block < block_index(), count, 0)
                    parts[-1] += jnp.where(block > block_index(), count, 0)
            totals = list(itertools.accumulate(parts))
            for part, total in enumerate(totals):
                intrinsics.assign(counts_smem, part, expert, value=total, where=where)
            intrinsics.store(
                sizes_gmem, expert, value=totals[-1], where=where & (block_index() == 0)
            )

        intrinsics.sync_threads()

    def _for_experts(self, visit: Callable[[Array, Array], None]) -> None:
        """Calls `visit(expert, where)` for all the experts, with one expert to a thread."""

        @pl.loop(0, pl.cdiv(self.experts, THREADS))
        def _(step: Array) -> None:
            expert = step * THREADS + intrinsics.thread_index()
            visit(expert, expert < self.experts)


def _is_below(index: Array, bound: Array | int) -> Array:
    return (index >= 0) & (index < bound)  # A block's padding may wrap past 2^31.


def _ints(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _plan_type(experts: int, pairs: int, max_rows: int | None) -> Plan:
    return Plan(_ints(experts), _ints(min(pairs, max_rows or pairs)), _ints(pairs))
