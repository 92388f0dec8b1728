"""The backward passes. A stage runs only if one of the wanted gradients needs it."""

import functools
from typing import Any, cast

from jax import Array

from jmoe.experts import w1_arrays
from jmoe.lora import Factor
from jmoe.operands import Gradients, LayerOperands, MaskedOperands, MatmulOperands, Saved
from jmoe.pallas.forward import flat_rows, groups_of
from jmoe.pallas.gemm.bias_gradient import bias_gradient
from jmoe.pallas.gemm.epilogue import Gating, Store, StoreAndZeroPadding, StoreAndZeroTail
from jmoe.pallas.gemm.gradient_epilogue import Differentiate, HiddenGradients
from jmoe.pallas.gemm.inputs import Columns
from jmoe.pallas.gemm.rows import Rows, RowWeights
from jmoe.pallas.gemm.schedule import Groups
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.generation import Setup
from jmoe.pallas.lora.adapters import Adapter, Adapters, Side
from jmoe.pallas.masters.round_columns import round_columns
from jmoe.pallas.masters.transpose_blocks import transpose_blocks
from jmoe.pallas.projection import Projection, project
from jmoe.pallas.quant.live_rows import LiveRows
from jmoe.pallas.routing.combine import CombineInputs, combine
from jmoe.pallas.routing.gradient import WeightTerms, logits_gradient, routing_weights_gradient
from jmoe.pallas.routing.plan import Pairs
from jmoe.routing import Routing


def layer(
    operands: LayerOperands, saved: Saved, cotangent: Array, setup: Setup, wanted: frozenset[str]
) -> Gradients:
    stages = _Layer(operands, saved, cotangent, setup, wanted)
    # The largest results come last, so that their memory can serve as scratch until then.
    order = sorted(wanted, key=lambda name: (name == "w1", name == "w2", name))
    return {name: getattr(stages, name)() for name in order}


def matmul(
    operands: MatmulOperands | MaskedOperands,
    cotangent: Array,
    setup: Setup,
    wanted: frozenset[str],
) -> Gradients:
    groups, layout, tactic, gradients = groups_of(operands), operands.layout, setup.tactic, {}
    d_out = Rows(flat_rows(cotangent))
    if "lhs" in wanted:
        store: Store = StoreAndZeroTail(setup.problem.dtype, groups.live_rows)
        if groups.stride:
            store = StoreAndZeroPadding(setup.problem.dtype, groups=groups)
        rhs = Projection(
            "lhs_gradient", [operands.rhs], layout, groups, tactic.lhs, transposed=True
        )
        gradients["lhs"] = project(d_out, rhs, store, setup).reshape(operands.lhs.shape)
    if "rhs" in wanted:
        factors = Columns.of(Rows(flat_rows(operands.lhs))), Columns.of(d_out)
        dtype = setup.problem.dtype
        gradients["rhs"] = _weight_gradient(*factors, groups, layout, dtype, tactic.rhs, setup)
    return gradients


def _weight_gradient(
    inputs: Columns,
    d_outputs: Columns,
    groups: Groups,
    layout: str,
    dtype: str,
    tile: Tile,
    setup: Setup,
) -> Array:
    left, right = d_outputs, inputs
    if layout == "in_out":
        left, right, tile = right, left, tile.unswapped() if tile.swapped else tile
    return setup.generation.weight_gradient(left, right, groups, tile, setup.target, dtype)


