import dataclasses

import jax
import pytest

import jmoe
from jmoe.tuning import folders, tactics
from tests.tuning import toys
from tests.tuning.toys import Toy, arguments, choice, matmul, toy_table

pytestmark = pytest.mark.usefixtures("candidates")


def test_the_order_of_the_sources(monkeypatch, tmp_path):
    shipped, in_folder, outer, inner = (toy_table(up=up) for up in (4, 5, 6, 7))
    assert choice() == (Toy(1), "heuristic")
    monkeypatch.setattr(folders, "shipped_tables", lambda: [shipped])
    monkeypatch.setenv(folders.VARIABLE, str(tmp_path))
    assert choice() == (Toy(4), "shipped")
    in_folder.save(tmp_path / "mine.json")
    assert choice() == (Toy(5), "table")
    with jmoe.use_tactics(outer):
        with jmoe.use_tactics(inner):
            assert choice() == (Toy(7), "table")
            [explicit] = jmoe.explain(
                lambda *a: jmoe.grouped_matmul(*a, backend="toy", tactic=Toy(8)), *arguments()
            )
            assert (explicit.tactic, explicit.source) == (Toy(8), "explicit")
        with jmoe.use_tactics(toys.table_for(matmul, arguments(2), up=9)):
            assert choice() == (Toy(6), "table")


def test_a_bad_file_in_the_folder_does_not_hide_the_others(monkeypatch, tmp_path):
    toy_table(up=5).save(tmp_path / "good.json")
    (tmp_path / "bad.json").write_text("{")
    (tmp_path / "._good.json").write_bytes(b"\x00\x05\x16\x07")
    monkeypatch.setenv(folders.VARIABLE, str(tmp_path))
    with pytest.warns(UserWarning, match="bad.json") as warned:
        assert choice() == (Toy(5), "table")
    assert len(warned) == 1
    monkeypatch.setenv(folders.VARIABLE, str(tmp_path / "good.json"))
    with pytest.warns(UserWarning, match="not a folder"):
        assert choice() == (Toy(1), "heuristic")


def test_a_new_table_makes_a_jitted_function_retrace_and_an_equal_one_does_not(tmp_path):
    traces = []

    @jax.jit
    def function(*args):
        traces.append(None)
        return matmul(*args)

    def traces_under(table):
        with jmoe.use_tactics(table):
            function(*arguments())
        return len(traces)

    toy_table(up=2).save(tmp_path / "table.json")
    function(*arguments())
    assert traces_under(jmoe.Table()) == 1
    assert traces_under(toy_table(up=2)) == 2
    assert traces_under(jmoe.Table.load(tmp_path / "table.json")) == 2
    assert traces_under(toy_table(up=3)) == 3


def test_the_tables_tactic_is_the_one_that_runs():
    function = jax.jit(matmul)
    assert function(*arguments()).any()
    with jmoe.use_tactics(toy_table(up=toys.ZEROS)):
        assert not function(*arguments()).any()


def test_reordering_the_candidates_does_not_change_a_saved_tactic(clock, candidates, tmp_path):
    jmoe.tune(matmul, *arguments()).save(tmp_path / "table.json")
    candidates(Toy(2, 9), Toy(3), Toy(1), Toy(2))
    with jmoe.use_tactics(jmoe.Table.load(tmp_path / "table.json")):
        assert choice() == (Toy(2), "table")


def test_strict_raises_on_a_miss_only():
    with jmoe.use_tactics(toy_table(up=2), strict=True):
        jax.eval_shape(matmul, *arguments(5))
        with pytest.raises(ValueError, match=r"no table has a tactic for .*tokens=16"):
            jax.eval_shape(matmul, *arguments(9))
        assert choice(*arguments(9)) == (Toy(1), "heuristic")


@pytest.mark.parametrize(
    "stored, reason",
    [
        ({"up": toys.ILLEGAL}, "too large"),
        ({"up": 2, "split": 4}, r"does not know: \['split'\]"),
        ({"down": 2}, "incomplete"),
        ({"up": "2"}, "tactic.up must be of type int"),
        ({"up": True}, "tactic.up must be of type int"),
    ],
)
def test_an_entry_that_is_no_longer_legal_gives_way_to_the_next_table(stored, reason):
    outer, inner = toy_table(up=3), toy_table(**stored)
    with jmoe.use_tactics(outer), jmoe.use_tactics(inner), pytest.warns(UserWarning, match=reason):
        assert choice() == (Toy(3), "table")


def test_an_entry_from_another_version_serves_and_one_for_another_device_does_not():
    [entry] = toy_table(up=3)
    with jmoe.use_tactics(jmoe.Table([entry | {"measured": {"jmoe": "0.0.1", "jax": "0.1"}}])):
        assert choice() == (Toy(3), "table")
    with jmoe.use_tactics(jmoe.Table([entry | {"key": entry["key"] | {"device": "TPU v4"}}])):
        assert choice() == (Toy(1), "heuristic")


def test_fields_added_to_a_tactic_take_their_defaults():
    @dataclasses.dataclass(frozen=True)
    class Later:
        first: Toy
        adapter: Toy | None = None

    assert tactics.decode(Later, {"first": {"up": 1}}) == Later(Toy(1))
    for tactic in Later(Toy(1, 2)), Later(Toy(1), Toy(3, 4)):
        assert tactics.decode(Later, tactics.encode(tactic)) == tactic


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="too large"):
        jmoe.grouped_matmul(*arguments(), backend="toy", tactic=Toy(toys.ILLEGAL))
    with pytest.raises(TypeError, match="XlaTactic"):
        jmoe.grouped_matmul(*arguments(), backend="xla", tactic=Toy(1))
    with pytest.raises(TypeError, match=r"Table.load\('a.json'\)"), jmoe.use_tactics("a.json"):
        pass
    with pytest.raises(TypeError, match="Table, got dict"), jmoe.use_tactics({}):
        pass


def test_explain_passes_other_arguments_through_and_lists_calls_in_order():
    def model(name, counts, lhs, rhs, sizes):
        return [jmoe.grouped_matmul(lhs[:rows], rhs, sizes, backend=name) for rows in counts]

    function = jax.jit(model, static_argnums=(0, 1))
    for _ in range(2):
        choices = jmoe.explain(function, "toy", (7, 2, 7), *arguments())
        assert [(c.backend, c.problem.tokens) for c in choices] == [("toy", 7), ("toy", 2)]
