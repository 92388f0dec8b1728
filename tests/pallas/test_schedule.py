"""How the grouped GEMM's tiles are dealt to the blocks. No kernel runs here."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jmoe.pallas.gemm import schedule
from jmoe.pallas.gemm.schedule import Groups, RowTiling, Schedule

GROUPS, MOST_TILES = 32, 4096


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _works(tiling, clusters, queued, col_tiles, row_starts, tile_starts):
    def work(index, rank):
        turn, block = jnp.divmod(index, clusters)
        with mock.patch.multiple(schedule, block_index=lambda: block, cluster_rank=lambda: rank):
            tables = row_starts, tile_starts
            dealt = Schedule(tiling, Groups(np.zeros(GROUPS)), col_tiles, clusters, *tables)
            return dealt.numbered(index, rank) if queued else dealt.work(turn)

    return jax.vmap(work)(*jnp.divmod(jnp.arange(MOST_TILES), tiling.cluster))


def works(sizes, tiling, col_tiles, clusters, queued=False):
    """The `Work` of every tile, turn after turn and block after block."""
    sizes = np.int32([0, *sizes, *[0] * (GROUPS - len(sizes))])
    tiles = np.cumsum(-(-sizes // (tiling.rows * tiling.cluster)))
    found = _works(tiling, clusters, queued, col_tiles, np.cumsum(sizes), tiles)
    count = tiles[-1] * col_tiles * tiling.cluster
    assert count <= MOST_TILES
    return jax.tree.map(lambda field: np.asarray(field)[:count], found)


@settings(max_examples=200)
@given(
    st.lists(st.integers(0, 400) | st.integers(0, 5000), min_size=1, max_size=6),
    st.sampled_from([RowTiling(128, 64), RowTiling(96, 32, 2)]),
    st.integers(1, 5),
    st.sampled_from([1, 6, 48, 132]),
    st.booleans(),
)
def test_every_row_meets_every_column_once(sizes, tiling, col_tiles, clusters, queued):
    met = np.zeros((sum(sizes), col_tiles), int)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    found = works(sizes, tiling, col_tiles, clusters, queued)
    for group, first, rows, col, _ in zip(*found, strict=True):
        assert rows <= tiling.rows and (owners[first : first + rows] == group).all()
        met[first : first + rows, col] += 1
    assert (met == 1).all()


@pytest.mark.parametrize("size", [192, 320, 448, 832])
def test_no_block_gets_all_the_short_tiles(size):
    """Each group has one short tile among 2, 3, 4 or 7, and 132 is a multiple of all but 7."""
    rows = works([size] * GROUPS, RowTiling(128, 64), 16, 132).live_rows
    by_block = rows[: len(rows) // 132 * 132].reshape(-1, 132).sum(0)
    assert by_block.max() - by_block.min() <= 64
