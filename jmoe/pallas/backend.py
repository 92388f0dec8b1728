"""The Pallas backend: the Mosaic GPU kernels, on a GPU or in JAX's interpreter."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import Array

from jmoe import device
from jmoe.device import Device
from jmoe.masters import Rounding
from jmoe.operands import (
    Aligned,
    AlignOperands,
    BatchedOperands,
    Gradients,
    LayerOperands,
    LogitsOperands,
    Operands,
    RouteOperands,
    Saved,
)
from jmoe.pallas import backward, block, forward, generation
from jmoe.pallas.gemm.gradient_epilogue import with_gradient
from jmoe.pallas.gemm.shape import shapes
from jmoe.pallas.gemm.tactic import tactic_type
from jmoe.pallas.gemv.logits import Matrix, logits
from jmoe.pallas.generation import Generation, Setup
from jmoe.pallas.lora import tactic as adapted
from jmoe.pallas.masters.round_weights import round_weight
from jmoe.pallas.routing import align, plan, route
from jmoe.pallas.routing.gradient import logits_gradient
from jmoe.pallas.simt import elementwise
from jmoe.pallas.simt.launch import Target
from jmoe.pallas.simt.slab import PIECE
from jmoe.pallas.sm80 import generation as sm80
from jmoe.pallas.sm90 import generation as sm90
from jmoe.problem import Problem
from jmoe.quant.format import Parts
from jmoe.quant.fp8 import BLOCK
from jmoe.quant.weight import weight_bits, with_activations
from jmoe.routing import Routing

# By compute capability. A problem gets the first generation that takes all of its GEMMs.
GENERATIONS: dict[str, tuple[Generation, ...]] = {
    "9.0": (sm90, sm80),
    **dict.fromkeys(("8.0", "8.6", "8.9", "10.0", "12.0", "12.1"), (sm80,)),
}

# An expert with no more rows waits for its weights, and not for the tensor cores. w4a8's faster
# products gain only past that, and joining shared experts to the routed ones only up to it.
_FEW_ROWS = 32


@dataclasses.dataclass(frozen=True)
class PallasBackend:
    """The backend that runs the kernels: on a GPU, or with `interpret` in JAX's interpreter."""

    interpret: bool

    @property
    def name(self) -> str:
        return "interpret" if self.interpret else "pallas"

    def tactic_type(self, problem: Problem) -> type:
        return adapted.tactic_type(problem) if problem.adapters else tactic_type(problem)

    def candidates(self, problem: Problem) -> Sequence[Any]:
        problem = _as_run(problem)
        tiled = generation.candidates(problem, _generation(problem))
        return adapted.candidates(problem, tiled) if problem.adapters else tiled

    def unavailable(self, device: Device) -> str | None:
        # A CPU may still compile for a GPU, so it is refused only when a call is lowered for it.
        if self.interpret or device.capability in GENERATIONS or device.platform == "cpu":
            return None
        known = ", ".join(sorted(GENERATIONS, key=float))
        return f"the kernels need an NVIDIA GPU of capability {known}, and this is {device.kind}"

    def unsupported(self, problem: Problem, tactic: Any = None) -> str | None:
        if reason := self.unavailable(problem.device):
            return reason
        if reason := _fp8_rows_obstacle(problem):
            return reason
        if problem.dtype not in ("bfloat16", "float16"):
            return f"the kernels take bfloat16 and float16, not {problem.dtype}"
        if reason := _width_obstacle(problem):
            return reason
        card = _card(problem.device)
        if problem.is_layer and problem.experts > (most := plan.most_experts(card.shared_bytes)):
            return f"the kernels sort at most {most} experts on the {card.name}"
        if problem.activation is not None and (found := _activation_obstacle(problem)):
            return f"{found}, which cannot go into a kernel's epilogue"
        if tactic is None:
            return None
        if problem.adapters and (reason := adapted.illegal(problem, tactic)):
            return reason
        return generation.illegal(_as_run(problem), tactic, _generation(problem))

    def target(self, card: Device) -> Target:
        """A new target for one pass, with an empty log of launches."""
        # The interpreter gets only two cores, so that each block takes several tiles.
        card = _card(card)
        cores = 2 if self.interpret else card.cores
        return Target(self.interpret, cores, card.sm >= 90, card)

    def logits(self, operands: LogitsOperands) -> Array:
        return self._logits(operands, [], self.target(device.current()))[0]

    def route(self, operands: RouteOperands) -> Routing:
        return route.route(operands, self.target(device.current()))

    def route_backward(self, operands: RouteOperands, routing: Routing, d_weights: Array) -> Array:
        return logits_gradient(operands, routing.ids, d_weights, self.target(device.current()))

    def align(self, operands: AlignOperands) -> Aligned:
        return align.align(operands, self.target(device.current()))

    def round_weight(self, master: Array, rounding: Rounding) -> Array | Parts:
        return round_weight(master, rounding, self.target(device.current()))

    def forward(
        self, operands: Operands, problem: Problem, tactic: Any, keep: bool = False
    ) -> tuple[Array, Saved | None]:
        return _forward(operands, self._setup(problem, tactic), keep)

    def backward(
        self,
        operands: Operands,
        saved: Saved | None,
        cotangent: Array,
        problem: Problem,
        tactic: Any,
        wanted: frozenset[str],
    ) -> Gradients:
        assert not isinstance(operands, BatchedOperands)
        setup = self._setup(problem, tactic)
        if isinstance(operands, LayerOperands):
            assert saved is not None
            return backward.layer(operands, saved, cotangent, setup, wanted)
        return backward.matmul(operands, cotangent, setup, wanted)

    def block(
        self, operands: LayerOperands, problem: Problem, tactic: Any, shared_tactic: Any
    ) -> Array:
        """block.py explains the cases."""
        setup, parts = self._setup(problem, tactic), operands.block
        router, internal = operands.router_operands(), setup.target.internal()
        if parts is None or parts.shared is None:
            return _forward(operands.routed_part(*self._logits(router, [], internal)), setup)[0]
        gate = Matrix(parts.shared_gate, None, parts.shared_router.top_k)
        upcoming = block.worth_prefetching(parts.shared, setup.problem)
        own, gates = self._logits(router, [gate], internal, upcoming)
        if joined := block.joined(operands, problem, tactic, own, gates):
            both, whole = joined
            if not whole.may_exceed(_FEW_ROWS) and not self.unsupported(whole, tactic):
                return _forward(both, self._setup(whole, tactic))[0]
        addend = self._part(operands.shared_part(gates), internal, shared_tactic)
        return _forward(operands.routed_part(own), setup, addend=addend)[0]

    def _logits(
        self,
        operands: LogitsOperands,
        others: list[Matrix],
        target: Target,
        upcoming: Sequence[Array] = (),
    ) -> list[Array]:
        """The router's logits, and then the tokens' product with each of the `others`."""
        x, live = operands.x, operands.live_tokens
        if matmul := block.as_matmul(operands):
            return [self._part(matmul, target), *(others and logits(x, others, live, target))]
        own = Matrix(operands.weight, operands.bias, operands.outputs, operands.layout)
        return logits(x, [own, *others], live, target, upcoming)

    def _part(self, operands: Operands, target: Target, tactic: Any = None) -> Array:
        """A part of a block. Without a tactic it takes the heuristic's."""
        problem = operands.problem()
        setup = self._setup(problem, tactic or self.candidates(problem)[0])
        return _forward(operands, setup._replace(target=target))[0]

    def _setup(self, problem: Problem, tactic: Any) -> Setup:
        return Setup(_as_run(problem), tactic, _generation(problem), self.target(problem.device))


