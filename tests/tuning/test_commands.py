import json
import shlex
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jmoe
from jmoe import device
from jmoe.backends import BACKENDS
from jmoe.cli import main, tune
from jmoe.tuning import folders, runner, tactics
from jmoe.tuning.key import key_of
from tests.layers import call, make_case
from tests.quantized import with_adapters

SIZES = shlex.split("--experts 5 --top-k 2 --model-width 16 --expert-width 24 --backend xla")
FIXTURE = Path(__file__).with_name("version_1.json")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv(folders.VARIABLE, str(tmp_path))
    return tmp_path / tune.FILE_NAME


@pytest.fixture
def searched(monkeypatch):
    """The tasks that reach the search, which answers each at once with its last candidate."""
    tasks = []

    def search(new):
        for problem, backend, _ in new:
            tasks.append(problem)
            tactic = tactics.encode(backend.candidates(problem)[-1])
            yield {"key": key_of(problem, backend.name), "tactic": tactic}

    monkeypatch.setattr(tune, "search", search)
    return tasks


def source_for_rank(tokens, held, choices, model, hidden, top_k, dtype):
    """Of a call as a server makes it."""
    shapes = (tokens, model), (tokens, top_k), (held, 2 * hidden, model), (held, model, hidden)

    def layer(x, weights, w1, w2):
        routing = jmoe.Routing(weights, jnp.zeros(weights.shape, int))
        experts, expert_map = jmoe.Experts(w1, w2, layout="out_in"), jnp.arange(choices)
        return jmoe.fused_experts(x, routing, experts, expert_map=expert_map, backend="xla")

    [choice] = jmoe.explain(layer, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    return choice.source


def test_tune_really_tunes_and_show_prints_the_result(path, capsys):
    assert main(["tune", *SIZES, "--max-tokens", "1"]) == 0
    printed = capsys.readouterr()
    assert "1 tuned, 0 already there" in printed.out and "bucket" in printed.err
    assert source_for_rank(1, 5, 5, 16, 24, 2, "bfloat16") == "table"
    assert main(["show"]) == 0
    [entry], shown = jmoe.Table.load(path), capsys.readouterr().out
    assert f"{entry['measured']['heuristic_us']:.1f}  rows={entry['tactic']['rows']}\n" in shown


def test_every_rank_of_a_parallel_server_finds_its_keys(path, searched):
    assert main(["tune", *SIZES, "--tp", "3", "--ep", "2", "--max-tokens", "300"]) == 0
    assert len(searched) == 2 * 10
    for held, tokens in (2, 1), (3, 300):
        assert source_for_rank(tokens, held, 5, 16, 8, 2, "bfloat16") == "table"


def test_a_model_gives_the_sizes_and_options_override_them(path, searched, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    config = {"model_type": "granitemoe", "hidden_act": "silu", "torch_dtype": "bfloat16"}
    config |= {"num_local_experts": 6, "num_experts_per_tok": 3, "num_hidden_layers": 2}
    config |= {"hidden_size": 32, "intermediate_size": 48}
    (folder / "config.json").write_text(json.dumps(config))
    options = shlex.split("--dtype float16 --backward --min-tokens 7 --max-tokens 8 --backend xla")
    assert main(["tune", "--model", str(folder), *options]) == 0
    assert [(p.direction, p.tokens) for p in searched] == [("forward", 8), ("backward", 8)]
    assert source_for_rank(7, 6, 6, 32, 48, 3, "float16") == "table"


@pytest.mark.parametrize("gate", ["none", "pair", "interleaved"])
def test_the_epilogue_options_reach_the_key(path, searched, gate):
    options = f"--gate {gate} --biases --activation relu2 --layout in_out --max-tokens 1".split()
    assert main(["tune", *SIZES, *options]) == 0
    [problem] = searched
    assert (problem.gate or "none", problem.hidden, problem.layout) == (gate, 24, "in_out")
    assert problem.bias1 and problem.bias2 and problem.activation.name == "relu2"


def test_the_low_rank_kernels_tactics_are_saved_and_found(path, searched, monkeypatch):
    monkeypatch.setattr(runner.JaxRunner, "refusal", lambda *_: None)
    case = make_case(8, layout="out_in")
    sizes = "--experts 5 --top-k 2 --model-width 128 --expert-width 192 --min-tokens 8"
    options = f"{sizes} --max-tokens 8 --lora-rank 4 --adapters 3 --lora-pair".split()
    case = with_adapters(case, jnp.zeros(8, int), ranks=(4, 4), pairs=["a1", "b1"])
    with device.target(device.H100):
        assert main(["tune", *options]) == 0
        [choice] = jmoe.explain(call, case)
    heuristic, *_, saved = BACKENDS["pallas"].candidates(*searched)
    assert (choice.source, choice.tactic) == ("table", saved)
    assert saved.up_lora != heuristic.up_lora


def test_an_interrupted_run_keeps_what_it_finished_and_resumes(path, searched, monkeypatch):
    command, whole = ["tune", *SIZES, "--max-tokens", "16"], tune.search

    def interrupted(tasks):
        yield from whole(tasks[:2])
        raise KeyboardInterrupt

    monkeypatch.setattr(tune, "search", interrupted)
    assert main(command) == 130 and len(jmoe.Table.load(path)) == 2
    monkeypatch.setattr(tune, "search", whole)
    assert main(command) == 0 and len(jmoe.Table.load(path)) == len(searched) == 5
    assert main([*command, "--retune"]) == 0 and len(searched) == 10


def test_a_bucket_that_could_not_be_tuned_fails_the_command(path, monkeypatch, capsys):
    monkeypatch.setattr(tune, "search", lambda tasks: [None] * len(tasks))
    assert main(["tune", *SIZES, "--max-tokens", "2"]) == 1
    assert "2 failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options, message",
    [
        (SIZES[4:], "Missing: --experts, --top-k"),
        ([*SIZES, "--tp", "5"], "--tp 5 must divide"),
        ([*SIZES, "--ep", "6"], "more than the 5 experts"),
        ([*SIZES, "--top-k", "6"], "more than the 5 experts"),
        ([*SIZES, "--min-tokens", "9", "--max-tokens", "8"], "is above --max-tokens"),
    ],
)
def test_bad_options_are_named(path, searched, capsys, options, message):
    assert main(["tune", *options]) == 2
    assert message in capsys.readouterr().err and not path.exists()


def test_an_output_that_is_not_a_table_stops_the_run_before_it_starts(tmp_path, searched, capsys):
    path = tmp_path / "notes.txt"
    path.write_text("notes")
    assert main(["tune", *SIZES, "-o", str(path)]) == 2
    assert "not valid JSON" in capsys.readouterr().err
    assert not searched and path.read_text() == "notes"


def test_show_goes_on_past_a_bad_file(path, capsys):
    assert main(["show", str(path), str(FIXTURE)]) == 2
    printed = capsys.readouterr()
    assert path.name in printed.err
    assert "up(rows=128 cols=128 depth=64 consumers=2 turns)" in printed.out
