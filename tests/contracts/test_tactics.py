"""Contract 6: a tactic changes speed, never meaning, for every token count in its bucket."""

import dataclasses
import itertools

import numpy as np
import pytest

import jmoe
from jmoe import api, device
from jmoe.backends import BACKENDS
from jmoe.operands import RouteOperands
from tests.layers import assert_forward, assert_trained, call, make_case, poisoned, train

# Which candidate to try, from the heuristic's choice (0) to the cost model's last (1).
PLACES = [1 / 3, 2 / 3, 1]


def candidates(backend, operands, direction="forward"):
    problem = dataclasses.replace(operands.problem(), direction=direction)
    return BACKENDS[backend].candidates(problem)


def layer_candidate(backend, case, place, direction="forward"):
    operands = api.layer_operands(case.x, RouteOperands(case.logits, case.router), case.experts)
    tactics = candidates(backend, operands, direction)
    return tactics[round(place * (len(tactics) - 1))]


@pytest.mark.parametrize("place", PLACES, ids="{:.1f}".format)
@pytest.mark.parametrize(("tokens", "bucket"), [(3, 4), (257, 512)])
def test_a_buckets_tactic_serves_its_smallest_batch(compiled_backend, place, tokens, bucket):
    case = make_case(bucket, model=256, hidden=384, biases=True)
    tactic = layer_candidate(compiled_backend, case, place)
    case = case.take(slice(tokens))
    assert_forward(call(case, backend=compiled_backend, tactic=tactic), case)


@pytest.mark.parametrize("places", [(0, 1), (1, 0)], ids=str)
def test_the_two_passes_may_use_different_tiles(compiled_backend, places):
    case = make_case(300, model=256, hidden=384, biases=True)
    tactics = tuple(
        layer_candidate(compiled_backend, case, place, direction)
        for place, direction in zip(places, ("forward", "backward"), strict=True)
    )
    assert_trained(train(case, compiled_backend, tactics), case)


@pytest.mark.parametrize("part", range(4))
def test_no_tactic_reads_past_a_row_into_the_next(compiled_backend, part):
    lhs, rhs = poisoned(np.ones((2, 192), "bfloat16"), 1), np.ones((1, 192, 192), "bfloat16")
    sizes = np.int32([2])
    tactics = candidates(compiled_backend, api.matmul_operands(lhs, rhs, sizes, "in_out"))
    for tactic in tactics[part % len(tactics) :: 4]:
        y = jmoe.grouped_matmul(lhs, rhs, sizes, backend=compiled_backend, tactic=tactic)
        assert (np.asarray(y, np.float32)[0] == 192).all(), tactic


@pytest.mark.parametrize("name", ["xla", "pallas"])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_every_candidate_is_legal_throughout_its_bucket(name, direction):
    case, backend = make_case(model=192, hidden=320, count=12), BACKENDS[name]
    with device.target(device.H100):
        base = api.layer_operands(case.x, RouteOperands(case.logits, case.router), case.experts)
        base = dataclasses.replace(base.problem(), direction=direction)
    edges = (0, *jmoe.tuning.buckets(16384))
    for below, bucket in itertools.pairwise(edges):
        tactics = backend.candidates(dataclasses.replace(base, tokens=bucket))
        assert tactics
        for tokens in below + 1, bucket:
            problem = dataclasses.replace(base, tokens=tokens)
            assert not any(backend.unsupported(problem, tactic) for tactic in tactics)
