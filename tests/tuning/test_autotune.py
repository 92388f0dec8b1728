from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import jmoe
from jmoe.tuning import resolve, scope
from tests.tuning import toys
from tests.tuning.toys import Toy, arguments, assert_right, choice, matmul


def call(rows=8, function=matmul):
    args = arguments(rows)
    assert_right(function(*args), *args)


@pytest.mark.parametrize("function", [matmul, jax.jit(matmul)], ids=["eager", "jitted"])
def test_a_miss_is_tuned_once_and_then_really_run(clock, function):
    call(8, function)
    with jmoe.autotune() as tuner:
        assert choice() == (Toy(1), "heuristic") and not clock.timed
        call(8, function)
        assert choice() == (Toy(2), "table")
        clock.timed.clear()
        call(5, function)
        assert not clock.timed
    assert choice() == (Toy(1), "heuristic")
    with jmoe.use_tactics(tuner.table):
        assert choice() == (Toy(2), "table")


def test_the_innermost_block_wins(clock):
    with jmoe.autotune():
        with jmoe.autotune(False):
            call()
            assert not clock.timed
        call()
        assert clock.timed
        with jmoe.autotune(False):
            assert choice() == (Toy(2), "table")
            with jmoe.autotune() as inner:
                call(2)
            assert len(inner.table) == 1
        with jmoe.use_tactics(jmoe.Table(), strict=True), pytest.raises(ValueError, match="strict"):
            call(1)
    with jmoe.use_tactics(jmoe.Table(), strict=True), jmoe.autotune() as tuner:
        call()
    assert len(tuner.table) == 1


def test_it_is_local_to_the_thread_and_restored_after_an_exception(clock):
    with pytest.raises(KeyError), jmoe.autotune(), ThreadPoolExecutor(1) as other:
        assert other.submit(scope.current).result() == scope.Scope()
        raise KeyError
    call()
    assert not clock.timed


def test_a_cache_is_written_at_once_and_makes_the_next_run_time_nothing(clock, tmp_path):
    cache = tmp_path / "cache.json"
    with jmoe.autotune(cache=cache):
        call()
        assert len(jmoe.Table.load(cache)) == 1
    clock.timed.clear()
    for enabled in True, False:
        with jmoe.autotune(enabled, cache=str(cache)):
            call()
            assert choice() == (Toy(2), "table") and not clock.timed


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b"cpu", b"\xff\xe9"),
        lambda data: data.replace(b'"version": 1', b'"version": 99'),
    ],
    ids=["empty", "halved", "not-utf-8", "newer"],
)
def test_a_damaged_cache_gives_a_warning_and_is_not_destroyed(clock, tmp_path, damage):
    cache = tmp_path / "cache.json"
    jmoe.Table([{"key": {"device": "cpu"}, "tactic": {}}]).save(cache)
    cache.write_bytes(damaged := damage(cache.read_bytes()))
    with pytest.warns(UserWarning, match="ignoring.*cache.json"), jmoe.autotune(cache=cache):
        call()
        assert choice() == (Toy(2), "table")
    assert cache.read_bytes() == damaged


def test_a_cache_that_cannot_be_written_does_not_stop_the_call(clock, tmp_path):
    (tmp_path / "file").touch()
    cache = tmp_path / "file" / "cache.json"
    with pytest.warns(UserWarning, match="could not save"), jmoe.autotune(cache=cache):
        call()
        assert choice() == (Toy(2), "table")


def test_when_every_candidate_fails_the_heuristic_serves_and_is_not_stored(
    clock, candidates, tmp_path
):
    candidates(Toy(toys.NO_MEMORY), Toy(toys.NO_COMPILE))  # Only the tuner's runs lack memory.
    cache = tmp_path / "cache.json"
    with pytest.warns(UserWarning) as warned, jmoe.autotune(cache=cache) as tuner:
        call(8)
        call(5)
    assert ["could not tune" in str(warning.message) for warning in warned] == [True]
    assert len(tuner.table) == 0 and not cache.exists()


def test_nothing_is_timed_during_capture_and_a_later_call_still_tunes(clock):
    with jmoe.autotune():
        clock.busy = "a graph is being captured"
        with pytest.warns(UserWarning, match="being captured"):
            call(8)
        assert not clock.timed
        clock.busy = None
        call(5)
        assert choice() == (Toy(2), "table")


def test_each_call_uses_the_weights_that_it_was_given(clock):
    with jmoe.autotune():
        for seed, rows in enumerate((8, 8, 2)):
            lhs, rhs, sizes = arguments(rows, seed)
            assert_right(matmul(lhs, rhs, sizes), *arguments(rows, seed))
            assert (rhs == arguments(rows, seed)[1]).all()
            rhs.delete()


def test_tune_reads_none_of_its_arguments(clock):
    args = arguments()
    for array in args:
        array.delete()
    assert len(jmoe.tune(jax.jit(matmul), *args)) == 1


def test_tuning_ahead_leaves_matmuls_alone(clock):
    with jmoe.autotune() as tuner, resolve.tuning_ahead(4):
        call(2)
    assert len(tuner.table) == 1


def test_a_file_in_the_place_of_enabled_is_refused():
    with pytest.raises(TypeError, match="cache="), jmoe.autotune("cache.json"):
        pass
