"""The time that the hardware cannot beat, from limits measured on the same card."""

from typing import NamedTuple

from bench.models import Task

# It is set low: a sustained run of a cell that stays under the limit costs only time.
HOT_SHARE = 0.25


class Limits(NamedTuple):
    """What the card does in a microsecond."""

    bytes_read: float
    flops: float  # In bf16. The fp8 tensor cores are rated at twice that.


class Work(NamedTuple):
    """What the routing asks of the experts that are here, as means over the calls."""

    touched: float  # Experts.
    rows: float  # Pairs of a token and an expert.
    adapted: float = 0  # Pairs of an adapter and an expert.
    busiest: float = 1  # The largest load of any expert, over the mean load.


def floor_us(task: Task, work: Work, limits: Limits) -> float:
    """The longer of moving the touched weights, input and output once, and doing the matmuls."""
    passes = 1 + task.train * (2 if task.model.format == "bf16" else 1)  # Codes get no gradient.
    return passes * max(_parts_us(task, work, limits))


def power_bound(task: Task, work: Work, limits: Limits) -> bool:
    """Whether the tensor cores are busy enough that the card may reach its power limit."""
    moving, multiplying = _parts_us(task, work, limits)
    return multiplying >= HOT_SHARE * moving


def _parts_us(task: Task, work: Work, limits: Limits) -> tuple[float, float]:
    model, tokens, _ = task
    moved = work.touched * model.expert_bytes + work.adapted * model.adapter_bytes
    moved += 4 * tokens * model.width
    flops = 6 * work.rows * model.width * model.expert_width
    return moved / limits.bytes_read, flops / (limits.flops * (2 if model.fp8 else 1))
