"""The public calls: check the arguments and hand over to `transforms`."""

from jax import Array

from jmoe.arguments import layer_operands, masked_operands, matmul_operands, route_operands
from jmoe.backends import Tactic
from jmoe.experts import Experts, Weight
from jmoe.lora import LoRA
from jmoe.operands import RouteOperands
from jmoe.routing import Router, Routing
from jmoe.transforms import Options, call


def route(
    logits: Array, router: Router, *, mask: Array | None = None, backend: str | None = None
) -> Routing:
    """Chooses each token's experts from `logits` [..., E].

    Ids are distinct and best first, and ties go to the lowest id. A token whose `mask` [...] is
    False gets ids of -1 and weights of 0.
    """
    operands = route_operands(logits, router, mask)
    return call(Options.capture(backend), operands)


def fused_experts(
    x: Array,
    routing: Routing,
    experts: Experts,
    *,
    expert_map: Array | None = None,
    lora: LoRA | None = None,
    adapter_ids: Array | None = None,
    backend: str | None = None,
    tactic: Tactic | None = None,
    batch_invariant: bool = False,
) -> Array:
    """Runs each token of `x` [..., D] through its experts and sums the weighted results.

    Args:
        x: The tokens, in the dtype of any weights that are not quantised.
        routing: Weights and ids, [..., K]. An id that is negative or too large adds nothing.
        experts: The experts that are held here.
        expert_map: [global E], each global id's index in `experts`, or -1 if it is elsewhere.
        lora: Adapters for the experts that are held here.
        adapter_ids: [...], each token's adapter. One that is negative or too large means none.
            Left out, every token takes adapter 0.
        backend: "pallas", "interpret" or "xla". None takes Pallas where it can.
        tactic: Overrides the tuned or heuristic tactic of the forward pass, or as a pair those of
            both passes. It changes speed, never meaning.
        batch_invariant: Whether a token's bits must not depend on the rest of the batch.
    """
    operands = layer_operands(x, routing, experts, expert_map, lora, adapter_ids)
    return call(Options.capture(backend, tactic, batch_invariant), operands)


def fused_moe(
    x: Array,
    logits: Array,
    experts: Experts,
    router: Router,
    *,
    mask: Array | None = None,
    expert_map: Array | None = None,
    lora: LoRA | None = None,
    adapter_ids: Array | None = None,
    backend: str | None = None,
    tactic: Tactic | None = None,
    batch_invariant: bool = False,
) -> Array:
    """`route` and then `fused_experts`, with their options."""
    operands = layer_operands(
        x, RouteOperands(logits, router, mask), experts, expert_map, lora, adapter_ids
    )
    return call(Options.capture(backend, tactic, batch_invariant), operands)


def grouped_matmul(
    lhs: Array,
    rhs: Array,
    group_sizes: Array,
    *,
    layout: str = "in_out",
    backend: str | None = None,
    tactic: Tactic | None = None,
) -> Array:
    """Multiplies consecutive groups of the rows of `lhs` [M, in], each by its own matrix.

    `rhs` is [G, in, out], or [G, out, in] with `layout="out_in"`. As in `jax.lax.ragged_dot`, rows
    past the last group come back as zeros.
    """
    operands = matmul_operands(lhs, rhs, group_sizes, layout)
    return call(Options.capture(backend, tactic), operands)


def masked_matmul(
    lhs: Array,
    rhs: Weight,
    counts: Array,
    *,
    lhs_scales: Array | None = None,
    layout: str = "in_out",
    backend: str | None = None,
    tactic: Tactic | None = None,
) -> Array:
    """Multiplies the first `counts[g]` rows of each `lhs[g]` by `rhs[g]`, giving [G, M, out].

    The other rows of the result are unspecified, and those of `lhs` may hold anything.

    Args:
        lhs: [G, M, in].
        rhs: [G, in, out], or [G, out, in] with `layout="out_in"`, or a `QuantizedWeight`.
        counts: [G], clipped to 0..M.
        lhs_scales: For a float8_e4m3fn `lhs`, what multiplies it: float32 [G, M, ceil(in / 128)],
            [G, M, 1], [G, M] or one number. The result then has the dtype of a plain `rhs`, or
            else bfloat16, and `lhs` gets no gradient.
    """
    operands = masked_operands(lhs, rhs, counts, lhs_scales, layout)
    return call(Options.capture(backend, tactic), operands)
