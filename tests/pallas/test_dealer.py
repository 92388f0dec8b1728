"""The queue that deals a GEMM's tiles: its mailbox, and the counter that nothing zeroes first."""

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl

from jmoe.pallas.gemm.epilogue import Store
from jmoe.pallas.gemm.inputs import GemmInputs
from jmoe.pallas.gemm.rows import Rows
from jmoe.pallas.gemm.schedule import Groups
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.gemm.weights import Weights
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.intrinsics import primitive
from jmoe.pallas.simt.launch import Target, block_index, launch
from jmoe.pallas.sm90 import dealer, ptx
from jmoe.pallas.sm90.main_loop import gemm
from tests.layers import assert_close, make_case, normal, train
from tests.pallas.launches import recorded

pytestmark = pytest.mark.hopper

TILES = {
    "alone": Tile(32, 128),
    "cooperating": Tile(160, 128, consumers=2),
    "turns": Tile(96, 128, consumers=2, turns=True),
    "cluster": Tile(160, 128, consumers=2, cluster=2),
    "cluster-turns": Tile(256, 64, consumers=2, turns=True, cluster=2),
}


@pytest.fixture
def plans(monkeypatch):
    """Each GEMM's inputs with its plan, which is None for round-robin."""
    found, plan = [], dealer.QueuePlan.of

    def record(inputs, *arguments):
        found.append((inputs, plan(inputs, *arguments)))
        return found[-1][1]

    monkeypatch.setattr(dealer.QueuePlan, "of", record)
    return found


def multiply(x, weights, sizes, tile, target):
    inputs = GemmInputs(Rows(x), Weights.of([weights], "out_in"), Groups(sizes), Store("bfloat16"))
    return gemm(inputs, tile, target, "test")


def sleep():
    primitive.emit(lambda: primitive.ptx("nanosleep.u32 1000000;" * 2))


def check(tile, sizes, widths, target):
    """Each call has new rows, so a tile that is left out cannot find its result in old memory."""
    rng, sizes = np.random.default_rng(0), np.int32(sizes)
    weights = normal(rng, (len(sizes), *widths), "bfloat16")
    run = jax.jit(lambda *arrays: multiply(*arrays, tile, target))
    for _ in range(1 if target.interpret else 3):
        x = normal(rng, (sizes.sum(), widths[1]), "bfloat16")
        groups = zip(np.split(np.float32(x), np.cumsum(sizes)), np.float32(weights), strict=False)
        expected = [rows @ matrix.T for rows, matrix in groups if len(rows)]
        found = np.split(np.float32(run(x, weights, sizes)), np.cumsum(sizes))
        assert_close([rows for rows in found if len(rows)], expected, 5e-3)


@pytest.mark.parametrize(
    "name", ["cooperating", pytest.param("cluster-turns", marks=pytest.mark.slow)]
)
def test_the_mailbox_goes_round_in_the_interpreter(name, plans):
    tile = TILES[name]
    check(tile, [1, 0, 3, 2, 1, 1, 2], (tile.span, 5 * 64), Target(True, tile.cluster))
    [(_, plan)] = plans
    assert plan.slots < 6 and plan.fixed_turns < 6


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [1, pytest.param(3, marks=pytest.mark.memcheck), 21])
@pytest.mark.parametrize("name", TILES)
def test_every_tile_is_dealt(name, steps, plans):
    """With one step a tile the producer runs furthest ahead, and with many it draws late."""
    sizes = [0, 1, 31, 33, 0, 64, 97, 129, 161, 200, 255, 321, 700] * 3
    check(TILES[name], sizes, (512, 64 * steps), Target(False, 4))
    [(_, plan)] = plans
    assert plan.ahead == (steps < 21)


@pytest.mark.gpu
@pytest.mark.parametrize("stale", [0, 7, -3, -(2**31), 2**30 - 2, 2**31 - 1])
@pytest.mark.parametrize("name", ["turns", "cluster"])
def test_a_block_may_draw_before_the_counter_is_reset(name, stale, plans, monkeypatch):
    """The first block leaves `stale` in the counter for a millisecond or so."""
    reset = ptx.reset_counter

    def reset_late(counter, where):
        @pl.when(where)
        def _():
            intrinsics.store(counter, 0, value=stale, where=intrinsics.thread_index() == 0)
            sleep()

        reset(counter, where)

    monkeypatch.setattr(ptx, "reset_counter", reset_late)
    check(TILES[name], [0, 1, 97, 161, 321, 700] * 6, (512, 256), Target(False, 8))
    assert plans[0][1]


def draw_after_meeting(counter, blocks):
    """Each block's ticket. The first block is late to reset the counter, which it does in place."""

    def body(counter, tickets, _):
        pl.when(first := block_index() == 0)(sleep)
        ptx.meet_at_reset(counter, first, True, blocks)
        ticket = ptx.draw_ticket(counter, True, block_index())
        leads = intrinsics.thread_index() == 0
        intrinsics.store(tickets, block_index(), value=ticket, where=leads)

    tickets, target = jax.ShapeDtypeStruct((blocks,), "int32"), Target(False, blocks, False)
    return launch(body, counter, tickets, name="test", target=target, blocks=blocks)


@pytest.mark.gpu
@pytest.mark.parametrize("stale", [0, 7, -1])
def test_blocks_that_meet_at_the_reset_draw_each_ticket_once(stale):
    counter = jax.numpy.full(ptx.COUNTER, stale, "int32")
    draw = jax.jit(draw_after_meeting, static_argnums=1)
    for _ in range(2):  # The second launch finds what the first one left.
        assert sorted(draw(counter, 100).tolist()) == [*range(100)]
    assert counter.tolist() == [100, 100, 0, 0]


def test_only_a_gemm_that_overwrites_its_input_waits_for_the_reset(plans):
    case = make_case(4096, model=1024, hidden=2048, count=64)
    with recorded():
        jax.eval_shape(lambda case: train(case, "pallas"), case)
    in_place = [inputs.epilogue.may_overwrite is not None for inputs, _ in plans]
    assert any(in_place) and in_place == [plan.once for _, plan in plans]


@pytest.mark.parametrize(("groups", "queued"), [(128, True), (255, False), (256, True)])
def test_the_mailbox_takes_no_shared_memory_from_the_ring(groups, queued, plans):
    shapes = [jax.ShapeDtypeStruct(s, "bfloat16") for s in [(9000, 512), (groups, 1024, 512)]]
    tile, sizes = TILES["cooperating"], np.zeros(groups, np.int32)
    with recorded():
        jax.eval_shape(lambda *arrays: multiply(*arrays, tile, Target(False, 132)), *shapes, sizes)
    assert bool(plans[0][1]) == queued
