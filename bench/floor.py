"""The time that the hardware cannot beat, from limits measured on the same card."""

from typing import NamedTuple

from bench.models import Model


class Limits(NamedTuple):
    """What the card does in a microsecond."""

    bytes_read: float
    flops: float  # In bf16. The fp8 tensor cores are rated at twice that.


def floor_us(model: Model, tokens: int, touched: float, limits: Limits, *, train: bool) -> float:
    """The longer of moving the touched experts, input and output once, and doing the matmuls."""
    moved = touched * model.expert_bytes + 4 * tokens * model.width
    flops = 6 * tokens * model.top_k * model.width * model.expert_width
    rate = limits.flops * (2 if model.fp8 else 1)
    return (3 if train else 1) * max(moved / limits.bytes_read, flops / rate)
