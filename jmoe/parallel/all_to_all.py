"""Sending each token to the devices that hold its experts, and summing what they send back.

A token goes to a device once, however many of its experts are there. Rows are packed in order of
the other device and then of token, in buffers that hold the worst routing. Rows past the live ones
are never initialised and never read.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmoe.checks import static
from jmoe.parallel.axes import Axes
from jmoe.transforms.sharding import vary_like


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AllToAll:
    """Where one device's T tokens go, among N devices. S is min(K, N)."""

    token_of_row: Array  # [T * S]: the send buffer's tokens.
    rows_of_token: Array  # [T, S]: ascending, and T * S where the token has no more.
    counts: Array  # [N, N]: the rows that each device sends to each.
    axes: Axes = static()

    @classmethod
    def plan(cls, axes: Axes, owners: Array) -> "AllToAll":
        """`owners` [T, K] holds the device of each chosen expert, or N for a dropped id."""
        (tokens, top_k), devices = owners.shape, lax.axis_size(axes)
        slots = min(top_k, devices)
        goes = (owners[:, :, None] == lax.iota(jnp.int32, devices)).any(axis=1)
        counts = goes.sum(axis=0, dtype=jnp.int32)
        rows = jnp.where(goes, _starts(counts, 0) + _starts(goes, 0), tokens * slots)
        rows = jnp.sort(rows, axis=1)[:, :slots]
        token_of_row = jnp.zeros_like(rows.ravel())
        token_of_row = token_of_row.at[rows].set(lax.iota(jnp.int32, tokens)[:, None], mode="drop")
        return cls(token_of_row, rows, lax.all_gather(counts, axes), axes)

    def spread(self, tokens: Array) -> Array:
        rows = tokens.at[self.token_of_row].get(mode="promise_in_bounds")
        return _exchange(self.axes, rows, self.counts, len(self.counts) * len(tokens), len(tokens))

    def sum_back(self, results: Array) -> Array:
        """In order of device, so a token's sum does not depend on the other tokens."""
        capacity, tokens = len(self.token_of_row), len(self.rows_of_token)
        rows = _exchange(self.axes, results, self.counts.T, capacity, tokens)
        terms = [
            rows.at[row].get(mode="fill", fill_value=0).astype(jnp.float32)
            for row in jnp.unstack(self.rows_of_token, axis=1)
        ]
        return functools.reduce(jnp.add, terms).astype(results.dtype)

    def received(self) -> Array:
        return self.counts[:, lax.axis_index(self.axes)].sum(keepdims=True, dtype=jnp.int32)


def _exchange(axes: Axes, rows: Array, counts: Array, capacity: int, most: int) -> Array:
    """Moves `counts[i, j]` rows, at most `most`, from device i to device j's `capacity` rows."""
    return lax.platform_dependent(
        rows,
        counts,
        cuda=functools.partial(_ragged, axes, capacity),
        default=functools.partial(_padded, axes, capacity, most),
    )


def _ragged(axes: Axes, capacity: int, rows: Array, counts: Array) -> Array:
    here = lax.axis_index(axes)
    return lax.ragged_all_to_all(
        rows,
        vary_like(rows, lax.empty((capacity, rows.shape[1]), rows.dtype)),
        input_offsets=_starts(counts, 1)[here],
        send_sizes=counts[here],
        output_offsets=_starts(counts, 0)[here],  # In the receivers' buffers, not in this one.
        recv_sizes=counts[:, here],
        axis_name=axes,
    )


def _padded(axes: Axes, capacity: int, most: int, rows: Array, counts: Array) -> Array:
    here, offsets = lax.axis_index(axes), lax.iota(jnp.int32, most)
    blocks = rows.at[_starts(counts, 1)[here, :, None] + offsets].get(mode="clip")
    blocks = lax.all_to_all(blocks, axes, 0, 0, tiled=True)
    starts, wanted = _starts(counts, 0)[:, here], lax.iota(jnp.int32, capacity)
    sender = jnp.searchsorted(starts, wanted, side="right", method="compare_all") - 1
    return blocks.at[sender, wanted - starts[sender]].get(mode="clip")


def _starts(sizes: Array, axis: int) -> Array:
    return jnp.cumsum(sizes, axis, jnp.int32) - sizes
