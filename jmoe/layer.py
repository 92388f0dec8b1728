"""A whole MoE block: its router, its experts and any shared expert."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jmoe.api import fused_experts, fused_moe, route
from jmoe.arguments import block_operands
from jmoe.checks import check_array, static
from jmoe.experts import Experts
from jmoe.lora import LoRA
from jmoe.operands import Block
from jmoe.parallel.api import sharded_experts
from jmoe.routing import Router, Routing
from jmoe.transforms import Options, call, saturated, unless_differentiated
from jmoe.xla.block import router_logits

MATRICES = ("router_weight", "shared_gate", "latent_in", "latent_out")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerLoRA:
    """L adapters of a whole `Layer`, for adapters that reach beyond its routed experts.

    Attributes:
        experts: What they add to the routed experts.
        shared: What they add to the shared experts.
        matrices: By the name of one of the layer's matrices [out, in], such as "router_weight",
            the factors a [L, R, in] and b [L, out, R] that they add to it.
    """

    experts: LoRA | None = None
    shared: LoRA | None = None
    matrices: dict[str, tuple[Array, Array]] = dataclasses.field(default_factory=dict)


class _Inputs(NamedTuple):
    """The arrays of a call of the layer, other than its own."""

    x: Array
    mask: Array | None
    adapters: LayerLoRA
    adapter_ids: Array | None
    expert_map: Array | None

    def adapted(self, lora: LoRA | None) -> dict[str, Any]:
        return {} if lora is None else {"lora": lora, "adapter_ids": self.adapter_ids}

    def for_routed(self) -> dict[str, Any]:
        return {"expert_map": self.expert_map} | self.adapted(self.adapters.experts)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer:
    """A router's projection, its experts and any shared expert. Call it on x [..., D].

    Attributes:
        router_weight: [E, D], as checkpoints store it.
        router_bias: [E], added to the logits.
        router: How experts are chosen from the logits.
        experts: The routed experts.
        shared: Experts that every token passes through.
        shared_gate: [S, D]. The sigmoid of x's product with a row is that shared expert's weight.
        shared_scale: A factor on the shared experts' weights, which are 1 unless they are gated.
        expert_scales: [E], a factor on each expert's routing weight.
        token_experts: [vocabulary, K], each token id's experts. The logits then only weight them.
        router_norm: [D], the weight of an RMS norm on the router's input.
        experts_norm: [D], the weight of an RMS norm on the routed experts' input.
        norm_epsilon: What both norms add to the mean square.
        latent_in: [D', D], which projects x for routed experts of another model width D'.
        latent_out: [D, D'], which projects their result back.
        mesh: The devices that the routed experts are spread over, if any.
        expert_axis: As for `sharded_experts`.
        model_axis: As for `sharded_experts`.
    """

    router_weight: Array
    router_bias: Array | None = None
    router: Router
    experts: Experts
    shared: Experts | None = None
    shared_gate: Array | None = None
    shared_scale: float = static(default=1.0)
    expert_scales: Array | None = None
    token_experts: Array | None = None
    router_norm: Array | None = None
    experts_norm: Array | None = None
    norm_epsilon: float = static(default=1e-6)
    latent_in: Array | None = None
    latent_out: Array | None = None
    mesh: Mesh | None = static(default=None)
    expert_axis: tuple[str, ...] = static(default=())
    model_axis: tuple[str, ...] = static(default=())

    def logits(self, x: Array) -> Array:
        """[..., E], left in float32: rounding them would change the choice at near-ties."""
        _check(self, x)
        return Steps(self).logits(x)

    def __call__(
        self,
        x: Array,
        *,
        mask: Array | None = None,
        token_ids: Array | None = None,
        lora: LoRA | LayerLoRA | None = None,
        adapter_ids: Array | None = None,
        **options: Any,
    ) -> Array:
        """A token whose `mask` is False gives zeros. Only `token_experts` reads `token_ids` [...].

        The other options are those of `fused_moe`, or on a mesh those of `sharded_experts`.
        """
        _check(self, x)
        if (bias := self.router_bias) is not None and np.ndim(bias) > 1:  # The kernels take [E].
            self = dataclasses.replace(self, router_bias=bias.reshape(-1))
        if mask is not None:
            check_array("mask", mask, "boolean", x.shape[:-1])
        adapters = _checked_adapters(self, x, lora, adapter_ids)
        inputs = _Inputs(x, mask, adapters, adapter_ids, options.pop("expert_map", None))
        in_steps = functools.partial(Layer._in_steps, token_ids=token_ids, options=options)
        if options.get("batch_invariant") or not self._is_plain(adapters):
            return in_steps(self, inputs)
        captured, inputs = Options.capture(**options), jax.tree.map(saturated, inputs)
        whole = functools.partial(Layer._whole, options=captured)
        return unless_differentiated(whole, in_steps, captured, self, inputs)

    def _is_plain(self, adapters: LayerLoRA) -> bool:
        """Whether a `Block` describes all that lies around the routed experts."""
        extras = (
            *(self.mesh, self.expert_scales, self.token_experts, self.latent_in, adapters.shared),
            *(self.router_norm, self.experts_norm, getattr(self.shared, "compute", None)),
        )
        if adapters.matrices or any(extra is not None for extra in extras):
            return False
        if (bias := self.router_bias) is None:
            return True
        return np.shape(bias) == self.router_weight.shape[:1] and jnp.issubdtype(
            bias.dtype, jnp.floating
        )

    def _whole(self, inputs: _Inputs, options: Options) -> Array:
        """The layer as one call."""
        gate = None if self.shared is None else self.shared_gate
        block = Block(
            self.router_weight, self.router_bias, self.shared, gate, float(self.shared_scale)
        )
        operands = block_operands(
            inputs.x, block, self.router, inputs.mask, self.experts, **inputs.for_routed()
        )
        return call(options, operands)

    def _in_steps(self, inputs: _Inputs, token_ids: Array | None, options: dict[str, Any]) -> Array:
        """The layer as a call for each set of experts, with XLA's operations around them."""
        x, mask = inputs.x, inputs.mask
        if mask is not None:  # A NaN in a masked token would otherwise reach the router's gradient.
            x = jnp.where(mask[..., None], x, 0)
        backend, invariant = options.get("backend"), options.get("batch_invariant", False)
        steps = Steps(self, inputs.adapters, inputs.adapter_ids, invariant)
        logits = steps.logits(x)

        def routed(rows: Array) -> Array:
            given = options | inputs.for_routed()
            if self.mesh is None and self.token_experts is None and self.expert_scales is None:
                return fused_moe(rows, logits, self.experts, self.router, mask=mask, **given)
            choose = functools.partial(route, mask=mask, backend=backend)
            routing = steps.routing(logits, token_ids, choose)
            if self.mesh is None:
                return fused_experts(rows, routing, self.experts, **given)
            given |= {"expert_axis": self.expert_axis, "model_axis": self.model_axis}
            return sharded_experts(rows, routing, self.experts, mesh=self.mesh, **given)

        def shared(rows: Array, routing: Routing, experts: Experts) -> Array:
            if mask is not None:
                routing = routing._replace(ids=jnp.where(mask[..., None], routing.ids, -1))
            given = {"backend": backend, "batch_invariant": invariant}
            given |= inputs.adapted(inputs.adapters.shared)
            return fused_experts(rows, routing, experts, **given)

        return steps.output(x, routed, shared)


@dataclasses.dataclass(frozen=True)
class Steps:
    """What a layer computes around `route` and `fused_experts`, whose stand-ins it is handed."""

    layer: Layer
    adapters: LayerLoRA = dataclasses.field(default_factory=LayerLoRA)
    adapter_ids: Array | None = None
    batch_invariant: bool = False

    def logits(self, x: Array) -> Array:
        layer = self.layer
        logits = self._project("router_weight", self._normalize(x, layer.router_norm))
        return logits if layer.router_bias is None else logits + layer.router_bias

    def routing(
        self, logits: Array, token_ids: Array | None, choose: Callable[[Array, Router], Routing]
    ) -> Routing:
        layer = self.layer
        if layer.token_experts is None:
            weights, ids = choose(logits, layer.router)
        else:
            if token_ids is None:
                raise ValueError("This layer picks its experts by token id. Pass token_ids=.")
            check_array("token_ids", token_ids, "integer", logits.shape[:-1])
            # Choosing all K of a token's own logits gives their weights, in some order.
            fixed = _rows(layer.token_experts, token_ids, fill=-1)
            weights, order = choose(jnp.take_along_axis(logits, fixed, axis=-1), layer.router)
            ids = jnp.where(order < 0, -1, jnp.take_along_axis(fixed, order, axis=-1))
        if layer.expert_scales is not None:
            weights *= _rows(layer.expert_scales, ids, fill=0).astype(jnp.float32)
        return Routing(weights, ids)

    def output(
        self,
        x: Array,
        routed: Callable[[Array], Array],
        shared: Callable[[Array, Routing, Experts], Array],
    ) -> Array:
        """`routed` maps the routed experts' input to their weighted sum."""
        layer = self.layer
        rows = self._normalize(x, layer.experts_norm).astype(x.dtype)
        if layer.latent_in is None:
            y = routed(rows)
        else:
            y = routed(self._project("latent_in", rows).astype(x.dtype))
            y = self._project("latent_out", y).astype(y.dtype)
        if layer.shared is None:
            return y
        count = layer.shared.w2.shape[0]
        ids = jnp.broadcast_to(jnp.arange(count), (*x.shape[:-1], count))
        weights = jnp.full(ids.shape, layer.shared_scale, jnp.float32)
        if layer.shared_gate is not None:
            check_array("shared_gate", layer.shared_gate, "floating", (count, x.shape[-1]))
            weights *= jax.nn.sigmoid(self._project("shared_gate", x))
        return y + shared(x, Routing(weights, ids), layer.shared)

    def _normalize(self, x: Array, weight: Array | None) -> Array:
        if weight is None:
            return x
        x = x.astype(jnp.float32)
        squares = self._matmul(x * x, jnp.ones((1, x.shape[-1]), jnp.float32))
        return x * lax.rsqrt(squares / x.shape[-1] + self.layer.norm_epsilon) * weight

    def _project(self, name: str, x: Array) -> Array:
        """The product with one of `MATRICES`, and with each token's adapter of it."""
        y = self._matmul(x, getattr(self.layer, name))
        if name not in self.adapters.matrices:
            return y
        # These matrices are small, so all adapters run side by side and a token keeps its own.
        a, b = self.adapters.matrices[name]
        adapters, rank, _ = a.shape
        ids = 0 if self.adapter_ids is None else self.adapter_ids[..., None]
        own = jnp.arange(adapters).repeat(rank) == ids
        inner = jnp.where(own, self._matmul(x, a.reshape(adapters * rank, -1)), 0)
        return y + self._matmul(inner, b.swapaxes(0, 1).reshape(-1, adapters * rank))

    def _matmul(self, x: Array, weight: Array) -> Array:
        return router_logits(x, weight, self.batch_invariant)


def _rows(table: Array, ids: Array, fill: int) -> Array:
    """`table[ids]`, sharded like `ids`, with `fill` for an id that is out of range."""
    sharding = jax.typeof(ids).sharding
    options: dict[str, Any] = {"out_sharding": sharding} if any(sharding.spec) else {}
    found = jnp.asarray(table).at[ids]
    return found.get(mode="fill", fill_value=fill, wrap_negative_indices=False, **options)


def _check(layer: Layer, x: Array) -> None:
    check_array("x", x, "floating")
    check_array("router_weight", layer.router_weight, "floating")
    shape = layer.router_weight.shape
    if len(shape) != 2 or x.shape[-1:] != shape[1:]:
        raise ValueError(
            f"x must have shape [..., D] and router_weight [E, D], got {x.shape} and {shape}."
        )
    bias = jnp.shape(0 if layer.router_bias is None else layer.router_bias)
    if any(size != 1 for size in bias[:-1]) or bias[-1:] not in ((), (1,), shape[:1]):
        raise ValueError(f"router_bias must have shape {shape[:1]}, got {bias}.")
    count, width = shape
    for name, size in ("expert_scales", count), ("router_norm", width), ("experts_norm", width):
        if (array := getattr(layer, name)) is not None:
            check_array(name, array, "floating", (size,))
    if (table := layer.token_experts) is not None:
        check_array("token_experts", table, "integer", (*np.shape(table)[:1], layer.router.top_k))
    if layer.latent_in is not None or layer.latent_out is not None:
        latent = getattr(layer.latent_in, "shape", ())[:1]
        check_array("latent_in", layer.latent_in, "floating", (*latent, width))
        check_array("latent_out", layer.latent_out, "floating", (width, *latent))


def _checked_adapters(layer: Layer, x: Array, lora: Any, adapter_ids: Array | None) -> LayerLoRA:
    """The experts' calls check the two `LoRA`s."""
    if adapter_ids is not None:
        if lora is None:
            raise ValueError("adapter_ids came without lora. Pass both, or neither.")
        check_array("adapter_ids", adapter_ids, "integer", x.shape[:-1])
    if not isinstance(lora, LayerLoRA):
        return LayerLoRA(experts=lora)
    for name in [*lora.matrices, *(["shared"] if lora.shared else [])]:
        if name not in (*MATRICES, "shared") or getattr(layer, name) is None:
            raise ValueError(
                f"lora adapts {name!r}, which this layer lacks. Is it an adapter of this model?"
            )
    for name, (a, b) in lora.matrices.items():
        (outputs, inputs), leading = getattr(layer, name).shape, (*np.shape(a), 0, 0)
        check_array(f"lora's a for {name}", a, "floating", (leading[0], leading[1], inputs))
        check_array(f"lora's b for {name}", b, "floating", (leading[0], outputs, leading[1]))
    return lora
