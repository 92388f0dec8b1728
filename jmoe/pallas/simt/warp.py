"""Index arithmetic, sums and prefix sums over the threads of a warp."""

import functools
import itertools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import WARP, Ref


def divide(dividend: Array, divisor: Array | int) -> tuple[Array, Array]:
    """`divmod` for operands that are not negative, which needs no correction of signs."""
    dividend, divisor = jnp.broadcast_arrays(dividend, divisor)
    quotient = lax.div(dividend.astype(jnp.uint32), divisor.astype(jnp.uint32)).astype(jnp.int32)
    return quotient, dividend - quotient * divisor


def divide_up(dividend: Array, divisor: Array | int) -> Array:
    return divide(dividend + (divisor - 1), divisor)[0]


def warp_and_lane() -> tuple[Array, Array]:
    return divide(intrinsics.thread_index(), WARP)


def live_count(live_gmem: Ref | None, most: int) -> Array:
    """The run-time token count, clipped to `most`. Without such a count, `most` itself."""
    return jnp.int32(most) if live_gmem is None else jnp.clip(live_gmem[0], 0, most)


def across_lanes(op: Callable[[Array, Array], Array], values: list[Array], lanes: int) -> Array:
    """Folds `values` by `op` over each run of `lanes` threads, which all get the same bits."""
    value, thread = functools.reduce(op, values), intrinsics.thread_index()
    for bit in range(lanes.bit_length() - 1):
        value = op(value, intrinsics.shuffle(value, thread ^ (1 << bit)))
    return value


def warp_sum(values: list[Array], lanes: int = WARP) -> Array:
    return across_lanes(jnp.add, values, lanes)


def scan_into(
    table_smem: Ref,
    entry: Callable[[Array, Array], Array],
    op: Callable[[Array, Array], Array] = jnp.add,
    count: int | None = None,
) -> None:
    """An exclusive scan: sets `table_smem[i]` to the entries before i, folded by `op`.

    The identity of `op` must be 0. `entry(i, where)` gives an int32, or 0 if `where` is false.
    There are `count` entries, or else as many as fill the table.
    Every warp computes the whole scan, which is quicker than meeting at a barrier halfway.
    """
    count = count or table_smem.shape[0] - 1
    share = min(pl.cdiv(count, WARP) | 1, 9)  # An odd stride causes no bank conflicts.
    warp, lane = warp_and_lane()
    intrinsics.assign(table_smem, 0, value=0, where=intrinsics.thread_index() == 0)

    def scan_window(window: Array, carried: Array) -> Array:
        indices = [(window * WARP + lane) * share + i for i in range(share)]
        own = list(itertools.accumulate([entry(i, i < count) for i in indices], op))

        def from_below(value: Array, distance: int) -> Array:
            return jnp.where(lane >= distance, intrinsics.shuffle(value, lane - distance), 0)

        through = own[-1]
        for distance in 1, 2, 4, 8, 16:
            through = op(from_below(through, distance), through)
        before = op(carried, from_below(through, 1))
        for i, value in zip(indices, own, strict=True):
            where = (i < count) & (warp == 0)
            intrinsics.assign(table_smem, i + 1, value=op(before, value), where=where)
        return op(carried, intrinsics.shuffle(through, WARP - 1))

    lax.fori_loop(0, pl.cdiv(count, WARP * share), scan_window, intrinsics.per_thread(0))
    intrinsics.sync_threads()
