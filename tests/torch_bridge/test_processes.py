"""Failed compiles, forks, and the worker processes of a warm-up."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import Future

import jax
import pytest
import torch

from jmoe.tuning import workers
from tests.torch_bridge import oracle
from tests.torch_bridge.oracle import CPU, HALF, K, assert_close, leaves
from torch_bridge import fused_moe, fused_topk, warmup
from torch_bridge.launcher import cache, plugin
from torch_bridge.runtime import tracing
from torch_bridge.runtime.warmup import start_warmup


def test_a_failed_xla_compile_is_tried_again(compiled, monkeypatch):
    def exhausted(lowered):
        raise MemoryError

    tensors = CPU.layer(5)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(jax.stages.Lowered, "compile", exhausted)
        fused_moe(*tensors, K)
    assert_close(fused_moe(*tensors, K), oracle.moe(*tensors), CPU.tolerance)


def test_kernels_that_failed_to_compile_are_all_tried_again(launches, monkeypatch):
    failed, tensors = Future(), HALF.layer(1)
    failed.set_exception(MemoryError())
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(plugin, "compile_kernel", lambda module, device: failed)
        fused_moe(*tensors, K)
    assert not launches
    fused_moe(*tensors, K)
    assert len(launches) > 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_spawn():
    tensors, context = CPU.layer(5), multiprocessing.get_context("fork")
    expected = fused_moe(*tensors, K)
    answers = context.SimpleQueue()

    def child():
        try:
            fused_moe(*tensors, K)
        except RuntimeError as error:
            answers.put(str(error))

    process = context.Process(target=child)
    process.start()
    process.join(30)
    process.kill()
    assert not answers.empty() and "spawn" in answers.get()
    assert torch.equal(fused_moe(*tensors, K), expected)


def test_a_warmup_lowers_both_passes_in_a_worker(launches, monkeypatch, tmp_path):
    monkeypatch.setenv(workers.VARIABLE, "1")
    monkeypatch.setenv("JMOE_CACHE_DIR", str(tmp_path))
    here, lower = [], tracing.lower
    monkeypatch.setattr(tracing, "lower", lambda f, specs: here.append(specs) or lower(f, specs))
    [logits] = leaves(HALF.logits(4))

    def step(tokens):
        fused_topk(logits[:tokens], logits[:tokens], K, True)[0].sum().backward()

    warmup(step, 4)
    assert [specs[0].shape[0] for specs in here] == [1, 1]
    assert len(launches) == len([*cache.folder().glob("[!.]*")]) == 6


def test_a_worker_needs_no_torch(monkeypatch):
    monkeypatch.setenv(workers.VARIABLE, "1")
    pool = workers.Workers()
    try:
        assert pool.call(tracing.Job._make, [0] * 4) == (0,) * 4
        assert pool.call(eval, "'torch' in __import__('sys').modules") is False
        assert pool.call(os.getpid) != os.getpid()
    finally:
        pool.close(cancel=True)


def test_the_wait_for_a_started_warmup_outlasts_its_workers(monkeypatch):
    closed = []
    monkeypatch.setattr(workers.Workers, "close", lambda *_, **__: closed.append(time.sleep(0.2)))
    start_warmup(lambda: None, 4)()
    assert len(closed) == 1


def test_a_started_warmup_runs_nothing_and_leaves_other_threads_alone(launches, compiled):
    logits = HALF.logits(4)

    def route(tokens):
        fused_topk(logits[:tokens], logits[:tokens], K, True)

    def rehearse():
        thread = threading.Thread(target=route, args=[1])
        thread.start()
        thread.join()
        route(1)

    start_warmup(rehearse, 4)()
    assert (len(launches), len(compiled)) == (1, 3)
    route(3)
    assert (len(launches), len(compiled)) == (2, 3)
