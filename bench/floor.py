"""The time that the hardware cannot beat, from limits measured on the same card."""

from typing import NamedTuple

from bench.models import Model


class Limits(NamedTuple):
    """What the card does in a microsecond."""

    bytes_read: float
    flops: float


def floor_us(model: Model, tokens: int, touched: float, limits: Limits, *, train: bool) -> float:
    """The longer of moving the touched experts, input and output once, and doing the matmuls."""
    expert = 3 * model.width * model.expert_width
    bf16_moved = touched * expert + 2 * tokens * model.width
    flops = 2 * tokens * model.top_k * expert
    passes = 3 if train else 1
    return passes * max(2 * bf16_moved / limits.bytes_read, flops / limits.flops)
