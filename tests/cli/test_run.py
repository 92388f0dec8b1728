import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest
import torch

import jmoe
from jmoe import cli, device
from jmoe.cli import recording
from tests.checkpoint import tiny


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny.save(folder := tmp_path_factory.mktemp("granite"), torch.bfloat16)
    return folder


def test_the_built_in_layer(command):
    fields = command("run", "--tokens", 8, "--backend", "xla", "--format", "int8")
    assert fields["backend"] == "xla" and fields["tactic"].endswith("(heuristic)")
    assert 1e-4 < float(fields["error"].split()[0]) < 1e-2
    assert float(fields["time"].split()[0]) > 0
    assert "int8" in fields["layer"] and 5e-3 < float(fields["rounding"].split()[0]) < 2e-2


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_model_on_text(command, model, dtype):
    fields = command("run", "--model", model, "--layer", 1, "--tokens", 64, "--dtype", dtype)
    assert fields["input"] == "64 tokens of the Gettysburg Address"
    assert all(fields[name].endswith(": ok") for name in ("error", "experts", "weights", "routing"))


def test_the_users_text_reads_alike_in_any_encoding(tmp_path):
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        (tmp_path / "text").write_text("naïve\ntext\n", encoding, newline="\r\n")
        assert cli.run._read_text(tmp_path / "text") == "naïve\ntext"


def test_a_layer_that_is_misread_fails(command, model, monkeypatch):
    layer = jmoe.load_layer(model, 0)
    experts = dataclasses.replace(layer.experts, gate="last")
    wrong = dataclasses.replace(layer, experts=experts, router_weight=layer.router_weight[::-1])
    monkeypatch.setattr(cli.run, "load_layer", lambda *_, **options: wrong)
    fields = command("run", "--model", model, "--tokens", 64, status=1)
    assert fields["error"].endswith("ok")
    assert fields["experts"].endswith("FAILED") and fields["routing"].endswith("FAILED")


def test_only_a_gap_within_rounding_is_a_near_tie():
    experts = jmoe.Experts(jnp.ones((2, 2, 2), jnp.bfloat16), jnp.ones((2, 1, 2), jnp.bfloat16))
    weight = jnp.array([[1, 0], [1, 1]], jnp.bfloat16)
    layer = jmoe.Layer(router_weight=weight, router=jmoe.Router(1), experts=experts)
    x = jnp.array([[1, -1], [1, 0.003], [1, 0.02]], jnp.bfloat16)
    recorded = recording.Recording(x, jnp.ones((3, 1)), jnp.zeros((3, 1), int), x)
    assert recording.compare(layer, recorded, "xla")[2:] == (1, 1)


def test_without_transformers_the_input_is_seeded(command, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    fields = command("run", "--model", model, "--tokens", 64)
    assert fields["input"] == "64 seeded tokens (real text needs: pip install transformers)"
    assert fields["error"].endswith("ok") and "routing" not in fields


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--layer 1", "Name one with --model"),
        ("--model {model}/absent", "does not exist"),
        ("--model {model} --layer 3", "layers 0 to 2"),
        ("--model {model} --text {model}/absent", "No such file"),
        ("--model {model} --text {model}/model.safetensors", "not UTF-8"),
        ("--group 32", "Name one with --format"),
        ("--format mxfp4 --group 64", "has groups of 32"),
        ("--backend pallas --dtype float32", "cannot run"),
    ],
)
def test_bad_input_gets_one_line(command, model, arguments, message):
    [line] = command("run", *arguments.format(model=model).split(), status=2)["stderr"].splitlines()
    assert line.startswith("jmoe run: error: ") and message in line


def test_doctor_gives_each_cards_backend_and_the_reason(command):
    with device.target(device.H100):
        fields = command("doctor")
    assert fields["bfloat16"].startswith("pallas, because")
    assert fields["float32"].startswith("xla, because") and "float32" in fields["float32"]
    with device.target(device.Device("cuda", "NVIDIA A100", "8.0", 108)):
        assert command("doctor")["bfloat16"].startswith("pallas, because")
    with device.target(device.Device("cuda", "Tesla T4", "7.5", 40)):
        verdict = command("doctor")["bfloat16"]
    assert verdict.startswith("xla, because") and "Tesla T4" in verdict


def test_a_host_without_a_driver_sees_no_traceback():
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    command, root = [sys.executable, "-m", "jmoe", "doctor"], Path(__file__).parents[2]
    result = subprocess.run(command, env=environment, cwd=root, capture_output=True, check=True)
    assert b"because" in result.stdout and b"Traceback" not in result.stderr


def test_doctor_names_a_missing_cuda_plugin(command, monkeypatch):
    monkeypatch.setattr(cli.doctor.shutil, "which", lambda name: name)
    monkeypatch.setattr(cli.doctor, "PLUGINS", ("no-such-plugin",))
    with device.target(device.Device("cpu", "cpu")):
        assert command("doctor")["bfloat16"].endswith("pip install '.[cuda]'")
