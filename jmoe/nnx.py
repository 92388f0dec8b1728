"""The layer as a Flax NNX module."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import initializers
from jax.nn.initializers import Initializer
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jmoe import activations, api
from jmoe.activations import ActivationSpec
from jmoe.arguments import block_operands
from jmoe.checks import check_array, check_choice, check_count, check_type
from jmoe.experts import COMPUTES, Experts
from jmoe.losses import expert_counts
from jmoe.operands import Block, LayerOperands
from jmoe.parallel import sharded_experts
from jmoe.parallel.axes import AnyMesh, AxisNames, current_mesh, names_of
from jmoe.parallel.weights import expert_shardings
from jmoe.quant.weight import FORMATS
from jmoe.routing import Router, Routing, check_router
from jmoe.transforms import Options, call, unless_differentiated
from jmoe.xla.block import router_logits

try:
    from flax import nnx
except ImportError as error:
    raise ImportError("jmoe.nnx needs Flax. In jmoe's checkout: pip install '.[flax]'.") from error

__all__ = ["MoE"]

_MATRIX, _MATRICES = initializers.lecun_normal(), initializers.lecun_normal(batch_axis=0)


class SelectionBias(nnx.Variable[Array]):
    """State that is saved with a model, but that neither `nnx.grad` nor an optimiser touches."""


class MoE(nnx.Module):
    """A learned router, its experts and optional shared experts, mapping [..., D] to [..., D].

    Args:
        features: The model width D.
        hidden: Each expert's width F.
        experts: How many experts there are to choose from.
        router: How they are chosen. Its `selection_bias`, if any, starts off this module's.
        shared_experts: How many more experts of the same width every token passes through.
        activation: As in `jmoe.Experts`.
        gated: Whether the activation takes a gate.
        interleaved: Whether w1's gate and up outputs alternate. Otherwise the gate comes first.
        use_bias: Whether the experts have biases.
        dtype: What the experts compute in. None promotes x's dtype with `param_dtype`. With
            `compute`, None stands for that dtype, or under a format for x's.
        param_dtype: What the parameters are kept in.
        compute: As in `jmoe.Experts`. It makes the routed experts' `w1` and `w2` master weights.
        backend: As in `jmoe.fused_moe`.
        mesh: The devices that the routed experts are spread over, if any.
        expert_axis: As for `jmoe.sharded_experts`, and so are the next five.
        router_init: Initialises `router_weight` [D, E]. Like the next four, it may carry a sharding
            from `nnx.with_partitioning`.
        w1_init: Initialises `w1` [E, D, 2F]. With a mesh and no sharding of its own, `w1` is stored
            as `sharded_experts` uses it, and so are `w2` and the biases.
        rngs: Seeds the parameters.
    """

    def __init__(
        self,
        features: int,
        hidden: int,
        experts: int,
        router: Router,
        *,
        shared_experts: int = 0,
        activation: ActivationSpec = "silu",
        gated: bool = True,
        interleaved: bool = False,
        use_bias: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        compute: str | None = None,
        backend: str | None = None,
        mesh: AnyMesh | None = None,
        expert_axis: AxisNames = None,
        token_axes: AxisNames = (),
        model_axis: AxisNames = None,
        exchange: str | None = None,
        capacity: float | None = 2.0,
        slices: int = 1,
        router_init: Initializer | None = None,
        w1_init: Initializer | None = None,
        w2_init: Initializer | None = None,
        shared_up_init: Initializer | None = None,
        shared_down_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        for name, size in ("features", features), ("hidden", hidden), ("experts", experts):
            check_count(name, size)
        check_type("router", router, Router)
        check_router(router, experts)
        activations.check_spec(activation, gated)
        check_choice("compute", compute, COMPUTES)
        if dtype is None and compute not in FORMATS:
            dtype = compute
        self.features, self.activation, self.gated = features, activation, gated
        self.gate = ("interleaved" if interleaved else "first") if gated else None
        self.dtype, self.compute, self.backend, self.mesh = dtype, compute, backend, mesh
        self.expert_axis, self.token_axes = names_of(expert_axis), names_of(token_axes)
        self.model_axis = names_of(model_axis)
        self.exchange, self.capacity, self.slices = exchange, capacity, slices
        if mesh is None and (expert_axis or token_axes or model_axis):
            raise ValueError("expert_axis, token_axes and model_axis need a mesh. Pass mesh too.")
        self.router = dataclasses.replace(router, selection_bias=None)
        bias = router.selection_bias
        self.selection_bias = None if bias is None else SelectionBias(jnp.array(bias, jnp.float32))

        wide = 2 * hidden if gated else hidden
        shapes: dict[str, tuple[int, ...]] = {
            "w1": (experts, features, wide),
            "w2": (experts, hidden, features),
        }
        if use_bias:
            shapes |= {"bias1": (experts, wide), "bias2": (experts, features)}
        types = {name: jax.ShapeDtypeStruct(shape, param_dtype) for name, shape in shapes.items()}
        stored = self._shardings(self._experts(**types))

        def param(name: str, value: Any) -> nnx.Param[Array]:
            if stored is None or isinstance(value, nnx.VariableMetadata):
                return nnx.Param(value)
            return nnx.Param(value, out_sharding=tuple(getattr(stored, name).spec), mesh=mesh)

        def zeros(name: str) -> nnx.Param[Array] | None:
            return param(name, jnp.zeros(shapes[name], param_dtype)) if use_bias else None

        self.router_weight = nnx.Param(
            (router_init or _MATRIX)(rngs.params(), (features, experts), param_dtype)
        )
        self.w1 = param("w1", (w1_init or _MATRICES)(rngs.params(), shapes["w1"], param_dtype))
        self.w2 = param("w2", (w2_init or _MATRICES)(rngs.params(), shapes["w2"], param_dtype))
        self.bias1, self.bias2 = zeros("bias1"), zeros("bias2")

        # A sum of experts is one wider expert, and that needs no routing.
        linear = functools.partial(
            nnx.Linear, use_bias=use_bias, dtype=dtype, param_dtype=param_dtype, dot_general=_dot
        )

        def shared(inputs: int, outputs: int, init: Initializer | None) -> nnx.Linear:
            return linear(inputs, outputs, kernel_init=init or _MATRIX, rngs=rngs)

        if shared_experts:
            check_count("shared_experts", shared_experts)
        up, down = (features, shared_experts * wide), (shared_experts * hidden, features)
        self.shared_up = shared(*up, shared_up_init) if shared_experts else None
        self.shared_down = shared(*down, shared_down_init) if shared_experts else None

    def __call__(
        self, x: Array, *, mask: Array | None = None, routing: Routing | None = None
    ) -> Array:
        """Runs the layer. A token whose `mask` [...] is False gives zeros.

        `routing` is what `route` returned for the same x and mask, if a loss has needed it.
        """
        self._check(x, mask)
        if routing is not None or not self._is_plain(x):
            return self._in_steps(x, mask, routing)
        (structure, state), options = nnx.split(self), Options.capture(self.backend)

        def whole(state: Any, x: Array, mask: Array | None) -> Array:
            return call(options, nnx.merge(structure, state, copy=True)._operands(x, mask))

        def in_steps(state: Any, x: Array, mask: Array | None) -> Array:
            return nnx.merge(structure, state, copy=True)._in_steps(x, mask, None)

        return unless_differentiated(whole, in_steps, options, state, x, mask)

    def route(self, x: Array, *, mask: Array | None = None) -> tuple[Array, Routing]:
        """The float32 logits [..., E] and the choice made from them, as the losses take them."""
        logits = router_logits(self._live(x, mask), _whole(self.router_weight[...]).T)
        return logits, api.route(logits, self._router(), mask=mask, backend=self.backend)

    def rebalance(self, routing: Routing, rate: float = 1e-3) -> None:
        """Moves the selection bias by `rate`: up for experts below the mean load, down above."""
        if self.selection_bias is None:
            raise ValueError(
                "This layer has no selection bias to move. Build it with "
                "Router(..., selection_bias=jnp.zeros(experts))."
            )
        counts = expert_counts(routing, len(self.selection_bias[...])).astype(jnp.float32)
        self.selection_bias[...] += rate * jnp.sign(counts.mean() - counts)

    def _is_plain(self, x: Array) -> bool:
        """Whether one call can stand for the module. A subclass or a wrapped part may do more."""
        shared = [part for part in (self.shared_up, self.shared_down) if part is not None]
        as_built = type(self) is MoE and all(type(part) is nnx.Linear for part in shared)
        return as_built and self.mesh is None and not self.compute and self._dtype(x) == x.dtype

    def _operands(self, x: Array, mask: Array | None) -> LayerOperands:
        up, down, shared = self.shared_up, self.shared_down, None
        if up is not None and down is not None:
            arrays = map(_value, (up.kernel, down.kernel, up.bias, down.bias))
            one = jax.tree.map(lambda a: a.astype(x.dtype).reshape(1, *a.shape), [*arrays])
            shared = dataclasses.replace(self._experts(*one), gate="first" if self.gated else None)
        block = Block(self.router_weight[...], shared=shared, layout="in_out")
        return block_operands(x, block, self._router(), mask, self._cast_experts(x.dtype))

    def _in_steps(self, x: Array, mask: Array | None, routing: Routing | None) -> Array:
        x, dtype = self._live(x, mask), self._dtype(x)
        if routing is None:
            _, routing = self.route(x, mask=mask)
        y = self._routed(x.astype(dtype), routing, self._cast_experts(dtype))
        if self.shared_up is None or self.shared_down is None:
            return y
        parts = jnp.split(self.shared_up(x).astype(jnp.float32), 1 + self.gated, axis=-1)
        h = activations.resolve(self.activation, self.gated).function(*parts)
        return y + self._live(self.shared_down(h.astype(dtype)), mask)

    def _dtype(self, x: Array) -> DTypeLike:
        """What the experts compute in."""
        if self.dtype is not None:
            return self.dtype
        return x.dtype if self.compute else jnp.result_type(x, self.w1[...])

    def _router(self) -> Router:
        return dataclasses.replace(self.router, selection_bias=_value(self.selection_bias))

    def _cast_experts(self, dtype: DTypeLike) -> Experts:
        w1, w2 = self.w1[...], self.w2[...]
        if self.compute is None:
            w1, w2 = w1.astype(dtype), w2.astype(dtype)
        return self._experts(w1, w2, _value(self.bias1), _value(self.bias2))

    def _experts(self, w1: Any, w2: Any, bias1: Any = None, bias2: Any = None) -> Experts:
        options: Any = {"activation": self.activation, "gate": self.gate, "compute": self.compute}
        return Experts(w1, w2, bias1=bias1, bias2=bias2, **options)

    def _shardings(self, experts: Experts) -> Experts | None:
        if self.mesh is None:
            return None
        return expert_shardings(experts, current_mesh(self.mesh), self.expert_axis, self.model_axis)

    def _routed(self, x: Array, routing: Routing, experts: Experts) -> Array:
        if self.mesh is None:
            return api.fused_experts(x, routing, experts, backend=self.backend)
        if self.mesh.explicit_axes:  # On automatic axes, XLA gathers what FSDP has split.
            experts = jax.reshard(experts, self._shardings(experts))
        return sharded_experts(
            x,
            routing,
            experts,
            mesh=self.mesh,
            expert_axis=self.expert_axis,
            token_axes=self.token_axes,
            model_axis=self.model_axis,
            exchange=self.exchange,
            capacity=self.capacity,
            slices=self.slices,
            backend=self.backend,
        )

    def _live(self, x: Array, mask: Array | None) -> Array:
        """Zeroes masked tokens, since a NaN among them would reach the dense weights' gradients."""
        self._check(x, mask)
        return x if mask is None else jnp.where(mask[..., None], x, 0)

    def _check(self, x: Array, mask: Array | None) -> None:
        check_array("x", x, "floating")
        if x.shape[-1:] != (self.features,):
            raise ValueError(f"x must have shape [..., {self.features}], got {x.shape}.")
        if mask is not None:
            check_array("mask", mask, "boolean", x.shape[:-1])


def _value(variable: nnx.Variable[Array] | None) -> Array | None:
    return None if variable is None else variable[...]


def _whole(weight: Array) -> Array:
    """Gathers a dense weight that is split along explicit axes, which may also split the tokens."""
    sharding = jax.typeof(weight).sharding
    return (
        jax.reshard(weight, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else weight
    )


def _dot(x: Array, weight: Array, *args: Any, **options: Any) -> Array:
    return lax.dot_general(x, _whole(weight), *args, **options)
