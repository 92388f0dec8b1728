"""The serving benchmark's verdicts, and its engines' isolation. Neither needs vLLM."""

import numpy as np
import pytest

from bench.serve import report
from bench.serve.__main__ import Side


def record(side, kernel, **more):
    times = {"layers": 4, "start_s": 1.0, "plugin_s": 0.0}
    return {"format": "bf16", "side": side, "kernel": kernel, **times, **more}


def test_a_token_counts_as_the_same_only_after_the_same_tokens():
    block = np.ones((2, 3))
    stock = {"blocks": [block, block], "tokens": [[1, 2], [3, 4], [5, 6], [7, 8]]}
    ours = {"blocks": [block, 1.5 * block], "tokens": [[1, 2], [3, 0], [0, 6], [7, 8]]}
    assert report.agreement(stock, ours) == {"block_error": 0.5, "same_tokens": [0.75, 0.5]}


@pytest.mark.parametrize(
    "jmoe, problem",
    [
        (record("jmoe", "JmoeExperts", block_error=0.03), "differs from stock by 0.03"),
        (record("jmoe", "JmoeExperts", block_error=float("nan")), "differs from stock by nan"),
        (record("jmoe", "TritonExperts", block_error=0.0), "ran TritonExperts"),
        ({"format": "bf16", "side": "jmoe", "error": "no memory"}, "failed: no memory"),
    ],
)
def test_what_fails_a_run(jmoe, problem):
    [found] = report.problems([record("stock", "TritonExperts"), jmoe])
    assert f"bf16 on jmoe {problem}" in found


def test_the_ratio_is_over_the_best_engine_that_finished_the_case():
    records = [
        record("stock", "TritonExperts", tokens_per_s={"decode 1": 150}),
        record("stock-marlin", "MarlinExperts", tokens_per_s={"decode 1": 200}),
        record("stock-alone", "TritonExperts"),
        record("jmoe", "JmoeExperts", tokens_per_s={"decode 1": 250, "decode 8": 900}),
    ]
    last_row = report.tables(records).splitlines()[-1]
    assert last_row.replace(" ", "") == "|bf16,decode1|MarlinExperts|200|250|1.25|"


@pytest.mark.slow
def test_an_engine_that_fails_is_recorded_and_asked_nothing_more(tmp_path):
    side = Side("bf16", "stock", tmp_path, timeout=120)
    assert side.submit(int, "no number")() is None
    assert side.record["error"]
    assert side.submit(int, "1")() is None
