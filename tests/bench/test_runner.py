import copy
import json
import random
from unittest import mock

import pytest

from bench import __main__ as command
from bench import report, runner, summary
from bench.models import STANDARD, Model, Task, find_models

MODEL = Model("small", 4, 2, 1000, 500)


def run(folder, sides, tokens=(1, 2), routings=("uniform",), tasks=None, **options):
    tasks = tasks or {Task(MODEL, count): dict.fromkeys(routings, sides) for count in tokens}
    settings = {"jobs": 2} | options
    fakes = {name.lower(): f"tests.bench.fake_session:{name}" for name in ("Tuning", "Session")}
    saved = []
    runner.run(
        runner.Settings(tasks, table=folder / "journal", **fakes, **settings),
        lambda results: saved.append(copy.deepcopy(results)),
    )
    return saved


def choose(arguments, lacks=lambda side: []):
    with mock.patch("bench.sides.Side.lacks", lacks):
        return command.choose_cells(command.parse(command.make_parser(), arguments.split()))


def cells(arguments):
    return choose(arguments)[0]


def set_times(results, times):
    for cell in results["cells"]:
        for side, result in cell["sides"].items():
            result["us"] = times.get((cell["model"], cell["tokens"], side), 100)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    sides = ["jmoe", "sonic", "raises-in-capture"]
    routings = ["uniform", "skew-8x"]
    return run(tmp_path_factory.mktemp("run"), sides, routings=routings, profile=True)[-1]


def test_all_compiling_and_tuning_ends_before_any_timing(tmp_path, capfd):
    saved = run(tmp_path, ["sonic", "jmoe"], routings=["uniform", "skew-8x"])
    steps = (tmp_path / "journal").read_text().split()
    assert (
        steps == ["tune"] + ["compile"] * 4 + (["capture"] * 2 + ["capture-alone", "race"] * 2) * 2
    )
    assert [len(results["cells"]) for results in saved] == [2, 4]
    assert capfd.readouterr().out == ""


def test_a_batch_has_a_process_for_each_job_and_fits_in_memory():
    draw = random.Random(0)
    tasks = [Task(model, tokens) for model in STANDARD for tokens in (1, 1024, 8192)]
    jobs = [runner.Job(task, {"uniform": [], "skew-8x": []}) for task in tasks]
    for job in jobs:
        job.worker = draw.randrange(5)
    batches = list(runner.batches(jobs, memory := 6 * 2**30))
    entries = [entry for batch in batches for entry in batch]
    assert len(entries) == len(set(entries)) == 2 * len(jobs) > len(batches)
    for batch in batches:
        assert len({job.worker for job, _ in batch}) == len(batch)
        assert len(batch) == 1 or sum(job.footprint for job, _ in batch) <= memory


@pytest.mark.parametrize("fault", ["raises", "faults", "exits"])
@pytest.mark.parametrize("step", ["compile", "capture"])
def test_a_failing_side_costs_only_itself(tmp_path, fault, step):
    bad = f"{fault}-in-{step}"
    first, second = run(tmp_path, ["jmoe", bad, "peer"], jobs=1)[-1]["cells"]
    assert list(first["sides"]) == ["jmoe", "peer"] and list(first["failures"]) == [bad]
    assert list(second["sides"]) == ["jmoe", bad, "peer"] and not second["failures"]


@pytest.mark.parametrize("side", ["stumbles-in-capture", "starves-in-compile"])
def test_a_side_that_fails_beside_others_gets_another_try(tmp_path, side):
    [cell] = run(tmp_path, [side], tokens=[1])[-1]["cells"]
    assert list(cell["sides"]) == [side] and not cell["failures"]


def test_a_hung_side_is_stopped(tmp_path):
    [cell] = run(tmp_path, ["hangs-in-capture", "peer"], tokens=[1], timeout=3)[-1]["cells"]
    assert cell["failures"] == {"hangs-in-capture": "no answer in 3 s"}
    assert cell["sides"]["peer"]["us"] == 40


def test_the_table(results):
    lines = [
        [word.strip() for word in line.split("|")[1:-1]]
        for line in report.markdown(results).splitlines()
    ]
    # Two experts of 3 MB and one token in and out, at 1 MB a microsecond.
    row = ["small", "1", "6.0", "40.0", "50.0", "failed", "1.25", "-", "table", "in turns", "1.5"]
    assert row in lines
    [overall, _] = (line for line in lines if line[:1] == ["all"])
    assert overall[:6] == ["all", "2", "1.25", "1.25", "2.25 (1 cells)", "2.25"]
    assert ["fast_kernel", "0.0", "7.0"] in lines
    assert "failed on small, T = 1, uniform and 1 more: RuntimeError" in report.markdown(results)


