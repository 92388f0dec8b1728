"""A quantised weight in any format, and the conversions to and from plain arrays."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jmoe.checks import DTYPES, LAYOUTS, check_array, check_choice, check_count, check_type, static
from jmoe.quant import fp4, fp8, prepared
from jmoe.quant.format import Format, Parts, Scheme, as_bytes, check_part
from jmoe.quant.integer import Integer

_FORMATS: tuple[Format, ...] = (
    fp8.Fp8Tensor(),
    fp8.Fp8Channel(),
    fp8.Fp8Block(),
    Integer(bits=8, default_group=0),
    Integer(bits=4, default_group=128),
    fp4.Mxfp4(),
    fp4.Nvfp4(),
)
FORMATS = {format.name: format for format in _FORMATS}
ACTIVATIONS = ("fp8", None)
_EXTRAS = ("zeros", "global_scale", "input_scale")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedWeight:
    """E matrices, stored [E, out, in] as vLLM stores them, whatever `layout` says of plain arrays.

    Attributes:
        format: "fp8_tensor", "fp8_channel", "fp8_block", "int8", "int4", "mxfp4" or "nvfp4".
        values: [E, out, in], or for 4 bits uint8 [E, out, in / 2] with the even input low.
        scales: The values' factors. The size of a group or a block follows from their shape.
        zeros: An integer format's zero points.
        global_scale: A factor on nvfp4's scales: [E], or [E, 2] for each half of the outputs.
        input_scale: An fp8 format's one scale for all activations. None gives each token its own.
        halves: Whether fp8_block's blocks restart at the second half of the outputs. It is needed
            only where the scales' shape cannot tell, and an error then asks for it. Without it,
            [E, 2, 1] scales mean two halves, though two small blocks may have that shape too.
        activations: "fp8" lets "int4" and "mxfp4" multiply in fp8 (w4a8), within fp8's accuracy
            bound. Each token's activations then get a scale of their own.
        prepared: Whether `values` are in the order that `Experts.prepare` gives. Only that method
            should set it, since the order may change with any release.
    """

    format: str = dataclasses.field(metadata={"static": True})
    values: Array
    scales: Array
    _: dataclasses.KW_ONLY
    zeros: Array | None = None
    global_scale: Array | None = None
    input_scale: Array | None = None
    halves: bool | None = static(default=None)
    activations: str | None = static(default=None)
    prepared: bool = static(default=False)

    def __post_init__(self) -> None:
        # Arrays are checked at the call: JAX rebuilds pytrees around stacked or abstract leaves.
        check_choice("format", self.format, tuple(FORMATS))
        if self.halves is not None and self.format != "fp8_block":
            raise ValueError(f'Only "fp8_block" takes halves, not "{self.format}". Leave it out.')
        check_choice("activations", self.activations, ACTIVATIONS)
        if self.activations and self.format not in ("int4", "mxfp4"):
            raise ValueError(
                f'Only "int4" and "mxfp4" take activations, not "{self.format}". Leave it out.'
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape (E, out, in), counted in weights and not in bytes."""
        *others, stored = self.values.shape
        return (*others, stored * FORMATS[self.format].packing)

    @property
    def parts(self) -> Parts:
        return Parts(self.values, self.scales, self.zeros, self.global_scale)

    @property
    def scheme(self) -> Scheme:
        """The scheme that the arrays' shapes and dtypes imply. Raises if they fit none."""
        format = FORMATS[self.format]
        for name in ("values", "scales", *_EXTRAS):
            array = getattr(self, name)
            if array is not None and name in _EXTRAS and name not in format.extras:
                raise ValueError(f'"{self.format}" takes no {name}. Leave it out.')
            if array is not None or name not in _EXTRAS:
                check_array(name, array)
        if self.values.ndim != 3 or 0 in self.values.shape:
            raise ValueError(
                f"values must have three axes [E, out, in], none empty, got {self.values.shape}."
            )
        if self.input_scale is not None:
            check_part(self.format, "input_scale", self.input_scale, ["float32"], [(), (1,)])
        scheme = format.scheme(self.parts, self.halves)
        if self.prepared and not can_prepare(self.format, self.shape[2]):
            raise ValueError(
                f"A prepared weight has 4-bit codes in runs of {prepared.RUN} inputs, but this one "
                f'is in "{self.format}" with {self.shape[2]}. Cut a weight before you prepare it.'
            )
        static, w4a8 = self.input_scale is not None, self.activations is not None
        return dataclasses.replace(scheme, static=static, prepared=self.prepared, w4a8=w4a8)


