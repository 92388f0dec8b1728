"""A weight gradient's deferred stores, where each block has many tiles of any number of steps."""

import jax
import numpy as np
import pytest

from jmoe.pallas.gemm.inputs import Columns
from jmoe.pallas.gemm.rows import Rows
from jmoe.pallas.gemm.schedule import Groups
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.simt.launch import Target
from jmoe.pallas.sm90.deferred import defers
from jmoe.pallas.sm90.weight_gradient import weight_gradient
from tests.layers import assert_close, normal

pytestmark = pytest.mark.hopper

TILES = {
    "alone": Tile(64, 128),
    "square": Tile(128, 128, consumers=2),
    "odd": Tile(192, 64, consumers=2),
    "tall": Tile(256, 64, consumers=2),
}


def check(tile, sizes, widths, target, dtype="bfloat16"):
    assert defers(tile, False, dtype)
    rng, sizes = np.random.default_rng(0), np.int32(sizes)
    factors = [normal(rng, (sizes.sum(), width), dtype) for width in widths]

    @jax.jit
    def run(left, right, sizes):
        columns = [Columns.of(Rows(factor)) for factor in (left, right)]
        return weight_gradient(*columns, Groups(sizes), tile, target, dtype)

    found = np.float64(run(*factors, sizes))
    lefts, rights = (np.split(np.float64(f), np.cumsum(sizes)[:-1]) for f in factors)
    expected = np.stack([left.T @ right for left, right in zip(lefts, rights, strict=True)])
    assert not found[sizes == 0].any()
    assert_close([*found[sizes > 0]], [*expected[sizes > 0]], 3e-3)


@pytest.mark.parametrize("name", ["square", pytest.param("tall", marks=pytest.mark.slow)])
def test_a_tile_is_stored_during_the_next_in_the_interpreter(name):
    check(TILES[name], [3, 0, 130, 1], (104, 128), Target(True, 1))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "widths", [(512, 768), pytest.param((328, 296), marks=pytest.mark.memcheck), (64, 64)], ids=str
)
@pytest.mark.parametrize("name", TILES)
def test_every_portion_is_stored(name, widths):
    """The groups take from no steps to more steps than a tile has portions."""
    sizes = [0, 1, 0, 0, 64, 65, 190, 700, 0, 256, 3, 129, 0] * 2
    check(TILES[name], sizes, widths, Target(False, 3), "float16" if name == "odd" else "bfloat16")
