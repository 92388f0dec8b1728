"""The GEMMs that a problem consists of, as far as the choice of a tile depends on them."""

import functools
import math
import statistics
from typing import NamedTuple

from jmoe.experts import other_layout
from jmoe.problem import Problem
from jmoe.quant.format import Scheme
from jmoe.quant.fp8 import BLOCK

_QUANTILES = [statistics.NormalDist().inv_cdf((i + 0.5) / 8) for i in range(8)]


class Shape(NamedTuple):
    """One GEMM of a problem, whose weights are `inputs` by `outputs`.

    With `for_weights`, the GEMM computes the gradient of such weights, in fp8 if it has a `scheme`.
    """

    inputs: int  # The number of inputs in each segment of the contraction.
    outputs: int  # The number of outputs in each part.
    layout: str
    parts: int = 1
    segments: int = 1
    for_weights: bool = False
    effort: float = 1.0  # The cost of the epilogue, relative to a plain store.
    scheme: Scheme | None = None
    scaled_by_step: bool = False  # Whether fp8 rows have a scale for each step of the main loop.
    affine: bool = False  # Whether there is a bias, or a weight for each row.
    rounds: bool = False  # Whether the epilogue could round the result to block fp8.
    # The factor of a weight gradient that is gathered from the tokens: "inputs" or "outputs".
    gathered: str | None = None

    @property
    def transposed(self) -> bool:
        """Whether the GEMM sums across the stored rows of quantised weights."""
        return self.layout == "in_out"

    @property
    def stored(self) -> tuple[int, int]:
        """The rows and the columns of a weight gradient, as the weights are stored."""
        return (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)

    @property
    def fp8(self) -> bool:
        """Whether tensor cores that take fp8 can multiply in it."""
        return bool(self.scheme and suits_fp8(self.scheme) and not self.transposed)

    @property
    def decoded(self) -> bool:
        """Whether the weights are decoded into registers."""
        return self.scheme is not None and not self.fp8


def suits_fp8(scheme: Scheme) -> bool:
    """Whether such weights meet fp8 rows, with scales that hold for 128 inputs at the least.

    mxfp4's finer scales are powers of two, which e4m3 can take into its own exponents.
    """
    if scheme.zeros or scheme.prepared:
        return False
    return scheme.rows is not None and (scheme.group % BLOCK == 0 or scheme.format == "mxfp4")


def keeps_float32(problem: Problem, shape: Shape) -> bool:
    """Whether the product reaches its epilogue in float32, and so takes twice the registers."""
    wide = problem.out_dtype or (problem.wide_dtype if problem.is_layer else None)
    return wide == "float32" and not shape.for_weights


def shapes(problem: Problem) -> dict[str, Shape]:
    """The problem's GEMMs, keyed by the name of each one's field in the tactic."""
    model, hidden, layout = problem.model, problem.hidden, problem.layout
    outputs, arrays = hidden * (2 if problem.gate else 1), 2 if problem.gate == "pair" else 1
    first, second = problem.w1_format, problem.w2_format
    layout1, layout2 = ("out_in" if scheme else layout for scheme in (first, second))
    if problem.direction == "forward":
        parts = 2 if problem.gate in ("first", "last", "pair") else 1
        rows = problem.x_format or (first and first.rows), second and second.rows
        steps = [bool(scheme and scheme.group) for scheme in rows]
        up = Shape(model, outputs // parts, layout1, parts, scheme=first, scaled_by_step=steps[0])
        down = Shape(hidden, model, layout2, scheme=second, scaled_by_step=steps[1])
        affine = problem.bias1 or problem.weight_on_input
        up = up._replace(affine=affine, rounds=_rounds_by_block(problem))
        down = down._replace(affine=problem.bias2)
        return {"up": up, "down": down} if problem.is_layer else {"tile": up}
    if problem.fp8_backward:
        scheme = Scheme("fp8_block", group=BLOCK)
        in_fp8 = functools.partial(Shape, layout="out_in", scheme=scheme, scaled_by_step=True)
        return {
            "up": in_fp8(outputs, model),
            "down": in_fp8(model, hidden, effort=4),
            "w1": in_fp8(model, outputs // arrays, for_weights=True),
            "w2": in_fp8(hidden, model, for_weights=True),
        }
    up = Shape(outputs // arrays, model, other_layout(layout1), segments=arrays, scheme=first)
    w1 = Shape(model, outputs // arrays, layout, for_weights=True)
    if not problem.is_layer:
        return {"lhs": up, "rhs": w1}
    w1 = w1._replace(gathered="inputs")
    down = Shape(model, hidden, other_layout(layout2), effort=3, scheme=second)
    w2 = Shape(hidden, model, layout, for_weights=True, gathered="outputs")
    return {"up": up, "down": down, "w1": w1, "w2": w2}


def group_sizes(problem: Problem) -> tuple[float, list[float]]:
    """How many groups have rows, and a sample of their sizes."""
    mean = problem.rows_per_expert
    used = 1 - (1 - min(problem.top_k / problem.global_experts, 1)) ** problem.tokens
    mean /= used
    # Real routers are less even than a random one.
    spread = math.sqrt(mean * (1 - 1 / problem.global_experts) + (0.08 * mean) ** 2)
    sizes = [min(max(mean + spread * z, 1), problem.rows) for z in _QUANTILES]
    return used * problem.experts, sizes


def _rounds_by_block(problem: Problem) -> bool:
    """Whether a plain activation's rows are needed only in fp8, with a scale for each block."""
    rows = problem.w2_format and problem.w2_format.rows
    plain = problem.gate != "interleaved" and not problem.adapters
    return bool(plain and rows and rows.group == BLOCK and not rows.static)
