"""What a backend is handed: checked arrays with one token axis, as pytrees.

`live_tokens`, where given, is an int32 [1] count known at run time. The Pallas kernels neither read
nor write the caller's rows past it, so one compiled call serves every smaller count. Those rows of
the results are unspecified, and add nothing to the weights' gradients.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jmoe import activations, device
from jmoe.checks import static
from jmoe.experts import Experts, Weight, in_out, layout_of, scheme_of
from jmoe.lora import LoRA, adapter_count, rank_of
from jmoe.masters import Copies, needs_copies, schemes_of
from jmoe.problem import Problem
from jmoe.quant import fp8
from jmoe.quant.format import Scheme
from jmoe.quant.weight import QuantizedWeight
from jmoe.routing import Router, Routing

# A backend may put this frontend attribute on a kernel's custom call. Its value is the index of an
# operand whose memory the kernel's first result can share, if nothing else needs that operand.
MAY_OVERWRITE = "jmoe_may_overwrite"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogitsOperands:
    """The operands of a router's float32 `x @ weight + bias`. There is no backward pass."""

    x: Array  # [T, D]
    weight: Array  # [D, E] or [E, D], of any floating dtype.
    bias: Array | None = None
    live_tokens: Array | None = None
    layout: str = static(default="out_in")
    batch_invariant: bool = static(default=False)

    @property
    def outputs(self) -> int:
        return self.weight.shape[self.layout == "in_out"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SharedChoices:
    """Choices that follow each token's own: `slices` ids for each shared expert, from E on."""

    logits: Array  # [T, S]. An expert's weight is their sigmoid, times `scale`.
    scale: float = static()
    slices: int = static()

    @property
    def count(self) -> int:
        return self.logits.shape[1] * self.slices


class RouteOperands(NamedTuple):
    logits: Array  # [T, global E], or None in a layer that has a `Block`.
    router: Router
    mask: Array | None = None  # bool [T]
    live_tokens: Array | None = None
    shared: SharedChoices | None = None  # Only the kernels' own passes add these.

    @property
    def choices(self) -> int:
        return self.router.top_k + (self.shared.count if self.shared else 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Block:
    """What a whole block has beside its routed experts. Only a forward pass takes one.

    The fields are those of `Layer`, but that `layout` is the router's weight's.
    """

    router_weight: Array
    router_bias: Array | None = None
    shared: Experts | None = None
    shared_gate: Array | None = None
    shared_scale: float = static(default=1.0)
    layout: str = static(default="out_in")

    @property
    def shared_router(self) -> Router:
        """It chooses every shared expert. Without a gate, the logits must be 0."""
        assert self.shared is not None
        scale = self.shared_scale * (2 if self.shared_gate is None else 1)
        return Router(self.shared.w2.shape[0], score="sigmoid", renormalize=False, scale=scale)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rounded:
    """The scales and the result's dtype for tokens in e4m3, which only a forward pass takes."""

    x_scales: Array  # float32 [..., 1] or [..., ceil(D / 128)]
    dtype: str = static(default="bfloat16")  # The dtype of the result.


class LayerOperands(NamedTuple):
    x: Array  # [T, D]
    experts: Experts
    routing: Routing | RouteOperands  # The layer's own `live_tokens` governs its routing too.
    expert_map: Array | None = None  # [global E]
    live_tokens: Array | None = None
    lora: LoRA | None = None
    adapter_ids: Array | None = None  # [T]. Without them, every token takes adapter 0.
    rounded: Rounded | None = None
    copies: Copies | None = None  # Of experts that have masters. A backend is always given them.
    block: Block | None = None

    def router_operands(self) -> LogitsOperands:
        """The product that gives a block's logits."""
        assert self.block is not None
        weight, bias = self.block.router_weight, self.block.router_bias
        return LogitsOperands(self.x, weight, bias, self.live_tokens, self.block.layout)

    def routed_part(self, logits: Any) -> "LayerOperands":
        """A block's routed experts as a layer of their own."""
        assert isinstance(self.routing, RouteOperands)
        return self._replace(routing=self.routing._replace(logits=logits), block=None)

    def shared_part(self, logits: Any = None) -> "LayerOperands":
        """A block's shared experts as a layer of their own, given the logits of their gate."""
        assert isinstance(self.routing, RouteOperands) and self.block and self.block.shared
        routing = RouteOperands(logits, self.block.shared_router, self.routing.mask)
        return LayerOperands(self.x, self.block.shared, routing, live_tokens=self.live_tokens)

    @property
    def has_shared(self) -> bool:
        return bool(self.block and self.block.shared)

    @property
    def working(self) -> Experts:
        """The experts as they are multiplied, with any copies in place of their masters."""
        if self.copies is None:
            return self.experts
        first, second = self.copies
        return dataclasses.replace(self.experts, w1=first, w2=second, compute=None)

    @property
    def x_scales(self) -> Array | None:
        return None if self.rounded is None else self.rounded.x_scales

    def problem(self, batch_invariant: bool = False) -> Problem:
        routing, count = self.routing, self.experts.w2.shape[0]
        return _layer_problem(
            self._replace(experts=self.working),
            op="experts",
            tokens=self.x.shape[0],
            global_experts=count if self.expert_map is None else self.expert_map.shape[0],
            top_k=routing.ids.shape[1] if isinstance(routing, Routing) else routing.router.top_k,
            batch_invariant=batch_invariant,
            adapters=adapter_count(self.lora),
            rank1=rank_of(self.lora.a1 if self.lora else None),
            rank2=rank_of(self.lora.a2 if self.lora else None),
            masters=needs_copies(self.experts),
        )


class BatchedOperands(NamedTuple):
    """The operands of a layer in which expert e runs on the first `counts[e]` rows of `x[e]`.

    Counts are clipped to 0..M, and the rows of the result past them are unspecified. There is no
    backward pass.
    """

    x: Array  # [E, M, D]
    experts: Experts
    counts: Array  # [E], of any integer dtype.
    rounded: Rounded | None = None

    @property
    def x_scales(self) -> Array | None:
        return None if self.rounded is None else self.rounded.x_scales

    def problem(self, batch_invariant: bool = False) -> Problem:
        count, rows, _ = self.x.shape
        sizes = {"tokens": rows, "global_experts": count, "top_k": count}
        return _layer_problem(self, op="batched", batch_invariant=batch_invariant, **sizes)


def _layer_problem(operands: LayerOperands | BatchedOperands, **fields: Any) -> Problem:
    experts, rounded = operands.experts, operands.rounded
    hidden, model = in_out(experts.w2, experts.layout)
    w1_format, w2_format = schemes_of(experts)
    return Problem(
        device=device.current(),
        model=model,
        hidden=hidden,
        experts=experts.w2.shape[0],
        dtype=jnp.dtype(rounded.dtype if rounded else operands.x.dtype).name,
        layout="out_in" if w1_format and w2_format else experts.layout,
        gate="pair" if isinstance(experts.w1, tuple) else experts.gate,
        activation=activations.resolve(experts.activation, experts.gate is not None),
        bias1=experts.bias1 is not None,
        bias2=experts.bias2 is not None,
        weight_on_input=experts.weight_on_input,
        w1_format=w1_format,
        w2_format=w2_format,
        x_format=_format_of(operands.x_scales, model),
        **fields,
    )


def _format_of(scales: Array | None, width: int) -> Scheme | None:
    """The format of fp8 rows that have these scales."""
    if scales is None:
        return None
    group = fp8.row_group(width, scales.shape[-1])
    return Scheme("fp8_block" if group else "fp8_channel", group=group)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MatmulOperands:
    """The operands of a grouped matmul.

    A group of negative size counts as empty, and groups are cut off at the last row.
    """

    lhs: Array  # [M, in]
    rhs: Weight  # [G, in, out] or [G, out, in]
    # [G]: each group's size, or with `cumulative` the row at which it ends. The kernels' own passes
    # may give None, for one group of all the rows.
    groups: Array
    live_tokens: Array | None = None
    layout: str = static(default="in_out")
    cumulative: bool = static(default=False)
    out_dtype: str | None = static(default=None)  # The result's dtype, if it is not that of `lhs`.

    def problem(self, batch_invariant: bool = False) -> Problem:
        inputs, outputs = in_out(self.rhs, self.layout)
        return Problem(
            device=device.current(),
            op="matmul",
            tokens=self.lhs.shape[0],
            model=inputs,
            hidden=outputs,
            experts=self.rhs.shape[0],
            global_experts=self.rhs.shape[0],
            dtype=jnp.dtype(self.lhs.dtype).name,
            layout=layout_of(self.rhs, self.layout),
            batch_invariant=batch_invariant,
            w1_format=scheme_of(self.rhs),
            out_dtype=self.out_dtype,
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MaskedOperands:
    """The operands of a masked matmul, which multiplies the first `counts[g]` rows of `lhs[g]`.

    Counts are clipped to 0..M. The rows past them are unspecified in the result, and zero in a
    gradient.
    """

    lhs: Array  # [G, M, in], in e4m3 if there are `lhs_scales`.
    rhs: Weight  # [G, in, out] or [G, out, in]
    counts: Array  # [G], of any integer dtype.
    lhs_scales: Array | None = None  # float32 [G, M, 1] or [G, M, ceil(in / 128)]
    layout: str = static(default="in_out")

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of the result."""
        if self.lhs_scales is None:
            return jnp.dtype(self.lhs.dtype)
        return jnp.dtype(jnp.bfloat16 if isinstance(self.rhs, QuantizedWeight) else self.rhs.dtype)

    def problem(self, batch_invariant: bool = False) -> Problem:
        count, rows, _ = self.lhs.shape
        inputs, outputs = in_out(self.rhs, self.layout)
        return Problem(
            device=device.current(),
            op="masked",
            tokens=rows,
            model=inputs,
            hidden=outputs,
            experts=count,
            global_experts=count,
            top_k=count,
            dtype=self.dtype.name,
            layout=layout_of(self.rhs, self.layout),
            batch_invariant=batch_invariant,
            w1_format=scheme_of(self.rhs),
            x_format=_format_of(self.lhs_scales, inputs),
        )


@dataclasses.dataclass(frozen=True)
class AlignOperands:
    """The arguments of vLLM's `moe_align_block_size`, which pads each expert to whole blocks."""

    ids: Array  # [T, K]
    experts: int
    block: int
    expert_map: Array | None = None  # This maps the ids before the sort, and may drop some.
    labels: Array | None = None  # [E]: the number by which each expert's blocks are reported.
    live_tokens: Array | None = None

    @property
    def blocks(self) -> int:
        """The number of blocks that the worst routing fills."""
        return -(-(self.ids.size + self.experts * (self.block - 1)) // self.block)


class Aligned(NamedTuple):
    pair_of_slot: Array  # [blocks * block]. Padding holds the number of live pairs.
    expert_of_block: Array  # [blocks], with -1 past the blocks in use.
    used_slots: Array  # [1]
    kept_pairs: Array  # [T * K, 1]: the pair's own number, or -1 if it was dropped.


Operands = LayerOperands | BatchedOperands | MatmulOperands | MaskedOperands


class Saved(NamedTuple):
    """What a layer's forward pass keeps for the same backend's backward pass."""

    pre_activation: Array  # About [T * K, 2F], in the backend's row order.
    routing: Any  # A pytree of small arrays: the routing and the backend's plan.


# Gradients by name. A layer's keys are "x", "w1", "w2", "bias1", "bias2", the fields of `LoRA`, and
# "weights" for a `Routing` or "logits" for `RouteOperands`. A matmul's keys are "lhs" and "rhs".
# Each gradient has its array's dtype, and that of a (gate, up) pair is a pair. A quantised array
# has no gradient. With copies, "w1" and "w2" are the masters' gradients.
Gradients = dict[str, Any]
