import copy
import json

import pytest

from bench import __main__ as command
from bench import report, runner
from bench.models import STANDARD, Model, find_models

MODEL = Model("small", 4, 2, 1000, 500)


def run(folder, sides, models=(MODEL,), **options):
    settings = {"tokens": [1, 2], "routings": ["uniform"], "jobs": 2} | options
    fakes = {name.lower(): f"tests.bench.fake_session:{name}" for name in ("Tuning", "Session")}
    saved = []
    runner.run(
        runner.Settings(models, sides=sides, table=folder / "journal", **fakes, **settings),
        lambda results: saved.append(copy.deepcopy(results)),
    )
    return saved


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    sides = ["jmoe", "sonic", "raises-in-capture"]
    routings = ["uniform", "skew-8x"]
    return run(tmp_path_factory.mktemp("run"), sides, routings=routings, profile=True)[-1]


def test_all_compiling_and_tuning_ends_before_any_timing(tmp_path, capfd):
    saved = run(tmp_path, ["jmoe"])
    steps = (tmp_path / "journal").read_text().split()
    assert steps == ["tune"] + ["compile"] * 2 + ["capture", "race"] * 2
    assert [len(results["cells"]) for results in saved] == [1, 2]
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("fault", ["raises", "faults", "exits"])
@pytest.mark.parametrize("step", ["compile", "capture"])
def test_a_failing_side_costs_only_itself(tmp_path, fault, step):
    bad = f"{fault}-in-{step}"
    first, second = run(tmp_path, ["jmoe", bad, "peer"])[-1]["cells"]
    assert list(first["sides"]) == ["jmoe", "peer"] and list(first["failures"]) == [bad]
    assert list(second["sides"]) == ["jmoe", bad, "peer"] and not second["failures"]


def test_a_hung_side_is_stopped(tmp_path):
    [cell] = run(tmp_path, ["hangs-in-capture", "peer"], tokens=[1], timeout=5)[-1]["cells"]
    assert cell["failures"] == {"hangs-in-capture": "no answer in 5 s"}
    assert cell["sides"]["peer"]["us"] == 40


def test_the_table(results):
    lines = [
        [word.strip() for word in line.split("|")[1:-1]]
        for line in report.markdown(results).splitlines()
    ]
    # Two experts of 3 MB and one token in and out, at 1 MB a microsecond.
    assert ["small", "1", "6.0", "40.0", "50.0", "failed", "1.25", "-", "table", "1.5"] in lines
    [overall, _] = (line for line in lines if line[:1] == ["all"])
    assert overall[:6] == ["all", "2", "1.25", "1.25", "2.25 (1 cells)", "2.25"]
    assert ["fast_kernel", "0.0", "7.0"] in lines
    assert "failed on small, T = 1, uniform: RuntimeError" in report.markdown(results)


def test_each_format_meets_bf16_and_the_peers_that_have_it(tmp_path):
    models = [MODEL._replace(format=format) for format in ("bf16", "fp8_tensor", "mxfp4")]
    results = run(tmp_path, ["jmoe", "vllm"], models, tokens=[1])[-1]
    assert not any(cell["failures"] for cell in results["cells"])
    results["cells"][2]["sides"]["jmoe"]["us"] = 16
    _, _, fp8, mxfp4 = (text.replace(" ", "") for text in report.markdown(results).split("Routing"))
    assert "|floor|jmoe|vllm|vllm/jmoe|bf16/jmoe|" in fp8 and "|3.0|40.0|40.0|1.00|1.00|" in fp8
    assert "|floor|jmoe|bf16/jmoe|" in mxfp4 and "|1.6|16.0|2.50|" in mxfp4


def test_saved_runs_are_reported_and_plotted(results, tmp_path, capsys):
    path, image = tmp_path / "run.json", tmp_path / "plot.svg"
    command.write_json(path, results)
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    report.main([str(path), str(path), "--plot", str(image)])
    assert capsys.readouterr().out == "\n\n".join([report.markdown(results)] * 2) + "\n"
    assert all(label in image.read_text() for label in ("sonic", "skew-8x", "time / floor"))


@pytest.mark.parametrize("text", ["", "[1]", json.dumps({"cells": []})])
def test_other_files_are_refused(tmp_path, capsys, text):
    (path := tmp_path / "other.json").write_text(text)
    with pytest.raises(SystemExit):
        report.main([str(path)])
    assert "other.json does not hold results" in capsys.readouterr().err


def test_models_by_name_and_by_size():
    assert find_models("standard") == STANDARD
    assert find_models("64x6x2048x1408")[0][1:] == find_models("deepseek-v2-lite")[0][1:]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--models qwen", "unknown model 'qwen'"),
        ("--models 2x4x64x64", "picks 4 of 2"),
        ("--tokens 1,0", "from 1 up"),
        ("--routing zipf", "any of uniform"),
        ("--train --peers vllm", "no backward pass"),
        ("--format int3", "any of bf16, fp8_tensor"),
        ("--format int4 --train --peers none", "bf16 weights only"),
        ("--format int4 --models 2x1x64x48", "multiples of 64"),
        ("--json no/such/folder/run.json", "existing folder"),
        ("--no-tune --table absent.json", "does not exist"),
        ("--pack pyproject.toml", "expected an archive"),
    ],
)
def test_bad_options_are_explained(capsys, arguments, message):
    with pytest.raises(SystemExit):
        command.main(arguments.split())
    assert message in capsys.readouterr().err
