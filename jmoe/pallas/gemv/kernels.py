"""A lone token's two kernels: the up projection, and the down projection with the combine.

A GEMM's tile is 64 outputs at the least and walks its inputs alone, so one token leaves most SMs
idle or waiting. Here a block takes 16 outputs and its warps split their inputs, which puts nearly
all of a small layer's weights in flight at once. The warps' sums are added in a fixed order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jmoe.pallas.gemm.epilogue import Gating
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.gemm.weights import Weights
from jmoe.pallas.gemv.block import Block, Term, Terms, quad_and_thread, scratch_types
from jmoe.pallas.gemv.lines import Line
from jmoe.pallas.gemv.tiles import RESIDENT_WARPGROUPS
from jmoe.pallas.routing.one_token import OneTokenPlan
from jmoe.pallas.simt import elementwise, intrinsics
from jmoe.pallas.simt.intrinsics import QUADS, Ref
from jmoe.pallas.simt.launch import Target, block_index, launch, warpgroup_index
from jmoe.pallas.simt.warp import divide, divide_up, live_count, warp_and_lane

# Computes and stores a unit of outputs, given the block and the unit's number.
_Unit = Callable[[Block, Array], None]


class GemvInputs(NamedTuple):
    rows: Array  # The token, or a hidden row for each choice.
    weights: Weights
    bias: Array | None
    plan: OneTokenPlan
    addend: Array | None = None  # [1, D], which the down kernel adds to its result.

    def bias_at(self, expert: Array, part: int, output: Array, live: Array) -> Array | float:
        if self.bias is None:
            return 0.0
        place = expert, self.weights.offsets[part] + output
        return intrinsics.load(self.bias, *place, where=live & (expert >= 0))


def up(inputs: GemvInputs, gating: Gating, tile: Tile, target: Target, holds: Any) -> Array:
    """The hidden row of each choice that is kept. A block's lines are a gate and its up half."""
    width, gated, choices = gating.hidden, gating.gate is not None, inputs.plan.count
    columns = tile.cols // (1 + gated)
    units = pl.cdiv(width, columns)

    def prepare(inputs: GemvInputs, out_gmem: Ref) -> _Unit:
        experts, _ = inputs.plan.resolve()

        def compute(block: Block, unit: Array) -> None:
            choice, unit = divide(unit, units)
            col, expert = unit * columns + quad_and_thread()[0], intrinsics.shuffle(experts, choice)
            cols = col, col if gated else col + QUADS
            outputs = (2 * col, 2 * col + 1) if gating.gate == "interleaved" else cols
            places = [(-i, outputs[i], cols[i] < width) for i in (0, 1)]
            biases = [inputs.bias_at(expert, *place) for place in places]

            def multiply(weights: Weights, matrix: Array) -> list[Array]:
                lines = [Line.of(weights, *place) for place in places]
                return block.sums(Terms(lines, 1, lambda _: Term(matrix, 0, 1.0)))

            products = inputs.weights.for_group(intrinsics.uniform(expert), multiply)
            sums = [*map(jnp.add, products, biases)]
            operands = [intrinsics.pack([s]) for s in sums] if gated else [intrinsics.pack(sums)]
            hidden = intrinsics.unpack(elementwise.apply(gating.activation.function, *operands))
            for value, col in zip(hidden, cols, strict=False):
                where = _stores() & (col < width) & (expert >= 0)
                intrinsics.store(out_gmem, choice, col, value=value, where=where)

        return compute

    out = jax.ShapeDtypeStruct((choices, width), inputs.rows.dtype)
    return _launch(prepare, inputs, out, choices * units, tile, target, name="up_gemv", holds=holds)


def down(inputs: GemvInputs, tile: Tile, target: Target) -> Array:
    """The layer's result. A block sums over all the choices, so nothing is left to combine."""
    width, choices = inputs.weights.width, inputs.plan.count
    slices = inputs.plan.experts - inputs.weights.count  # They are the last choices.

    def prepare(inputs: GemvInputs, out_gmem: Ref) -> _Unit:
        experts, find_weights = inputs.plan.resolve()
        weights, live = find_weights(), live_count(inputs.plan.live_tokens, 1) > 0

        def term(choice: Array | int) -> Term:
            expert, weight = (intrinsics.shuffle(own, choice) for own in (experts, weights))
            return Term(expert, choice, jnp.where(expert >= 0, weight, 0))

        def slice_term(number: Array) -> Term:
            own = term(choices - slices + number)
            matrix, _, start = inputs.weights.slice_of(own.expert)
            return own._replace(expert=jnp.where(own.expert < 0, -1, matrix), start=start)

        def bias(line: Line) -> Array | float:
            terms = [] if inputs.bias is None else map(term, range(choices))
            return sum(t.weight * inputs.bias_at(t.expert, 0, line.row, line.live) for t in terms)

        def compute(block: Block, unit: Array) -> None:
            cols = [unit * tile.cols + first + quad_and_thread()[0] for first in (0, QUADS)]

            def lines_of(weights: Weights) -> list[Line]:
                return [Line.of(weights, 0, col, col < width) for col in cols]

            runs = [Terms(lines := lines_of(inputs.weights), choices - slices, term)]
            if inputs.weights.shared:
                runs.append(Terms(lines_of(inputs.weights.shared), slices, slice_term))
            biases = [*map(bias, lines)]
            for line, total, own in zip(lines, block.sums(*runs), biases, strict=True):
                where = _stores() & live & line.live
                if inputs.addend is not None:
                    total += intrinsics.load(inputs.addend, 0, line.row, where=where)
                intrinsics.store(out_gmem, 0, line.row, value=total + own, where=where)

        return compute

    out, units = jax.ShapeDtypeStruct((1, width), inputs.rows.dtype), pl.cdiv(width, tile.cols)
    early = inputs.weights, inputs.bias, inputs.plan
    return _launch(prepare, inputs, out, units, tile, target, name="down_gemv", reads_early=early)


def _stores() -> Array:
    """Whether this thread stores its quad's results."""
    return (warpgroup_index() == 0) & (warp_and_lane()[0] == 0) & (quad_and_thread()[1] == 0)


def _launch(
    prepare: Callable[[GemvInputs, Ref], _Unit],
    inputs: GemvInputs,
    out: Any,
    units: int,
    tile: Tile,
    target: Target,
    **options: Any,
) -> Array:
    """Deals the units evenly to a persistent grid. A block calls `prepare` once."""
    early, most = "reads_early" in options, RESIDENT_WARPGROUPS // tile.consumers * target.cores
    blocks = pl.cdiv(units, pl.cdiv(units, most))

    def body(inputs: GemvInputs, out_gmem: Ref, scratch: tuple[Ref, Ref | None]) -> None:
        if not early:
            intrinsics.follow_previous_kernel()
        compute = prepare(inputs, out_gmem)

        @pl.loop(0, divide_up(units - block_index(), blocks))
        def _(turn: Array) -> None:
            block = Block(tile, inputs.weights.scheme, inputs.rows, early, turn, *scratch)
            compute(block, turn * blocks + block_index())

    options |= {"target": target, "blocks": blocks, "warpgroups": tile.consumers}
    return launch(body, inputs, out, scratch_types(tile), **options)
