"""Everything static about a call that bears on which kernels run and how fast."""

import dataclasses
from typing import Literal

from jmoe.activations import Activation
from jmoe.device import Device
from jmoe.quant.format import Scheme
from jmoe.quant.fp8 import BLOCK

# The least D, F and rows for each expert at which fp8 products repay the rounding of their operands
# in a backward pass. docs/training.md has the times on each side of them.
FP8_BACKWARD_SIZES = 2048, 1024, 512


def wide_dtype(dtype: str) -> str:
    """The dtype for a layer's intermediate values that no tensor core reads.

    A gate, or an expert's output before its routing weight, may overflow float16 although the
    hidden rows and the result fit. bfloat16 has float32's range already.
    """
    return "float32" if dtype == "float16" else dtype


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """A layer of experts, or a grouped matmul [tokens, model] x [experts, model, hidden].

    A masked matmul is [experts, tokens, model] x [experts, model, hidden], and its `top_k` is the
    number of experts, so that `rows` counts its padding too. The "batched" op is a layer on rows
    that are padded in the same way.
    """

    device: Device
    op: Literal["experts", "matmul", "masked", "batched"]
    direction: Literal["forward", "backward"] = "forward"
    tokens: int
    model: int
    hidden: int
    experts: int  # The number of experts whose weights are held here.
    global_experts: int  # The number of experts that tokens choose from.
    top_k: int = 1
    dtype: str
    layout: str  # The layout of the plain weights, or "out_in" if there are none.
    gate: str | None = None  # The same as in `Experts`, or "pair" for a (gate, up) pair of arrays.
    activation: Activation | None = None
    bias1: bool = False
    bias2: bool = False
    weight_on_input: bool = False
    batch_invariant: bool = False
    w1_format: Scheme | None = None  # None for a plain array. A matmul's rhs counts as w1.
    w2_format: Scheme | None = None
    # The format of rows that arrive in fp8. `dtype` is then the dtype of the result.
    x_format: Scheme | None = None
    adapters: int = 0
    rank1: int = 0  # The rank of the first projection's adapters. A (gate, up) pair's are added.
    rank2: int = 0
    out_dtype: str | None = None  # The dtype of a matmul's result, if it is not `dtype`.
    # The caller's promise that at most this many pairs choose an expert that is held here. It only
    # shortens the buffers that have a row for each such pair, and is no part of a tuning key.
    max_rows: int | None = None
    # Whether the weights are the rounded copies of masters. A key has only `fp8_backward` of that.
    masters: bool = False

    @property
    def is_layer(self) -> bool:
        """Whether there are two projections, and not one matmul."""
        return self.op in ("experts", "batched")

    @property
    def wide_dtype(self) -> str:
        return wide_dtype(self.dtype)

    @property
    def rows(self) -> int:
        """The most rows that the grouped GEMMs can meet."""
        return self.tokens * self.top_k

    @property
    def rows_per_expert(self) -> float:
        """The mean number of rows that an expert gets under uniform routing."""
        return self.rows / self.global_experts

    @property
    def fp8_backward(self) -> bool:
        """Whether this is a backward pass that multiplies in fp8, on a card that can."""
        in_blocks = self.masters and self.w1_format and self.w1_format.format == "fp8_block"
        if not in_blocks or self.direction != "backward":
            return False
        model, hidden, rows = FP8_BACKWARD_SIZES
        whole = self.model % BLOCK == self.hidden % BLOCK == 0
        return whole and self.model >= model and self.hidden >= hidden and self.may_exceed(rows)

    def may_exceed(self, rows: int) -> bool:
        """Whether to take the path for experts that have more than that many rows each.

        The limit is a power of two of tokens, so that a whole bucket falls on one side of it. A
        batch-invariant call takes that path at every size.
        """
        tokens = -(-rows * self.global_experts // self.top_k)
        return self.batch_invariant or self.tokens > 1 << (tokens - 1).bit_length()
