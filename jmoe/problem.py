"""Everything static about a call that bears on which kernels run and how fast."""

import dataclasses
from typing import Literal

from jmoe.activations import Activation
from jmoe.device import Device
from jmoe.quant.format import Scheme


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """A layer of experts, or a grouped matmul [tokens, model] x [experts, model, hidden].

    A masked matmul is [experts, tokens, model] x [experts, model, hidden], and its `top_k` is the
    number of experts, so that `rows` counts its padding too.
    """

    device: Device
    op: Literal["experts", "matmul", "masked"]
    direction: Literal["forward", "backward"] = "forward"
    tokens: int
    model: int
    hidden: int
    experts: int  # Those whose weights are here.
    global_experts: int  # Those that tokens choose from.
    top_k: int = 1
    dtype: str
    layout: str  # Of the plain weights, or "out_in" if there are none.
    gate: str | None = None  # As in `Experts`, or "pair" for a (gate, up) pair of arrays.
    activation: Activation | None = None
    bias1: bool = False
    bias2: bool = False
    weight_on_input: bool = False
    batch_invariant: bool = False
    w1_format: Scheme | None = None  # None for a plain array. A matmul's rhs counts as w1.
    w2_format: Scheme | None = None
    x_format: Scheme | None = None  # Of a masked matmul's fp8 lhs. `dtype` is then the result's.
    adapters: int = 0
    rank1: int = 0  # Of the adapters of each projection. A (gate, up) pair's ranks are added.
    rank2: int = 0

    @property
    def rows(self) -> int:
        """The most rows that the grouped GEMMs can meet."""
        return self.tokens * self.top_k

    @property
    def rows_per_expert(self) -> float:
        """The mean, under uniform routing."""
        return self.rows / self.global_experts
