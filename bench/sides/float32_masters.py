"""jmoe on float32 master weights, which it rounds to bf16 in every call."""

from functools import partial

from bench.sides import jmoe
from bench.workloads import Case, repacked

variants = partial(jmoe.variants, compute="bfloat16")


def prepare(cases: list[Case]) -> list[Case]:
    def widened(case: Case) -> dict[str, object]:
        masters = {"w1": case.w1, "w2": case.w2}
        return {n: w.detach().float().requires_grad_(w.requires_grad) for n, w in masters.items()}

    return repacked(cases, widened)
