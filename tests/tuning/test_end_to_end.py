"""Real backends on a real clock."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jmoe
from jmoe.tuning import folders, measure
from jmoe.xla.backend import XlaBackend
from tests.layers import TOLERANCE, call, make_case, oracle

pytestmark = pytest.mark.filterwarnings("error:jmoe (skipped|could not|lost)")

SIZES = {"model": 16, "hidden": 24, "count": 4, "dtype": "float32"}

SERVER = f"""
import jax, json, jmoe
from tests.layers import call, make_case

layer, sources = lambda case: call(case, backend="xla"), []
with jmoe.autotune() as tuner:
    for tokens in 1, 3, 384, 1000, 1024:
        case = make_case(tokens, **{SIZES})
        sources += [choice.source for choice in jmoe.explain(layer, case)]
        jax.eval_shape(layer, case)
print(json.dumps([sources, len(tuner.attempted)]))
"""


def error(result, expected):
    difference = np.asarray(result, np.float32) - expected
    return np.linalg.norm(difference) / np.linalg.norm(expected)


@pytest.fixture
def two_candidates(monkeypatch):
    """Each costs a compile."""
    every = XlaBackend.candidates
    monkeypatch.setattr(XlaBackend, "candidates", lambda *args: every(*args)[:2])


@pytest.mark.slow
def test_a_saved_table_serves_every_count_in_a_new_process(two_candidates, tmp_path):
    case, layer = make_case(384, **SIZES), jax.jit(lambda case: call(case, backend="xla"))
    table = jmoe.tune(layer, jax.eval_shape(lambda: case), max_tokens=1024)
    assert tuple(entry["key"]["tokens"] for entry in table) == jmoe.tuning.buckets(1024)
    for measured in (entry["measured"] for entry in table):
        assert measured["us"] > 0 and measured["candidates"] >= 2
    with jmoe.use_tactics(table, strict=True):
        assert error(layer(case), oracle(case)) < TOLERANCE["float32"]

    table.save(tmp_path / "table.json")
    printed = subprocess.check_output(
        [sys.executable, "-c", SERVER],
        cwd=Path(__file__).parents[2],
        env=os.environ | {folders.VARIABLE: str(tmp_path)},
    )
    assert json.loads(printed) == [["table"] * 5, 0]


def test_autotune_works_in_the_middle_of_tracing_a_sharded_gradient(two_candidates):
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    rows, whole = jax.P("data"), jax.P()
    lhs, rhs = np.random.default_rng(0).normal(size=(2, 3, 6, 10)).astype(np.float32)
    lhs, sizes = lhs[0].T, np.array([4, 0, 6], np.int32)

    @jax.shard_map(mesh=mesh, in_specs=(rows, whole), out_specs=rows)
    def product(lhs, rhs):
        return jmoe.grouped_matmul(lhs, rhs, sizes, backend="xla")

    with jmoe.autotune() as tuner:
        gradient = jax.jit(jax.grad(lambda *args: product(*args).sum()))(lhs, rhs)
    assert sorted(entry["key"]["direction"] for entry in tuner.table) == ["backward", "forward"]
    assert error(gradient, np.repeat(rhs.sum(-1), sizes, axis=0)) < TOLERANCE["float32"]


@pytest.mark.gpu
def test_the_kernels_are_tuned_from_jax():
    case = make_case(100, model=256, hidden=384, count=8)
    with jmoe.autotune() as tuner:
        assert error(call(case, backend="pallas"), oracle(case)) < TOLERANCE["bfloat16"]
    [entry] = tuner.table
    assert entry["key"]["backend"] == "pallas" and 2 < entry["measured"]["us"] < 1000


def torch_layer(device, dtype, **sizes):
    """A case, and a function that runs its first tokens through the bridge."""
    torch = pytest.importorskip("torch")
    import torch_bridge

    case = make_case(4, **sizes, dtype=dtype, layout="out_in")
    arrays = case.x, case.experts.w1, case.experts.w2, case.logits
    x, w1, w2, logits = (
        torch.tensor(a.astype("float32"), dtype=getattr(torch, a.dtype.name), device=device)
        for a in arrays
    )
    return case, x, lambda x: torch_bridge.fused_moe(x, w1, w2, logits[: len(x)], 2)


@pytest.mark.parametrize(
    "device, dtype, sizes",
    [
        ("cpu", "float32", {"model": 16, "hidden": 24}),
        pytest.param("cuda", "bfloat16", {"model": 256, "hidden": 384}, marks=pytest.mark.gpu),
    ],
    ids=["cpu", "gpu"],
)
def test_warmup_tunes_a_torch_model_under_the_keys_that_jax_uses(
    two_candidates, monkeypatch, tmp_path, device, dtype, sizes
):
    monkeypatch.setenv("JMOE_CACHE_DIR", str(tmp_path))
    case, x, layer = torch_layer(device, dtype, **sizes)
    import torch_bridge

    with jmoe.autotune() as tuner:
        torch_bridge.warmup(lambda tokens: layer(x[:tokens]), 2)
    assert [entry["key"]["tokens"] for entry in tuner.table] == [1, 2]
    assert jmoe.explain(layer, x[:2])[0].source == "heuristic"
    two = case.take(slice(2))
    with jmoe.use_tactics(tuner.table, strict=True), jax.default_device(jax.devices(device)[0]):
        assert error(layer(x[:2]).float().cpu(), oracle(two)) < TOLERANCE[dtype]
        [from_torch], [from_jax] = jmoe.explain(layer, x[:2]), jmoe.explain(call, two)
    assert from_torch == from_jax and from_torch.source == "table"


@pytest.mark.gpu
def test_nothing_is_timed_while_torch_captures_a_graph(monkeypatch, tmp_path):
    monkeypatch.setenv("JMOE_CACHE_DIR", str(tmp_path))
    case, x, layer = torch_layer("cuda", "bfloat16", model=256, hidden=384)
    import torch

    layer(x)
    monkeypatch.setattr(measure, "race", None)
    graph = torch.cuda.CUDAGraph()
    with jmoe.autotune() as tuner, torch.cuda.graph(graph):
        out = layer(x)
    graph.replay()
    assert not tuner.attempted
    assert error(out.float().cpu(), oracle(case)) < TOLERANCE["bfloat16"]
