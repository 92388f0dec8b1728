import functools
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import pytest
import torch

import jmoe
from bench import finetune, timing, workloads
from bench.__main__ import PEERS
from bench.checks import check
from bench.floor import Limits, Work, floor_us, power_bound
from bench.models import FORMATS, NAMES, SHARE, STANDARD, Model, Task
from bench.session import step
from bench.sides import FROM_JAX, SIDES
from bench.tactics import trace_cell
from jmoe.tuning.key import key_of
from torch_bridge.runtime import bucket

MODEL = Model("small", 32, 2, 64, 48)


def test_the_expected_results_are_the_oracles():
    [case] = workloads.make_cases(MODEL, 40, train=True, count=1, device="cpu")

    def half_squared_norm(x, logits, w1, w2):
        experts = jmoe.Experts(w1, w2, layout="out_in")
        out = jmoe.reference.fused_moe(x, logits, experts, jmoe.Router(MODEL.top_k))
        return (out**2).sum() / 2, out

    names = ("x", "logits", "w1", "w2")
    inputs = [getattr(case, name).detach().float().numpy() for name in names]
    gradients, out = jax.jit(jax.grad(half_squared_norm, (0, 1, 2, 3), has_aux=True))(*inputs)
    oracle = {"out": out} | {f"d{name}": it for name, it in zip(names, gradients, strict=True)}
    oracle = {name: torch.tensor(jax.device_get(array)) for name, array in oracle.items()}
    assert check(SIDES["jmoe"], workloads.expected(case, MODEL.top_k), oracle) < 1e-5


def test_the_expected_results_with_adapters_and_a_map_are_the_oracles():
    [case] = workloads.make_cases(MODEL._replace(shards=2, adapters=3), 40, count=1, device="cpu")
    x, logits, w1, w2, lora = jax.tree.map(
        lambda t: t.float().numpy(), (case.x, case.logits, case.w1, case.w2, tuple(case.lora))
    )
    oracle = jax.jit(jmoe.reference.fused_moe)(
        *(x, logits, jmoe.Experts(w1, w2, layout="out_in"), jmoe.Router(MODEL.top_k)),
        expert_map=case.expert_map.numpy(),
        lora=jmoe.LoRA(*lora),
        adapter_ids=case.adapter_ids.numpy(),
    )
    oracle = {"out": torch.tensor(jax.device_get(oracle))}
    assert check(SIDES["jmoe"], workloads.expected(case, MODEL.top_k), oracle) < 1e-5
    with pytest.raises(ArithmeticError):
        check(SIDES["vllm"], workloads.expected(case.without_adapters, MODEL.top_k), oracle)


def test_a_share_counts_only_its_own_work():
    [case] = workloads.make_cases(Model("", 4, 2, 8, 8, shards=2), 3, count=1, device="cpu")
    logits = torch.tensor([[2.0, 0, 1, 0], [2, 0, 0, 1], [0, 0, 1, 2]])
    case = case._replace(logits=logits, adapter_ids=torch.tensor([5, 6, 7]))
    assert workloads.routing_statistics([case], 2) == pytest.approx(Work(1, 2, 2, 4 / 3))


@pytest.mark.parametrize(
    ("routing", "least", "most"), [("uniform", 1, 2), ("skew-8x", 7.8, 8.2), ("skew-all", 16, 16)]
)
def test_the_busiest_experts_load(routing, least, most):
    cases = workloads.make_cases(MODEL, 1024, routing, device="cpu")
    assert least <= workloads.routing_statistics(cases, MODEL.top_k).busiest <= most
    assert cases[0].w1.data_ptr() != cases[1].w1.data_ptr()


@pytest.mark.parametrize("name", ["out", "dw1"])
@pytest.mark.parametrize("factor", [0, 1.03, torch.nan])
def test_a_wrong_result_is_refused(name, factor):
    expected = {"out": torch.ones(8, 4), "dw1": torch.ones(3)}
    with pytest.raises(ArithmeticError, match=f"{name} is wrong"):
        check(SIDES["jmoe"], expected | {name: expected[name] * factor}, expected)


