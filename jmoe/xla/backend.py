"""The XLA backend's entry points and tactics."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import Array

from jmoe.device import Device
from jmoe.masters import Rounding
from jmoe.operands import (
    Aligned,
    AlignOperands,
    BatchedOperands,
    Gradients,
    LayerOperands,
    LogitsOperands,
    MaskedOperands,
    MatmulOperands,
    Operands,
    RouteOperands,
    Saved,
)
from jmoe.problem import Problem
from jmoe.quant.format import Parts
from jmoe.routing import Routing
from jmoe.xla import align, block, layer, masked, masters, matmul, route
from jmoe.xla.tiles import TileLoop, most_tiles

_HEIGHTS = tuple(2**power for power in range(11))
_CANDIDATES = 4
# XLA picks a product's algorithm, and so its rounding, by its shape.
_INVARIANT_HEIGHT = 64


@dataclasses.dataclass(frozen=True)
class XlaTactic:
    rows: int  # The height of a tile.


@dataclasses.dataclass(frozen=True)
class XlaBackend:
    name: str = "xla"

    def tactic_type(self, problem: Problem) -> type:
        return XlaTactic

    def candidates(self, problem: Problem) -> Sequence[XlaTactic]:
        if problem.batch_invariant:
            return [XlaTactic(_INVARIANT_HEIGHT)]
        ranked = sorted(_HEIGHTS, key=lambda height: _cost(problem, height))
        return [XlaTactic(height) for height in ranked[:_CANDIDATES]]

    def unavailable(self, device: Device) -> str | None:
        return None

    def unsupported(self, problem: Problem, tactic: object = None) -> str | None:
        if tactic is None:
            return None
        if not isinstance(tactic, XlaTactic):
            return f"its tactics are of type XlaTactic, not {type(tactic).__name__}"
        if type(tactic.rows) is not int or not 1 <= tactic.rows <= _HEIGHTS[-1]:
            return f"a tile has 1 to {_HEIGHTS[-1]} rows, not {tactic.rows!r}"
        if problem.batch_invariant and tactic.rows != _INVARIANT_HEIGHT:
            return f"with batch_invariant a tile has {_INVARIANT_HEIGHT} rows, not {tactic.rows}"
        return None

    def logits(self, operands: LogitsOperands) -> Array:
        return block.logits(operands)

    def route(self, operands: RouteOperands) -> Routing:
        return route.forward(operands)

    def route_backward(self, operands: RouteOperands, routing: Routing, d_weights: Array) -> Array:
        return route.backward(operands, routing, d_weights)

    def align(self, operands: AlignOperands) -> Aligned:
        return align.align(operands)

    def round_weight(self, master: Array, rounding: Rounding) -> Array | Parts:
        return masters.round_weight(master, rounding)

    def forward(
        self, operands: Operands, problem: Problem, tactic: XlaTactic, keep: bool = False
    ) -> tuple[Array, Saved | None]:
        loop = _loop(problem, tactic.rows)
        if isinstance(operands, MatmulOperands):
            return matmul.forward(operands, loop), None
        if isinstance(operands, MaskedOperands):
            return masked.forward(operands, loop), None
        if isinstance(operands, BatchedOperands):
            return layer.batched(operands, problem, self._loops(problem, loop)), None
        return layer.forward(operands, problem, self._loops(problem, loop), keep)

    def block(
        self, operands: LayerOperands, problem: Problem, tactic: XlaTactic, shared_tactic: Any
    ) -> Array:
        return block.forward(
            operands,
            lambda routed: self.forward(routed, problem, tactic)[0],
            lambda shared: self.forward(shared, shared.problem(), shared_tactic)[0],
        )

    def backward(
        self,
        operands: Operands,
        saved: Saved | None,
        cotangent: Array,
        problem: Problem,
        tactic: XlaTactic,
        wanted: frozenset[str],
    ) -> Gradients:
        loop = _loop(problem, tactic.rows)
        if isinstance(operands, MatmulOperands):
            return matmul.backward(operands, cotangent, loop, wanted)
        if isinstance(operands, MaskedOperands):
            return masked.backward(operands, cotangent, loop, wanted)
        assert isinstance(operands, LayerOperands) and saved is not None
        loops = self._loops(problem, loop)
        return layer.backward(operands, saved, cotangent, problem, loops, wanted)

    def _loops(self, problem: Problem, experts: TileLoop) -> layer.Loops:
        """The loops over the experts' and the adapters' groups.

        The adapters' groups are smaller, and their tiles take the height that the heuristic picks.
        """
        pairs = dataclasses.replace(problem, experts=problem.experts * max(problem.adapters, 1))
        return layer.Loops(experts, _loop(problem, self.candidates(pairs)[0].rows))


def _loop(problem: Problem, height: int) -> TileLoop:
    return TileLoop(height, stop_early=problem.device.platform == "cpu")


def _cost(problem: Problem, height: int) -> float:
    """The cost of a pass, in units of one row's arithmetic. Each tile also fetches its weights."""
    if not _loop(problem, height).stop_early:
        return most_tiles(problem.rows, problem.experts, height) * (height + 512)
    busy = min(problem.experts, problem.rows)
    # On average a group's last tile is half full.
    tiles = max(busy, problem.rows / height + busy * (height - 1) / (2 * height))
    return tiles * (height + 32)
