"""Whatever a table's file holds, it is refused in one line, or calls get a legal tactic."""

import contextlib
import json
import warnings

import pytest

import jmoe
from jmoe import cli, device
from jmoe.backends import BACKENDS
from jmoe.tuning import resolve, tactics
from jmoe.tuning.key import bucketed, key_of
from tests.fuzz import NO_OBJECTS, TRIES, odd_versions
from tests.layers import make_case
from tests.quantized import problem_of, with_adapters

PROBLEM = bucketed(problem_of(with_adapters(make_case(), None), device=device.H100))


def saved(path, backend):
    tactic = tactics.encode(backend.candidates(PROBLEM)[-1])
    entry = {"key": key_of(PROBLEM, backend.name), "tactic": tactic, "measured": {"us": 1.5}}
    jmoe.Table([entry | {"skipped": [{"reason": "slow"}]}]).save(path)
    return path.read_bytes()


def is_shown(path, capsys):
    status, error = cli.main(["show", str(path)]), capsys.readouterr().err
    if status:
        assert str(path) in error and len(error) < 1000 and len(error.splitlines()) == 1
    return not status


@pytest.mark.parametrize("backend", [BACKENDS["xla"], BACKENDS["pallas"]], ids=lambda b: b.name)
def test_an_odd_value_anywhere(tmp_path, capsys, backend):
    path, sources = tmp_path / "table.json", set()
    for contents in odd_versions(saved(path, backend), tries=5 * TRIES):
        path.write_bytes(contents)
        shown = is_shown(path, capsys)
        recording = warnings.catch_warnings(record=True, action="always")
        with recording as warned, jmoe.autotune(False, cache=path):
            choice = resolve.resolve(PROBLEM, backend)
        assert all(len(str(warning.message)) < 1000 for warning in warned), contents
        assert not backend.unsupported(PROBLEM, choice.tactic), contents
        assert "0" * 20 not in repr(choice.tactic), contents
        sources.add((shown, choice.source))
        with contextlib.nullcontext() if shown else pytest.raises(ValueError):
            jmoe.Table([{"key": {"device": "other"}, "tactic": {}}]).save(path)
        assert json.loads(path.read_bytes()) if shown else path.read_bytes() == contents
    assert sources == {(False, "heuristic"), (True, "heuristic"), (True, "table")}


@pytest.mark.parametrize("contents", NO_OBJECTS, ids=lambda contents: repr(contents[:4]))
def test_a_file_that_is_no_json_object(tmp_path, capsys, contents):
    (tmp_path / "table.json").write_bytes(contents)
    assert not is_shown(tmp_path / "table.json", capsys)