def test_each_format_meets_bf16_and_the_peers_that_have_it(tmp_path):
    tasks = cells("--models 4x2x1024x512 --format bf16,fp8_tensor,mxfp4 --tokens 1 --peers vllm")
    results = run(tmp_path, None, tasks=tasks)[-1]
    assert not any(cell["failures"] for cell in results["cells"])
    results["cells"][2]["sides"]["jmoe"]["us"] = 16
    _, _, fp8, mxfp4 = (text.replace(" ", "") for text in report.markdown(results).split("Routing"))
    assert "|floor|jmoe|vllm|vllm/jmoe|bf16/jmoe|" in fp8 and "|3.1|40.0|40.0|1.00|1.00|" in fp8
    assert "|floor|jmoe|bf16/jmoe|" in mxfp4 and "|1.7|16.0|2.50|" in mxfp4


def test_sets_of_cells_are_merged_and_share_the_runs_options():
    arguments = (
        "--models qwen3 --tokens 1,16 --peers vllm --jobs 3 --pack a "
        "--and --format bf16,mxfp4 --models qwen3 "
        "--tokens 16 --routing uniform,skew-8x --peers invariant --pack b --and --lora"
    )
    *_, last = command.parse(command.make_parser(), arguments.split())
    assert (last.jobs, list(map(str, last.pack))) == (3, ["a", "b"])
    found = {str(task): entrants for task, entrants in cells(arguments).items()}
    both = ["jmoe", "invariant"]
    assert found.pop("qwen3 bf16 T=1") == {"uniform": ["jmoe", "vllm"]}
    assert found.pop("qwen3 bf16 T=16") == {
        "uniform": ["jmoe", "vllm", "invariant"],
        "skew-8x": both,
    }
    assert found.pop("qwen3 mxfp4 T=16") == {"uniform": both, "skew-8x": both}
    assert found == {
        f"{model} bf16 LoRA T={tokens}": {"uniform": ["jmoe", "vllm", "no_lora"]}
        for model in ("qwen3", "gpt-oss", "deepseek-tp8")
        for tokens in (1, 2, 16, 128, 1024)
    }


def test_the_summary_averages_the_cells_that_it_names(tmp_path):
    tasks = cells(
        "--models granite,qwen3,olmoe --format bf16,int4 --tokens 1,16 --peers vllm "
        "--and --lora --tokens 1 --models qwen3 "
        "--and --models deepseek-ep8 --format fp8_block --tokens 4096 --peers vllm"
    )
    results = run(tmp_path, None, tasks=tasks, tune=False, sustain=0)[-1]
    faster = {("qwen3", "int4", 16): 20, ("olmoe", "int4", 16): 5, ("granite", "int4", 16): 1}
    for cell in results["cells"]:
        cell["sides"]["jmoe"]["us"] = faster.get(
            (cell["model"], cell["format"], cell["tokens"]), 40
        )
    lines = summary.markdown(results).replace(" ", "").splitlines()
    assert "|bf16|vllm/jmoe|6|1.00|1.00|1.00|" in lines
    assert "|int4butforgranite,T=16and128|bf16/jmoe|2|4.00|2.00|8.00|" in lines
    assert "|LoRA|jmoe/no_lora|1|0.57|0.57|0.57|" in lines
    assert "|OneGPU'sshareinfp8_block,T=4096|vllm/jmoe|1|1.00|1.00|1.00|" in lines
    assert "|olmoe|40.0/40.0|5.0/40.0||" in lines
    assert "|**vllmoverjmoe**|1.00|8.62|2.94|" in lines


def test_only_a_cell_that_may_reach_the_power_limit_is_sustained(tmp_path):
    small, large = run(tmp_path, ["jmoe", "sonic"], tokens=[1, 8192], sustain=3)[-1]["cells"]
    assert [(it["us"], it["burst_us"]) for it in large["sides"].values()] == [(43, 40), (53, 50)]
    assert [(it["us"], "burst_us" in it) for it in small["sides"].values()] == [(40, 0), (50, 0)]
    [cell] = run(tmp_path, ["jmoe"], tokens=[8192], sustain=0)[-1]["cells"]
    assert "burst_us" not in cell["sides"]["jmoe"]


def test_from_jax_each_task_has_a_process_of_its_own(tmp_path):
    sides, routings = ["jmoe", "exits-in-compile"], ["uniform", "skew-8x"]
    found = run(tmp_path, sides, [1, 2, 3], routings, jax=True)[-1]["cells"]
    assert [list(cell["failures"]) for cell in found] == [sides[1:]] * 2 + [[]] * 4
    assert len({cell["sides"]["jmoe"]["process"] for cell in found}) == 3


def test_each_peer_enters_the_cells_that_it_can_run():
    arguments = "--models qwen3,gpt-oss,deepseek-ep8 --format bf16,fp8_block,fp8_tensor,mxfp4"
    found = {
        str(t): " ".join(e["uniform"][1:]) for t, e in cells(f"{arguments} --tokens 1").items()
    }
    combines = "flashinfer flashinfer_atomic"
    assert found == {
        "qwen3 bf16 T=1": f"vllm deepgemm triton_kernels {combines}",
        "gpt-oss bf16 T=1": f"vllm triton_kernels {combines}",
        "deepseek-ep8 bf16 T=1": f"vllm deepgemm {combines}",
        "qwen3 fp8_block T=1": "vllm deepgemm",
        "gpt-oss fp8_block T=1": "",
        "deepseek-ep8 fp8_block T=1": "vllm deepgemm",
        **{f"{m} fp8_tensor T=1": "vllm cutlass" for m in ("qwen3", "gpt-oss", "deepseek-ep8")},
        "qwen3 mxfp4 T=1": "marlin humming triton_kernels",
        "gpt-oss mxfp4 T=1": "humming triton_kernels",
        "deepseek-ep8 mxfp4 T=1": "",
    }
    assert [*cells("--jax --models qwen3 --train").values()] == [{"uniform": ["jmoe", "tokamax"]}]


