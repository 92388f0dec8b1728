"""A layer's adapters, as stages of its forward and backward passes."""

import dataclasses
from typing import Any, Literal

from jax import Array

from jmoe.lora import Factor
from jmoe.operands import LayerOperands
from jmoe.pallas import gemm
from jmoe.pallas.epilogue import Gating
from jmoe.pallas.launch import Target
from jmoe.pallas.lora.addend import AddTerm
from jmoe.pallas.lora.batches import Batches, Choices, Singles, sort_by_adapter
from jmoe.pallas.lora.factor_gradient import Summands, factor_gradient
from jmoe.pallas.lora.factors import pieces_of
from jmoe.pallas.lora.low_rank import Inputs, Outputs, low_rank
from jmoe.pallas.lora.tactic import LowRank
from jmoe.pallas.plan import Pairs, Plan
from jmoe.pallas.rows import Rows
from jmoe.pallas.weights import Weights
from jmoe.problem import Problem

Projection = Literal["up", "down"]


@dataclasses.dataclass
class Adapters:
    """For one pass of a layer, which may have none."""

    operands: LayerOperands
    ids: Array  # The routing's.
    plan: Plan
    gating: Gating
    problem: Problem
    tactic: Any
    target: Target

    def __post_init__(self) -> None:
        self.choices = Choices(self.operands.adapter_ids, self.problem.adapters, self.problem.top_k)
        self.batches: dict[int, Batches] = {}  # By their height.

    def term(
        self,
        projection: Projection,
        rows: Rows,
        upcoming: Weights | None,
        keep: bool,
        weights: Array | None = None,
    ) -> Outputs:
        """For the projection's `rows`, or in a backward pass for the gradient of its outputs.

        `upcoming` are the weights of the GEMM that takes the term. With none it is not made.
        """
        if (factors := self._factors(projection)) is None:
            return Outputs(None, None)
        forward = self.problem.direction == "forward"
        shrink, expand = pieces_of(*factors, self.gating)[:: 1 if forward else -1]
        shape: LowRank = getattr(self.tactic, f"{projection}_lora")
        # The second of a forward pass's kernels comes after the first, and so after its inputs.
        early = forward and shape.rows == 1 and 1 in self.batches
        batches = self._batches(shape.rows)
        expand, held = expand if upcoming else (), (upcoming, self.plan.sizes)
        inputs = Inputs(rows, batches, shrink, expand, weights, held, early)
        name = f"{projection}_lora" if forward else f"{projection}_lora_gradient"
        return low_rank(inputs, shape, keep, self.target, name)

    def gradient(self, name: str, shrunk: Array, rows: Rows, weights: Array | None) -> Factor:
        """For the field `name` of the `LoRA`, given what lies on either side of that factor."""
        factors = self._factors("up" if name.endswith("1") else "down")
        assert factors is not None
        side = name.startswith("b")
        pieces = pieces_of(*factors, self.gating)[side]
        summands = Summands(shrunk, rows, weights, self.plan, self.choices)
        if isinstance(factors[side], tuple):
            gate, up = (factor_gradient(summands, (piece,), self.target) for piece in pieces)
            return gate, up
        return factor_gradient(summands, pieces, self.target)

    def _factors(self, projection: Projection) -> tuple[Factor, Factor] | None:
        if (lora := self.operands.lora) is None:
            return None
        a, b = (lora.a1, lora.b1) if projection == "up" else (lora.a2, lora.b2)
        return None if a is None or b is None else (a, b)

    def _batches(self, height: int) -> Batches:
        operands, plan, problem = self.operands, self.plan, self.problem
        if height in self.batches:
            return self.batches[height]
        if height == 1:
            pairs = Pairs(self.ids, operands.expert_map, operands.live_tokens)
            self.batches[height] = Singles(pairs, plan.row_of_pair, self.choices, problem.experts)
        else:
            self.batches[height] = sort_by_adapter(plan, self.choices, height, problem, self.target)
        return self.batches[height]


def plus_term(inputs: gemm.Inputs, term: Array | None) -> gemm.Inputs:
    """The GEMM with `term` added to its product. It loads weights while the term is being made."""
    if term is None:
        return inputs
    epilogue = AddTerm(inputs.epilogue, term, inputs.affine.offsets)
    return dataclasses.replace(inputs, epilogue=epilogue, early=True)
