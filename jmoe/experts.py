"""The experts' weights and how they are laid out."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jmoe import activations
from jmoe.activations import ActivationSpec
from jmoe.checks import (
    LAYOUTS,
    check_array,
    check_choice,
    check_dtype,
    check_fixed_shape,
    check_same_dtype,
    coerce,
    static,
)
from jmoe.quant.format import Scheme
from jmoe.quant.fp8 import blocks_are_ambiguous
from jmoe.quant.weight import FORMATS, QuantizedWeight, map_weights, prepare, quantize_sections
from jmoe.routing import check_expert_count

GATES = ("first", "last", "interleaved", None)
COMPUTES = ("bfloat16", "float16", *FORMATS, None)

Weight = Array | QuantizedWeight


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Experts:
    """E feed-forward networks: `activation(x @ w1 + bias1) @ w2 + bias2`.

    Either weight may be a `QuantizedWeight`, which has a layout of its own.

    Attributes:
        w1: [E, D, 2F], or [E, D, F] with no gate, or a `(gate, up)` pair of [E, D, F].
        w2: [E, F, D].
        bias1: [E, 2F] in the order of w1's outputs (gate first for a pair), or [E, F] with no gate.
        bias2: [E, D].
        activation: A name, a `SwiGLU`, or an elementwise JAX function of `(gate, up)`, or of one
            argument with no gate.
        gate: Where the gate lies in w1's outputs: "first", "last", "interleaved" or None.
        layout: "in_out" as above, or "out_in" with each weight's last two axes swapped, as torch
            and checkpoints store them.
        weight_on_input: Whether the routing weight multiplies x rather than the expert's output.
        compute: "bfloat16", "float16" or a format's name, which makes w1 and w2 master weights.
            Each call rounds them as `astype` or `quantize` would, and their gradients pass straight
            through that rounding.
    """

    w1: Weight | tuple[Weight, Weight]
    w2: Weight
    _: dataclasses.KW_ONLY
    bias1: Array | None = None
    bias2: Array | None = None
    activation: ActivationSpec = static(default="silu")
    gate: str | None = static(default="first")
    layout: str = static(default="in_out")
    weight_on_input: bool = static(default=False)
    compute: str | None = static(default=None)

    def __post_init__(self) -> None:
        # Shapes are checked at the call: JAX rebuilds pytrees around stacked or abstract leaves.
        check_choice("gate", self.gate, GATES)
        check_choice("layout", self.layout, LAYOUTS)
        check_choice("compute", self.compute, COMPUTES)
        activations.check_spec(self.activation, self.gate is not None)
        coerce(self, bool, "weight_on_input")
        if isinstance(self.w1, list):
            object.__setattr__(self, "w1", tuple(self.w1))
        if isinstance(self.w1, tuple) and (len(self.w1) != 2 or self.gate != "first"):
            raise ValueError(
                'A tuple w1 must be a (gate, up) pair with gate="first", got '
                f"{len(self.w1)} arrays and gate={self.gate!r}."
            )

    def quantize(
        self, format: str, *, group: int | None = None, activations: str | None = None
    ) -> "Experts":
        """These experts with both weights as `jmoe.quantize` gives them.

        A gate and an up half share no scale. The result has no masters, and so no `compute`.
        `activations` is as for `QuantizedWeight`.
        """

        def convert(weight: Any, halves: bool = False) -> QuantizedWeight:
            rounded = quantize_sections(weight, format, group, self.layout, halves)
            return dataclasses.replace(rounded, activations=activations)

        if isinstance(self.w1, tuple):
            w1: Any = tuple(map(convert, self.w1))
        else:
            w1 = convert(self.w1, has_halves(self))
        return dataclasses.replace(self, w1=w1, w2=convert(self.w2), compute=None)

    def prepare(self) -> "Experts":
        """These experts with their 4-bit codes reordered, so that the kernels decode them faster.

        The result means the same, takes no more memory, and works wherever the original does. Call
        it once after loading, and do not save the result: the order is not a storage format.
        """
        return map_weights(prepare, self)


def w1_arrays(experts: Experts) -> tuple[Any, ...]:
    """The one or two weights of the first projection, plain or quantised."""
    return experts.w1 if isinstance(experts.w1, tuple) else (experts.w1,)


def has_halves(experts: Experts) -> bool:
    """Whether w1 is one weight, with the gate in one half of its outputs."""
    return experts.gate in ("first", "last") and not isinstance(experts.w1, tuple)


def scheme_of(weight: Weight) -> Scheme | None:
    return weight.scheme if isinstance(weight, QuantizedWeight) else None


def layout_of(weight: Weight, layout: str) -> str:
    """The layout in which `weight` is stored, given that plain arrays have `layout`."""
    return "out_in" if isinstance(weight, QuantizedWeight) else layout


def in_out(weight: Weight, layout: str) -> tuple[int, int]:
    """The input and output widths of a weight [E, ., .]."""
    _, rows, cols = weight.shape
    return (rows, cols) if layout_of(weight, layout) == "in_out" else (cols, rows)


def weight_shape(count: int, inputs: int, outputs: int, layout: str) -> tuple[int, int, int]:
    return (count, inputs, outputs) if layout == "in_out" else (count, outputs, inputs)


def other_layout(layout: str) -> str:
    return "out_in" if layout == "in_out" else "in_out"


def layout_hint(layout: str) -> str:
    owner = "torch stores them" if layout == "out_in" else "JAX's x @ w takes them"
    return f'These weights fit layout="{layout}", as {owner}.'


def check_weight(name: str, weight: Weight, x_name: str, x: Array | jax.ShapeDtypeStruct) -> None:
    if isinstance(weight, QuantizedWeight):
        _check_quantized(name, weight)
        check_dtype(x_name, x)
    else:
        _check_plain(name, weight)
        check_same_dtype(x_name, x, name, weight)


def _check_plain(name: str, weight: Array) -> None:
    check_array(name, weight, "floating")
    if weight.ndim != 3 or 0 in weight.shape:
        raise ValueError(f"{name} must have three axes, none empty, got shape {weight.shape}.")
    check_fixed_shape(name, weight)
    check_expert_count(name, weight.shape[0])
    check_dtype(name, weight)


def _check_quantized(name: str, weight: QuantizedWeight) -> None:
    try:
        scheme_of(weight)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None
    check_expert_count(name, weight.shape[0])


def check_experts(experts: Experts, x: Array | jax.ShapeDtypeStruct) -> None:
    """Checks the weights against each other and against x [..., D]."""
    if experts.compute is None:
        for weight in w1_arrays(experts):
            check_weight("w1", weight, "x", x)
        check_weight("w2", experts.w2, "x", x)
    else:
        _check_masters(experts, x)
    model = x.shape[-1]
    if misfit := _misfit(experts, model, experts.layout):
        other = other_layout(experts.layout)
        raise ValueError(
            misfit if _misfit(experts, model, other) else f"{misfit} {layout_hint(other)}"
        )
    _check_schemes(experts)
    count, (hidden, _) = experts.w2.shape[0], in_out(experts.w2, experts.layout)
    if experts.bias1 is not None:
        check_array(
            "bias1", experts.bias1, "floating", (count, hidden * (2 if experts.gate else 1))
        )
    if experts.bias2 is not None:
        check_array("bias2", experts.bias2, "floating", (count, model))


def _check_masters(experts: Experts, x: Array | jax.ShapeDtypeStruct) -> None:
    compute, format = experts.compute, FORMATS.get(experts.compute or "")
    for name, weight in ("w2", experts.w2), *(("w1", w1) for w1 in w1_arrays(experts)):
        if isinstance(weight, QuantizedWeight):
            raise TypeError(
                f'compute="{compute}" rounds plain master weights, but {name} is in '
                f'"{weight.format}" already. Leave compute out.'
            )
        _check_plain(name, weight)
        check_same_dtype(name, weight, "w2", experts.w2)
        if format and (inputs := in_out(weight, experts.layout)[0]) % format.packing:
            raise ValueError(
                f'"{compute}" packs two inputs a byte, but {name} has {inputs}. Pad it.'
            )
    check_dtype("x", x)
    if not format and x.dtype != compute:
        raise TypeError(f'x is {x.dtype}, but compute="{compute}" needs x in that dtype. Cast it.')


def _check_schemes(experts: Experts) -> None:
    w1 = w1_arrays(experts)
    gate, up = scheme_of(w1[0]), scheme_of(w1[-1])
    if gate != up:
        raise ValueError(
            f"A (gate, up) pair must be quantised alike, got {gate or 'a plain array'} and "
            f"{up or 'a plain array'}."
        )
    for name, scheme, halved in [
        ("w1", gate, has_halves(experts)),
        ("w2", scheme_of(experts.w2), False),
    ]:
        if scheme and scheme.halves and not halved:
            raise ValueError(
                f"{name} has scales for two halves of its outputs, but only a single w1 with "
                'gate="first" or "last" has halves. Give it the scales of one matrix, or pass '
                "halves=False if they are those of two small fp8 blocks."
            )
    if has_halves(experts) and gate and gate.format == "fp8_block":
        outputs = w1[0].shape[1]
        if w1[0].halves is None and blocks_are_ambiguous(outputs, gate.group):
            raise ValueError(
                f"w1's scales fit both blocks that run through its {outputs} outputs and blocks "
                "that restart at the second half. Pass halves=False or halves=True to "
                "QuantizedWeight."
            )


def _misfit(experts: Experts, model: int, layout: str) -> str | None:
    """The reason why the weights' shapes do not fit `layout` and the model's width, or None."""
    first, *rest = w1_arrays(experts)
    count, (_, outputs) = first.shape[0], in_out(first, layout)
    halves = 2 if experts.gate and not rest else 1
    if outputs % halves:
        return f"w1 has {outputs} outputs, which cannot be a gate and an up half. Pass gate=None."
    expected = [
        *[("w1", weight, (model, outputs)) for weight in (first, *rest)],
        ("w2", experts.w2, (outputs // halves, model)),
    ]
    for name, weight, widths in expected:
        shape = weight_shape(count, *widths, layout_of(weight, layout))
        if weight.shape != shape:
            rule = f'layout="{layout}"'
            if isinstance(weight, QuantizedWeight):
                rule = f'"{weight.format}", which is stored [E, out, in],'
            return (
                f"{name} has shape {weight.shape}, but {rule} expects {shape} "
                f"for x of width {model} and gate={experts.gate!r}."
            )
    return None