def test_the_headline_is_the_lead_over_each_cells_best_peer(tmp_path):
    tasks = cells("--models qwen3,olmoe --tokens 1,16 --peers vllm,deepgemm,invariant")
    results = run(tmp_path, None, tasks=tasks, tune=False)[-1]
    peers = {("qwen3", 1): (400, 900), ("olmoe", 1): (900, 100), ("qwen3", 16): (90, 80)}
    peers["olmoe", 16] = 125, 900
    times = {("qwen3", 1, "invariant"): 1}  # It is no peer.
    for place, (vllm, deepgemm) in peers.items():
        times |= {(*place, "vllm"): vllm, (*place, "deepgemm"): deepgemm}
    set_times(results, times)
    for text in summary.markdown(results), report.markdown(results):
        lines = text.replace(" ", "").splitlines()
        assert "|uniform|4|1.41|0.80onqwen3,T=16|vllm2,deepgemm2|" in lines
        assert "|uniform,T=1|2|2.00|1.00onolmoe,T=1|vllm1,deepgemm1|" in lines
        assert "jmoeloses1ofthese4cells." in lines
        assert "|qwen3,T=16,uniform|deepgemm|100.0|80.0|0.800|" in lines
    assert "Lead" in summary.markdown(results).split("\n\n")[2]


def test_all_that_the_headline_leaves_out_is_named(tmp_path):
    arguments = "--models qwen3 --tokens 1 --peers vllm,flashinfer,cutlass"
    tasks, missing = choose(arguments, lambda side: ["flashinfer"] * (side.name == "flashinfer"))
    assert [*tasks.values()] == [{"uniform": ["jmoe", "vllm"]}]
    tasks[Task(MODEL, 1)] = {"uniform": ["jmoe", "raises-in-compile"]}
    tasks[Task(MODEL, 2)] = {"uniform": ["jmoe", "limps"]}
    text = summary.markdown(run(tmp_path, None, tasks=tasks, missing=missing, tune=False)[-1])
    assert "No peer ran 1 more: small, T = 1, uniform." in text
    absent, failed, limping = (line for line in text.splitlines() if line.startswith("- "))
    assert absent.startswith("- flashinfer did not run") and "bench.pack flashinfer`" in absent
    assert failed.endswith("failed on small, T = 1, uniform: RuntimeError: raises-in-compile broke")
    assert limping == "- limps ran without `wide` on small, T = 2, uniform: out is wrong"


def test_an_odd_width_meets_the_next_multiple_of_64(tmp_path):
    tasks, missing = choose("--models widths --format fp8_block --tokens 1 --peers none")
    assert list(missing) == ["128x6x2688x232 in fp8_block"] and len(tasks) == 11
    results = run(tmp_path, None, tasks=tasks, tune=False)[-1]
    set_times(results, {("32x4x2880x1440", 1, "jmoe"): 84, ("32x4x2880x1472", 1, "jmoe"): 80})
    [rows] = (part for part in summary.markdown(results).split("\n\n") if "Odd width" in part)
    assert len(rows.splitlines()) == 2 + 5
    assert rows.replace(" ", "").endswith("|32x4x2880x1440,T=1,uniform,fp8_block|84.0|80.0|1.05|")


def test_held_out_models_stay_out_of_the_benchmarks_grid(tmp_path):
    tasks = cells("--models granite,qwen3-next --tokens 1")
    text = summary.markdown(run(tmp_path, None, tasks=tasks, tune=False)[-1])
    _, standard, held_out = text.split("### uniform")
    assert "granite" in standard and "qwen3-next" in held_out and "qwen3-next" not in standard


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
        ("--format int4 --models 2x1x64x48", "a multiple of 16 bytes"),
        ("--peers tokamax", "tokamax runs only with --jax"),
        ("--peers vllm --and --jax", "vllm runs only without --jax"),
        ("--jax --format int4", "whole models in bf16"),
        ("--jax --profile", "does not go with --jax"),
        ("--sustain nan", "seconds from 0 up"),
        ("--lora --train --peers none", "no adapters"),
        ("--lora --models deepseek-ep8", "whole models"),
        ("--models 8x2x64x64/3", "must divide E"),
        ("--tokens 1 --and --tokens x", "from 1 up"),
        ("--json no/such/folder/run.json", "existing folder"),
        ("--no-tune --table absent.json", "does not exist"),
        ("--pack pyproject.toml", "expected an archive"),
    ],
)
def test_bad_options_are_explained(capsys, arguments, message):
    with pytest.raises(SystemExit):
        command.main(arguments.split())
    assert message in capsys.readouterr().err