def _forward(
    operands: Operands, setup: Setup, keep: bool = False, addend: Array | None = None
) -> tuple[Array, Saved | None]:
    if not setup.problem.may_exceed(_FEW_ROWS):
        operands = with_activations(operands, None)
    if isinstance(operands, LayerOperands):
        return forward.layer(operands, setup, keep, addend)
    if isinstance(operands, BatchedOperands):
        return forward.batched(operands, setup), None
    return forward.matmul(operands, setup), None


def _card(found: Device) -> Device:
    """The card that kernels are made for. Where the device has no kernels, that is an H100."""
    return found if found.capability in GENERATIONS else device.H100


def _as_run(problem: Problem) -> Problem:
    """The problem on the card that the kernels are made for, in fp8 only where that pays."""
    first, second = (
        scheme and dataclasses.replace(scheme, w4a8=scheme.w4a8 and problem.may_exceed(_FEW_ROWS))
        for scheme in (problem.w1_format, problem.w2_format)
    )
    masters = problem.masters and bool(first and _generation(problem).multiplies_fp8(first))
    return dataclasses.replace(
        problem, device=_card(problem.device), w1_format=first, w2_format=second, masters=masters
    )


def _generation(problem: Problem) -> Generation:
    options, gemms = GENERATIONS[_card(problem.device).capability], shapes(problem).values()
    return next(option for option in options if all(map(option.takes, gemms)))


def _fp8_rows_obstacle(problem: Problem) -> str | None:
    """Rows that arrive in fp8 must not be rounded a second time."""
    rows, weights = problem.x_format, problem.w1_format
    if rows is None:
        return None
    if not (weights and weights.rows):
        return "the kernels multiply an fp8 lhs only by fp8 weights"
    in_fp8 = _generation(problem).multiplies_fp8
    if in_fp8(weights) and not in_fp8(rows):
        return f"an lhs with a scale for each {rows.group} inputs needs fp8 blocks under {BLOCK}"
    return None


def _width_obstacle(problem: Problem) -> str | None:
    """The reason why some rows are not whole 16 bytes, which the copies need, or None."""
    if problem.model % PIECE or problem.hidden % PIECE:
        widths = f"{problem.model} and {problem.hidden}"
        return f"the kernels need widths that are multiples of {PIECE}, not {widths}"
    for scheme, inputs in (problem.w1_format, problem.model), (problem.w2_format, problem.hidden):
        if scheme and inputs % (least := 128 // weight_bits(scheme)):
            return f"the kernels need a multiple of {least} inputs in {scheme.format}, not {inputs}"
    return None


def _activation_obstacle(problem: Problem) -> str | None:
    """The reason why the activation or its derivative cannot go into an epilogue, or None."""
    activation = problem.activation
    assert activation is not None
    arity = 1 + activation.gated
    if found := elementwise.obstacle(activation.function, arity):
        return f"the activation uses {found}"
    if problem.direction == "backward":
        found = elementwise.obstacle(with_gradient(activation.function), arity + 1)
    return found and f"the activation's derivative uses {found}"