def quantize(
    w: Array, format: str, *, group: int | None = None, layout: str = "in_out"
) -> QuantizedWeight:
    """Rounds `w` [E, in, out], or [E, out, in] with `layout="out_in"`, to the nearest values.

    `group` is how many inputs share a scale in an integer format. By default that is all of them
    for "int8", and 128 for "int4". For "fp8_block" it is the side of a block: 128, 64 or 32.
    """
    return quantize_sections(w, format, group, layout, halves=False)


def quantize_sections(
    w: Array, format: str, group: int | None, layout: str, halves: bool
) -> QuantizedWeight:
    """`quantize`, except that with `halves` no scale spans both halves of the outputs."""
    check_choice("format", format, tuple(FORMATS))
    check_choice("layout", layout, LAYOUTS)
    if group is not None:
        check_count("group", group)
    if isinstance(w, QuantizedWeight):
        raise TypeError(f'The weight is already in "{w.format}". Call jmoe.dequantize first.')
    check_array("w", w, "floating")
    if w.ndim != 3 or 0 in w.shape:
        raise ValueError(f"w must have three axes, none empty, got shape {w.shape}.")
    outputs, inputs = w.shape[1:] if layout == "out_in" else w.shape[:0:-1]
    if inputs % FORMATS[format].packing:
        raise ValueError(f'"{format}" packs two inputs a byte, but w has {inputs}. Pad it.')
    if halves and outputs % 2:
        raise ValueError(f"w1 has {outputs} outputs, which cannot be a gate and an up half.")
    dtype = w.dtype if jnp.dtype(w.dtype).name in DTYPES else jnp.float32
    scheme = FORMATS[format].plan((outputs, inputs), dtype, group, halves)
    ambiguous = format == "fp8_block" and (
        scheme.group < fp8.BLOCK or fp8.blocks_are_ambiguous(outputs, scheme.group)
    )
    parts = _encode_without_gradient(w, scheme, layout)
    return QuantizedWeight(format, **parts._asdict(), halves=halves if ambiguous else None)


def dequantize(weight: QuantizedWeight, *, layout: str = "in_out") -> Array:
    """The float32 array that `weight` stands for: [E, in, out], or [E, out, in] for "out_in"."""
    check_type("weight", weight, QuantizedWeight)
    check_choice("layout", layout, LAYOUTS)
    return _decode(weight.parts, weight.scheme, layout)


def can_prepare(format: str, inputs: int) -> bool:
    return FORMATS[format].packing == 2 and inputs % prepared.RUN == 0


def prepare(weight: QuantizedWeight) -> QuantizedWeight:
    """The weight with its codes in the order that decodes fastest, which may be their own."""
    if weight.prepared or weight.activations or not can_prepare(weight.format, weight.shape[-1]):
        return weight
    return dataclasses.replace(weight, values=_reorder(weight.values, weight.format), prepared=True)


def map_weights(function: Callable[[QuantizedWeight], Any], tree: Any) -> Any:
    """The pytree with `function` applied to each of its quantised weights."""

    def is_weight(node: Any) -> bool:
        return isinstance(node, QuantizedWeight)

    return jax.tree.map(lambda n: function(n) if is_weight(n) else n, tree, is_leaf=is_weight)


def with_activations[T](tree: T, activations: str | None) -> T:
    """The pytree with those `activations` for each of its quantised weights."""
    return map_weights(functools.partial(dataclasses.replace, activations=activations), tree)