@pytest.mark.parametrize(
    "task",
    [
        Task(MODEL, 40, train=True),
        Task(Model("small", 4, 2, 64, 192, "int4"), 40, train=True),
        Task(MODEL._replace(shards=2), 40),
        Task(MODEL._replace(adapters=3), 40),
        *(Task(Model("small", 4, 2, 64, 192, format), 40) for format in FORMATS),
    ],
    ids=str,
)
def test_the_problems_that_are_tuned_are_those_that_are_timed(task, monkeypatch):
    model, _, train = task
    cases = workloads.make_cases(model, 40, train=train, count=1, device="cpu")
    [case], [layer] = SIDES["jmoe"].prepare(cases), SIDES["jmoe"].variants(model, 40).values()
    monkeypatch.setattr(bucket.Bucket, "_compile", mock.Mock(side_effect=InterruptedError))

    def until_compiling(case):
        with pytest.raises(InterruptedError):
            step(layer, case)

    timed = [key_of(c.problem, c.backend) for c in jmoe.explain(until_compiling, case)]
    tuned = [key_of(c.problem, c.backend) for c in jmoe.explain(lambda: trace_cell(task))]
    assert tuned == timed and len(timed) == 1 + train


@pytest.mark.parametrize(("side", "format"), [("jmoe", "fp8_block"), ("w4a8", "int4")])
def test_jmoe_gives_the_expected_results_in_fp8(side, format):
    model = Model("small", 4, 2, 64, 192, format)
    [case] = SIDES[side].prepare(workloads.make_cases(model, 40, count=1, device="cpu"))
    [layer] = SIDES[side].variants(model, 40).values()
    results, expected = step(layer, case), workloads.expected(case, model.top_k)
    assert 1e-2 < check(SIDES[side], results, expected, fp8=model.fp8) < 6e-2


@pytest.mark.parametrize("side", ["jmoe", "unprepared"])
def test_quantised_training_has_gradients_for_the_tokens_and_logits(side):
    model = Model("small", 4, 2, 64, 192, "nvfp4")
    [case] = SIDES[side].prepare(workloads.make_cases(model, 40, train=True, count=1, device="cpu"))
    [layer] = SIDES[side].variants(model, 40).values()
    results, expected = step(layer, case), workloads.expected(case, model.top_k)
    assert [*expected] == ["out", "dx", "dlogits"] and check(SIDES[side], results, expected) < 1e-2


@pytest.mark.parametrize(
    ("side", "dtype", "least"),
    [
        ("fp8_compute", torch.bfloat16, 2e-2),
        ("float32_masters", torch.float32, 0),
        ("float16", torch.float16, 0),
    ],
)
def test_a_training_step_in_another_precision(side, dtype, least):
    cases = workloads.make_cases(
        model := Model("small", 4, 2, 128, 256), 40, train=True, count=1, device="cpu"
    )
    [case], [layer] = SIDES[side].prepare(cases), SIDES[side].variants(model, 40).values()
    results = step(layer, case)
    assert results["dw1"].dtype == results["dw2"].dtype == dtype
    assert check(SIDES[side], results, workloads.expected(cases[0], model.top_k)) > least


@pytest.mark.parametrize("train", [False, True])
def test_the_grouped_mm_baseline(train, monkeypatch):
    histc = torch.histc  # On the CPU it takes only floats.
    monkeypatch.setattr(torch, "histc", lambda ids, **bins: histc(ids.float(), **bins))
    [case] = workloads.make_cases(MODEL, 40, train=train, count=1, device="cpu")
    [layer] = SIDES["grouped_mm"].variants(MODEL, 40).values()
    assert check(SIDES["grouped_mm"], step(layer, case), workloads.expected(case, 2)) < 1e-2


def test_the_floor():
    qwen3, floor = STANDARD[1], functools.partial(floor_us, limits=Limits(3.2e6, 790e6))
    one, many = Work(touched=8, rows=8), Work(touched=128, rows=8 * 8192)
    assert floor(Task(qwen3, 1), one) == pytest.approx(23.6, abs=0.05)
    assert floor(Task(qwen3, 8192), many) == pytest.approx(783, abs=0.5)
    assert floor(Task(qwen3, 8192, train=True), many) == pytest.approx(3 * 783, abs=1.5)
    frozen = Task(qwen3._replace(format="int4"), 8192, train=True)
    assert floor(frozen, many) == pytest.approx(2 * 783, abs=1)
    fp8 = qwen3._replace(format="fp8_block")
    assert floor(Task(fp8, 8192), many) == pytest.approx(783 / 2, abs=0.5)
    # Each of 8 adapters has 16 * (3 * 2048 + 3 * 768) weights.
    assert floor(Task(qwen3, 1), one._replace(adapted=8)) == pytest.approx(24.27, abs=0.05)
    share = Task(SHARE._replace(format="fp8_block"), 128)
    assert floor(share, Work(touched=32, rows=128)) == pytest.approx(441.5, abs=0.1)


