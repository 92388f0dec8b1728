"""Two processes give the tokens that one gives, which are those of transformers."""

import json
import os
import pickle
import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.jmoe_vllm import models

pytestmark = pytest.mark.vllm

TENSOR = {"tensor_parallel_size": 2}
EXPERT = {**TENSOR, "enable_expert_parallel": True}
DISPATCHED = {"data_parallel_size": 2, "enable_expert_parallel": True}


class Job(NamedTuple):
    options: dict
    width: int
    held: tuple[int, int]  # Each rank's number of experts, and their width with any padding.
    scheme: str | None = None
    family: str = "qwen3_moe"


JOBS = {
    "tensor-padded": Job(TENSOR, 168, (4, 88)),
    "tensor-whole-fp8-blocks": Job(TENSOR, 384, (4, 256), "fp8-block"),
    # A rank's width cuts a group, so vLLM loads this through its fallback for integers.
    "tensor-awq": Job(TENSOR, 384, (4, 192), "awq"),
    "tensor-gpt-oss": Job(TENSOR, 160, (4, 96), "mxfp4", "gpt_oss"),
    "tensor-adapters": Job(TENSOR | models.LORA, 168, (4, 88)),
    "expert": Job(EXPERT, 128, (2, 128)),
    "dispatched-in-fp8": Job(DISPATCHED, 128, (2, 128), "fp8-block"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Runs all jobs in one pair of processes, because importing vLLM takes longer than a job."""
    folder, jobs = tmp_path_factory.mktemp("ranks"), []
    for name, job in JOBS.items():
        if job.options.get("enable_lora"):
            expected, adapters = models.write_with_adapters(folder / name, width=job.width)
        else:
            oracle = models.write(folder / name, job.family, job.scheme, job.width)
            expected, adapters = models.continuations(oracle), None
        checks = {"expected": expected, "scheme": job.scheme, "adapters": adapters}
        jobs.append((folder / name, job.options, checks))
    (folder / "jobs").write_bytes(pickle.dumps(jobs))
    with (folder / "log").open("w") as log:
        ranks = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.jmoe_vllm.rank", folder],
                env={**os.environ, "RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"},
                stdout=log,
                stderr=log,
            )
            for rank in "01"
        ]
    try:
        for rank in ranks:
            rank.wait(400)
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.mark.parametrize("name", JOBS)
def test_two_ranks(folder, name):
    for rank in 0, 1:
        passed = folder / name / f"passed-{rank}"
        assert passed.exists(), (folder / "log").read_text()[-4000:]
        facts = json.loads(passed.read_text())
        assert facts["log"].startswith("jmoe runs 1 of 1 ")
        assert (facts["experts"], facts["width"]) == JOBS[name].held
        assert facts["fp8_tokens"] == (name == "dispatched-in-fp8")