def without_halves(weight: QuantizedWeight) -> QuantizedWeight:
    """The weight, marked as one matrix, so that a part of it is never mistaken for two halves."""
    return dataclasses.replace(weight, halves=False) if weight.format == "fp8_block" else weight


def weight_bits(scheme: Scheme | None) -> int:
    return 16 if scheme is None else 8 // FORMATS[scheme.format].packing


def input_scales(weights: Sequence[Array | QuantizedWeight]) -> list[Array]:
    """The static scales that `weights` give for their activations."""
    return jax.tree.leaves([w.input_scale for w in weights if isinstance(w, QuantizedWeight)])


def shared_input_scale(weights: Sequence[Array | QuantizedWeight]) -> Array | None:
    """The static scale for the weights' activations, or None.

    A (gate, up) pair rounds its activations once, by the larger of its two scales.
    """
    scales = input_scales(weights)
    return functools.reduce(jnp.maximum, scales) if scales else None


def decode(parts: Parts, scheme: Scheme) -> Array:
    """Decodes one expert's arrays to float32 [out, in]."""
    if scheme.prepared:
        table = jnp.asarray(prepared.code_table(scheme.format))
        parts = parts._replace(values=prepared.restored(parts.values, table))
    return FORMATS[scheme.format].decode(parts, scheme)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _encode_without_gradient(w: Array, scheme: Scheme, layout: str) -> Parts:
    """`encode`, whose backward pass raises where a gradient for `w` would silently be zero.

    A layer gives its weights' scales a gradient of real zeros. Only a result that lies under
    `stop_gradient` gets symbolic zeros.
    """
    return encode(w, scheme, layout)


def _encode_forward(w: Any, scheme: Scheme, layout: str) -> tuple[Parts, None]:
    parts = encode(w.value, scheme, layout)
    if w.perturbed and not jnp.issubdtype(parts.scales.dtype, jnp.floating):
        # No gradient comes back through integers, so a later `stop_gradient` cannot be detected.
        warnings.warn(_no_gradient(scheme), stacklevel=1)
    return parts, None


def _encode_backward(scheme: Scheme, layout: str, _: None, cotangents: Parts) -> tuple[None]:
    if not isinstance(cotangents.scales, SymbolicZero):
        raise TypeError(_no_gradient(scheme))
    return (None,)


_encode_without_gradient.defvjp(_encode_forward, _encode_backward, symbolic_zeros=True)


def _no_gradient(scheme: Scheme) -> str:
    return (
        f'Rounding to "{scheme.format}" has no gradient, so these weights would never train. To '
        "freeze them, quantise jax.lax.stop_gradient(w). To train through the rounding, pass the "
        f'plain weights as Experts(w1, w2, compute="{scheme.format}").'
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def encode(w: Array, scheme: Scheme, layout: str) -> Parts:
    """Rounds all the experts' matrices in a scheme that has been planned for them."""

    def one(matrix: Array) -> Parts:
        matrix = matrix.T if layout == "in_out" else matrix
        return FORMATS[scheme.format].encode(matrix.astype(jnp.float32), scheme)

    # Each device takes its own experts, and one at a time, so that float32 copies stay small.
    each: Any = functools.partial(lax.map, lambda matrix: jax.tree.map(as_bytes, one(matrix)))
    sharding = jax.typeof(w).sharding
    if axes := sharding.spec[0]:
        names = set(jax.tree.leaves(axes))
        each = jax.shard_map(each, mesh=sharding.mesh, out_specs=jax.P(axes), axis_names=names)
    like = jax.eval_shape(one, jax.ShapeDtypeStruct(w.shape[1:], w.dtype))
    return jax.tree.map(lambda array, like: array.view(like.dtype), each(w), like)


@functools.partial(jax.jit, static_argnums=1)
def _reorder(values: Array, format: str) -> Array:
    return prepared.reordered(values, jnp.asarray(prepared.word_table(format)))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _decode(parts: Parts, scheme: Scheme, layout: str) -> Array:
    matrices = jax.vmap(lambda parts: decode(parts, scheme))(parts)
    return matrices.mT if layout == "in_out" else matrices