@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
@pytest.mark.parametrize("model", NAMES["large"], ids=lambda model: model.name)
def test_large_batches_count_as_power_bound_and_decoding_does_not(model, format):
    def bound(tokens):
        work = Work(model.local_experts, rows=tokens * model.top_k / model.shards)
        task = Task(model._replace(format=format), tokens)
        return power_bound(task, work, Limits(3.14e6, 694e6))

    assert bound(8192) and not bound(16)


@pytest.mark.parametrize("format", FORMATS)
def test_the_floor_counts_the_bytes_that_are_stored(format):
    model = Model("small", 2, 1, 512, 512, format)
    [case] = workloads.make_cases(model, 1, count=1, device="cpu")
    stored = [case.w1, case.w2, *(weight.scales for weight in case.quantized or ())]
    assert 1 <= sum(t.nbytes for t in stored) / (2 * model.expert_bytes) < 1.01


def test_the_finetuning_step_is_the_same_with_and_without_patch():
    trainers = finetune.make_trainers(Model("", 4, 2, 64, 48), 8, 4, "cpu")  # It compares them.
    for trainer in trainers.values():
        before = {name: p.clone() for name, p in trainer.block.named_parameters()}
        trainer.step()
        moved = {n for n, p in trainer.block.named_parameters() if not torch.equal(p, before[n])}
        assert len(moved) == 4 and all("lora_" in name for name in moved)


def test_a_card_that_slows_down_favours_no_side():
    replayed = []

    class Graph:
        calls = 2

        def __init__(self, us):
            self.us = us

        def replay(self):
            replayed.append(self.us)
            return self.calls * self.us * (1 + len(replayed) / 100)

    times = timing.race({"a": {"good": Graph(100), "bad": Graph(200)}, "b": {"only": Graph(150)}})
    assert times["b"]["only"] / times["a"]["good"] == pytest.approx(1.5, rel=0.01)
    assert replayed.count(200) < replayed.count(100) == replayed.count(150)


@pytest.mark.parametrize("missed", [0, 1, 3])
def test_a_profile_is_of_one_call(missed):
    events = [
        SimpleNamespace(
            name=name,
            device_type=torch.autograd.DeviceType.CUDA,
            time_range=torch.autograd.profiler_util.Interval(10 * call + start, 10 * call + end),
        )
        for call in range(4)
        for name, start, end in (("route", 0, 1), ("up", 1, 6), ("down", 5, 9))
    ]
    with mock.patch("torch.profiler.profile") as profile:
        profile().__enter__().events.return_value = events[missed:]
        kernels = timing.kernel_times(mock.Mock(calls=2))
    assert [tuple(it.values()) for it in kernels] == [("route", 0, 1), ("up", 1, 5), ("down", 5, 4)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "sides"),
    [
        (["--profile", "--format=bf16,fp8_block,fp8_channel,mxfp4"], SIDES),
        (["--profile", "--train"], SIDES),
        (["--jax", "--train"], FROM_JAX),
    ],
    ids=["forward", "train", "jax"],
)
def test_a_whole_run(tmp_path, mode, sides):
    """With every peer that is installed, or whose pack is unpacked on PYTHONPATH."""
    peers = [n for n in PEERS if n in sides and (sides[n].trains or "--train" not in mode)]
    options = ["--models=8x2x256x256", "--tokens=1024", "--routing=uniform,skew-all", "--no-tune"]
    options += ["--sustain=0.05", f"--peers={','.join(peers)}", *mode]
    command = [sys.executable, "-m", "bench", *options, "--json", tmp_path / "run.json"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    results = json.loads((tmp_path / "run.json").read_text())
    for cell in results["cells"][1::2]:
        model = Model(**results["models"][cell["model"]], format=cell["format"])
        able = {name for name in peers if sides[name].runs(model) and not sides[name].lacks()}
        assert cell["busiest"] == 4 and set(cell["sides"]) == {"jmoe", *able}
        for side in cell["sides"].values():
            assert min(side["us"], side["burst_us"]) > cell["floor_us"] > 0
            assert "--jax" in mode or side["kernels"]
