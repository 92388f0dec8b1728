"""Tables that are already on users' disks.

version_1.json has the form that the first release saved, with made-up times. Never edit it: if a
test here fails, a change has orphaned every table like it.
"""

import functools
import itertools
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jmoe
from bench.models import HELD_OUT, STANDARD, TOKENS, Task
from bench.tactics import trace_cell
from jmoe import activations, device
from jmoe.backends import BACKENDS
from jmoe.problem import Problem
from jmoe.quant.format import Scheme
from jmoe.tuning import folders
from jmoe.tuning.resolve import served_by
from tests.layers import call, make_case
from tests.tuning.toys import arguments

FIXTURE = Path(__file__).with_name("version_1.json")
CPU = device.Device("cpu", "cpu")


def last_choice(card, function, *args):
    with device.target(card), jmoe.use_tactics(jmoe.Table.load(FIXTURE)):
        choice = jmoe.explain(function, *args)[-1]
    assert choice.source == "table"
    return choice.tactic


def test_version_1_opens_whole_and_is_saved_whole(tmp_path):
    jmoe.Table.load(FIXTURE).save(tmp_path / "copy.json")
    original, copy = (json.loads(p.read_text()) for p in (FIXTURE, tmp_path / "copy.json"))
    assert len(copy["entries"]) == 3 and all(e in copy["entries"] for e in original["entries"])


def test_version_1_serves_the_kernels():
    options = {"biases": True, "activation": "swiglu_oai", "layout": "out_in"}
    case = make_case(1300, model=256, hidden=384, count=4, choices=8, **options)
    tactic = last_choice(device.H100, call, case._replace(expert_map=np.arange(8)))
    assert (tactic.up.rows, tactic.up.turns, tactic.down.depth) == (128, True, 128)


def test_version_1_serves_a_users_activation():
    options = {"gate": None, "activation": lambda x: x * jax.lax.tanh(x), "weight_on_input": True}
    case = make_case(3, model=256, hidden=384, count=4, dtype="float16", **options)
    assert last_choice(CPU, call, case).rows == 3


def test_version_1_serves_a_backward_matmul():
    gradient = jax.grad(lambda *args: jmoe.grouped_matmul(*args).sum())
    assert last_choice(CPU, gradient, *arguments(7)).rows == 5


def scheme_named(name):
    format, *rest = name.split("/")
    group = int(rest.pop(0)[1:]) if rest[0].startswith("g") else 0
    return Scheme(format, group=group, scale_dtype=rest[0], **dict.fromkeys(rest[1:], True))


def test_the_shipped_table_serves_the_benchmarks_cells_and_no_held_out_model():
    def source(model, tokens=16):
        with device.target(device.H100):
            return jmoe.explain(functools.partial(trace_cell, Task(model, tokens)))[0].source

    cells = itertools.product([STANDARD[0], STANDARD[3]._replace(format="int4")], TOKENS)
    assert {source(*cell) for cell in cells} == {"shipped"}
    lone = [model._replace(format=format) for model in STANDARD for format in ("mxfp4", "nvfp4")]
    assert {source(model, 1) for model in lone} == {"shipped"}
    assert {source(model) for model in HELD_OUT} == {"heuristic"}


@pytest.mark.parametrize(
    "path", [FIXTURE, *folders.table_files(folders.SHIPPED)], ids=lambda p: p.name
)
def test_every_entry_for_the_kernels_is_still_legal(path):
    table = jmoe.Table.load(path)
    keys = [entry["key"] for entry in table if entry["key"]["backend"] == "pallas"]
    assert keys
    for key in keys:
        backend = BACKENDS[key.pop("backend")]
        key["device"] = device.Device("cuda", key["device"], "9.0", 132)
        if name := key.get("activation"):
            spec = name if name in activations.NAMES else "swiglu_oai"
            key["activation"] = activations.resolve(spec, "gate" in key)
        key |= {name: scheme_named(key[name]) for name in key if name.endswith("_format")}
        assert served_by(table, Problem(**key), backend)
