"""The search's decisions, under a scripted clock."""

import itertools

import numpy as np
import pytest

import jmoe
from jmoe.tuning import scope
from tests.tuning import toys
from tests.tuning.toys import Toy, arguments, choice, matmul


def tuned(rows=8):
    with jmoe.use_tactics(jmoe.tune(matmul, *arguments(rows)), strict=True):
        tactic, source = choice(*arguments(rows))
    assert source == "table"
    return tactic


def test_the_fastest_wins_and_nothing_else_changes(clock):
    [entry] = jmoe.tune(matmul, *arguments())
    assert entry["tactic"] == {"up": 2, "down": 0}
    assert entry["measured"]["us"] == entry["measured"]["heuristic_us"] / 2
    assert {"jax", "jmoe"} <= entry["measured"].keys()
    assert choice() == (Toy(1), "heuristic") and scope.current() == scope.Scope()


def test_the_best_values_of_the_fields_are_combined(clock, candidates):
    candidates(*itertools.starmap(Toy, itertools.product(range(1, 5), repeat=2)))
    clock.cost = lambda tactic, tokens: 5 + abs(tactic.up - 3) + abs(tactic.down - 4)
    assert tuned() == Toy(3, 4)
    assert len(set(clock.timed)) == 1 + 3 + 3 + 1


def test_a_combination_must_itself_be_legal_and_fast(clock, candidates):
    candidates(Toy(1, 1), Toy(60, 1), Toy(1, 70))
    clock.cost = lambda tactic, tokens: 200 - tactic.up - tactic.down
    assert tuned() == Toy(1, 70)
    candidates(Toy(1, 1), Toy(2, 1), Toy(1, 3))
    clock.cost = lambda tactic, tokens: {Toy(1, 1): 5, Toy(2, 1): 3, Toy(1, 3): 4}.get(tactic, 9)
    assert tuned() == Toy(2, 1)


def test_only_the_cost_models_best_legal_values_are_timed(clock, candidates):
    candidates(Toy(1), Toy(toys.ILLEGAL), *map(Toy, range(2, 50)))
    tuned()
    assert {tactic.up for _, tactic in clock.timed} == {1, 2, 3, 4}


@pytest.mark.parametrize("gain, noise, winner", [(0.008, 0, 1), (0.02, 0.2, 1), (0.02, 0.002, 2)])
def test_a_winner_must_beat_the_heuristic_by_more_than_the_noise(
    clock, candidates, gain, noise, winner
):
    candidates(Toy(1), Toy(2))
    # Five samples or eleven, the median is the true time.
    jitter = {tokens: itertools.cycle(noise * np.array([-1, 0, 1, -0.5, 0.5])) for tokens in (5, 8)}
    clock.cost = lambda tactic, tokens: 1 - gain + next(jitter[tokens]) if tactic.up == 2 else 1
    assert tuned() == Toy(winner)


def test_a_card_that_slows_down_favours_no_candidate(clock):
    drift = itertools.count(100)
    clock.cost = lambda tactic, tokens: next(drift) * (0.95 if tactic == Toy(3) else 1)
    assert tuned() == Toy(3)


def test_a_winner_may_not_lose_at_the_bottom_of_its_bucket(clock):
    costs = {(Toy(2), 8): 0.5, (Toy(2), 5): 1.04, (Toy(3), 8): 0.9, (Toy(3), 5): 0.9}
    clock.cost = lambda *at: costs.get(at, 1)
    assert tuned() == Toy(3)


def test_a_bucket_tries_the_next_larger_ones_favourite(clock, monkeypatch):
    def candidates(self, problem):
        return (Toy(1), Toy(2)) if problem.tokens == 2 else (Toy(1),)

    monkeypatch.setattr(toys.ToyBackend, "candidates", candidates)
    table = jmoe.tune(matmul, *arguments(2), max_tokens=2)
    assert [(e["key"]["tokens"], e["tactic"]["up"]) for e in table] == [(1, 2), (2, 2)]


@pytest.mark.parametrize(
    "fault, reason",
    [
        (toys.NO_COMPILE, "no lowering"),
        (toys.NO_MEMORY, "out of memory"),
        (toys.ZEROS, "wrong by 1"),
        (toys.NANS, "wrong by nan"),
        (toys.ONE_BAD_ROW, "wrong by 0.00"),
    ],
)
def test_a_faulty_candidate_is_skipped_and_reported_however_fast(clock, candidates, fault, reason):
    candidates(Toy(1), Toy(fault), Toy(2))
    clock.cost = lambda tactic, tokens: {fault: 0.1, 1: 1, 2: 0.5}[tactic.up]
    with pytest.warns(UserWarning, match=f"skipped candidates.*\n.*{reason}.*up={fault}"):
        [entry] = jmoe.tune(matmul, *arguments())
    assert entry["tactic"]["up"] == 2
    assert [skipped["tactic"]["up"] for skipped in entry["skipped"]] == [fault]
    assert (8, Toy(fault)) not in clock.timed


def test_a_candidate_that_fails_while_it_is_timed_is_skipped(clock):
    calls = itertools.count()

    def cost(tactic, tokens):
        if tactic == Toy(2) and next(calls) == 9:  # In the final.
            raise MemoryError
        return {1: 1, 2: 0.5, 3: 0.8}[tactic.up]

    clock.cost = cost
    with pytest.warns(UserWarning, match="MemoryError"):
        assert tuned() == Toy(3)


def test_when_all_others_fail_the_heuristic_is_stored(clock, candidates):
    candidates(Toy(1), Toy(toys.NO_COMPILE), Toy(toys.NO_MEMORY))
    with pytest.warns(UserWarning, match="skipped candidates"):
        assert tuned() == Toy(1)


@pytest.mark.parametrize("fault", [toys.NO_COMPILE, toys.NO_MEMORY, toys.ZEROS, toys.NANS])
def test_without_a_result_to_check_against_nothing_is_stored(clock, candidates, fault):
    candidates(Toy(fault), Toy(toys.ZEROS), Toy(2))
    with pytest.warns(UserWarning, match="could not tune"):
        assert len(jmoe.tune(matmul, *arguments())) == 0
    assert not clock.timed


def test_each_distinct_problem_is_tuned_once(clock):
    assert len(jmoe.tune(matmul, *arguments(8))) == 1
    once = len(clock.timed)
    calls = [arguments(rows) for rows in (5, 8, 8)]
    assert len(jmoe.tune(lambda calls: [matmul(*args) for args in calls], calls)) == 1
    assert len(clock.timed) == 2 * once


def test_max_tokens_adds_every_bucket_to_the_traced_one(clock):
    table = jmoe.tune(matmul, *arguments(8), max_tokens=2)
    assert [entry["key"]["tokens"] for entry in table] == [1, 2, 8]


def test_tune_says_when_it_has_nothing_to_do_or_cannot_do_it(clock):
    with pytest.warns(UserWarning, match="nothing to tune"):
        jmoe.tune(lambda *a: jmoe.grouped_matmul(*a, backend="toy", tactic=Toy(3)), *arguments())
    with pytest.raises(ValueError, match="max_tokens must be at least 1"):
        jmoe.tune(matmul, *arguments(), max_tokens=0)
    with pytest.raises(TypeError, match="fn must be a function"):
        jmoe.tune(*arguments())
    clock.busy = "a graph is being captured"
    with pytest.raises(ValueError, match="being captured"):
        jmoe.tune(matmul, *arguments())
    assert not clock.timed
