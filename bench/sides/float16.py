"""jmoe on float16 copies of the tokens and the weights."""

from torch import Tensor

from bench.sides import jmoe
from bench.workloads import Case, repacked

variants = jmoe.variants


def prepare(cases: list[Case]) -> list[Case]:
    def half(tensor: Tensor) -> Tensor:
        return tensor.detach().half().requires_grad_(tensor.requires_grad)

    cases = repacked(cases, lambda case: {"w1": half(case.w1), "w2": half(case.w2)})
    return [case._replace(x=half(case.x)) for case in cases]