class _Layer:
    """The backward pass of a layer, with a method for each name in `Gradients`.

    The stages that several gradients share run on first use.
    """

    def __init__(
        self,
        operands: LayerOperands,
        saved: Saved,
        cotangent: Array,
        setup: Setup,
        wanted: frozenset[str],
    ) -> None:
        self.operands, self.experts, self.wanted = operands, operands.working, wanted
        self.setup, self.problem, self.target = setup, setup.problem, setup.target
        self.pre_activation, (routing, self.plan, self.forward_shrunk) = saved
        self.routing = cast(Routing, routing or operands.routing)
        self.tokens, self.d_out = (
            Rows(array, self.plan.pair_of_row, self.problem.top_k)
            for array in (operands.x, cotangent)
        )
        self.row_weights = RowWeights(self.routing.weights, self.plan.pair_of_row)
        # The routing weights multiply either the experts' inputs or their outputs.
        self.weight_on_input = self.problem.weight_on_input
        self.on_input = self.routing.weights if self.weight_on_input else None
        self.on_output = None if self.weight_on_input else self.routing.weights
        self.terms = CombineInputs.of(self.plan, self.on_input, operands.live_tokens)
        keep: dict[Side, bool] = {"up": "a1" in wanted, "down": "a2" in wanted}
        self.adapters = Adapters(operands, self.routing, self.plan, setup.internal(), keep)

    @functools.cached_property
    def hidden(self) -> HiddenGradients:
        """Pulls the cotangent back through the down projection and the activation."""
        wanted, on_input = self.wanted, self.weight_on_input
        routing = bool(wanted & {"weights", "logits"})
        outputs = HiddenGradients(
            d_pre=bool(wanted & {"x", "bias1", "a1", "b1"})
            or (routing if on_input else "w1" in wanted),
            weighted_d_pre=on_input and "w1" in wanted,
            hidden=bool(wanted & {"w2", "a2"}),
            d_weight=routing and not on_input,
        )
        gating, dtype = Gating.of(self.problem), self.problem.dtype
        epilogue = Differentiate(
            self.pre_activation, self.row_weights, gating, dtype, on_input, outputs
        )
        down = self._transposed("down", "hidden_gradient")
        return project(self.d_out, down, epilogue, self.setup.internal())

    @functools.cached_property
    def d_rows(self) -> Array:
        """The gradient of each row's input, before any routing weight on that input."""
        rows = Rows(self.hidden.d_pre, intermediate=True)
        up = self._transposed("up", "input_gradient")
        store, holds = Store(self.problem.wide_dtype), self.terms.reads_early
        return project(rows, up, store, self.setup.internal(), holds=holds)

    def x(self) -> Array:
        return combine(self.d_rows, self.terms, self.problem, self.target)

    def w1(self) -> Array | tuple[Array, ...]:
        d_pre = Rows(self.hidden.weighted_d_pre if self.weight_on_input else self.hidden.d_pre)
        tokens, whole = self._factors(self.tokens, d_pre)
        width, tile = self.problem.hidden, self.setup.tactic.w1
        if self.problem.gate != "pair":
            return self._weight_gradient(tokens, whole, tile)
        halves = Columns(whole.rows, width), Columns(whole.rows, width, offset=width)
        return tuple(self._weight_gradient(tokens, half, tile) for half in halves)

    def w2(self) -> Array:
        factors = self._factors(Rows(self.hidden.hidden), self.d_out)
        return self._weight_gradient(*factors, self.setup.tactic.w2)

    def a1(self) -> Factor:
        # The kernel that makes the term for `d_rows` also shrinks `d_pre`, and keeps the result.
        if self.wanted & ({"x", "weights", "logits"} if self.weight_on_input else {"x"}):
            _ = self.d_rows
        else:
            self._adapter("up").shrink(Rows(self.hidden.d_pre))
        shrunk = self.adapters.shrunk["up"]
        return self._adapter("up").gradient("a", shrunk, self.tokens, self.on_input)

    def b1(self) -> Factor:
        shrunk, d_pre = self.forward_shrunk["up"], Rows(self.hidden.d_pre)
        return self._adapter("up").gradient("b", shrunk, d_pre, self.on_input)

    def a2(self) -> Factor:
        hidden = Rows(self.hidden.hidden)
        return self._adapter("down").gradient("a", self.adapters.shrunk["down"], hidden, None)

    def b2(self) -> Factor:
        shrunk = self.forward_shrunk["down"]
        return self._adapter("down").gradient("b", shrunk, self.d_out, self.on_output)

    def bias1(self) -> Array:
        assert self.experts.bias1 is not None
        rows, dtype = Rows(self.hidden.d_pre), self.experts.bias1.dtype
        return bias_gradient(rows, None, self.plan.groups, dtype, self.target)

    def bias2(self) -> Array:
        assert self.experts.bias2 is not None
        weights = None if self.weight_on_input else self.row_weights
        dtype = self.experts.bias2.dtype
        return bias_gradient(self.d_out, weights, self.plan.groups, dtype, self.target)

    def weights(self) -> Array:
        pairs = Pairs(self.routing.ids, self.operands.expert_map, self.operands.live_tokens)
        terms = functools.partial(WeightTerms, pairs, self.plan.row_of_pair)
        if self.weight_on_input:
            chosen = terms(None, self.tokens.array, by_row=self.d_rows)
        else:
            chosen = terms(self.hidden.d_weight, self.d_out.array, by_expert=self.experts.bias2)
        target = self.target if "weights" in self.wanted else self.target.internal()
        return routing_weights_gradient(chosen, self.routing.weights.dtype, target)

    def logits(self) -> Array:
        assert not isinstance(self.operands.routing, Routing)
        operands = self.operands.routing._replace(live_tokens=self.operands.live_tokens)
        return logits_gradient(operands, self.routing.ids, self.weights(), self.target)

    def _transposed(self, side: Side, name: str) -> Projection:
        arrays: Any = w1_arrays(self.experts) if side == "up" else [self.experts.w2]
        tile, adapter = getattr(self.setup.tactic, side), self.adapters.of(side)
        groups, layout = self.plan.groups, self.experts.layout
        if not self.problem.fp8_backward:
            return Projection(name, arrays, layout, groups, tile, adapter=adapter, transposed=True)
        order, tokens = self.plan.row_of_pair, self.problem.tokens
        live = LiveRows(tokens, self.operands.live_tokens, order if side == "up" else None)
        weight = transpose_blocks(arrays, self.target.internal())
        return Projection(
            name, [weight], layout, groups, tile, adapter=adapter, live=live, row_of_pair=order
        )

    def _factors(self, inputs: Rows, d_outputs: Rows) -> tuple[Columns, Columns]:
        """A projection's inputs and cotangents, as its weight gradient takes them."""
        if self.problem.fp8_backward:
            groups, target = self.plan.groups, self.target.internal()
            inputs = round_columns(inputs, groups, target, shared=True)
            d_outputs = round_columns(d_outputs, groups, target, shared=False)
        return Columns.of(inputs), Columns.of(d_outputs)

    def _adapter(self, side: Side) -> Adapter:
        adapter = self.adapters.of(side)
        assert adapter is not None
        return adapter

    def _weight_gradient(self, inputs: Columns, d_outputs: Columns, tile: Tile) -> Array:
        """The gradient in the layout and the dtype of the weights that the caller gave."""
        groups, given = self.plan.groups, self.operands.experts
        dtype = cast(Array, given.w2).dtype.name if given.compute else self.problem.dtype
        return _weight_gradient(inputs, d_outputs, groups, given.layout, dtype, tile, self.setup)
