"""The experts' weights and how they are laid out."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jmoe import activations
from jmoe.activations import ActivationSpec
from jmoe.checks import check_array, check_choice, check_same_dtype, static
from jmoe.routing import check_expert_count

LAYOUTS = ("in_out", "out_in")
GATES = ("first", "last", "interleaved", None)
DTYPES = ("bfloat16", "float16", "float32")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Experts:
    """E feed-forward networks: `activation(x @ w1 + bias1) @ w2 + bias2`.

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
    """

    w1: Array | tuple[Array, Array]
    w2: Array
    _: dataclasses.KW_ONLY
    bias1: Array | None = None
    bias2: Array | None = None
    activation: ActivationSpec = static(default="silu")
    gate: str | None = static(default="first")
    layout: str = static(default="in_out")
    weight_on_input: bool = static(default=False)

    def __post_init__(self) -> None:
        # Shapes are checked at the call: JAX rebuilds pytrees around stacked or abstract leaves.
        check_choice("gate", self.gate, GATES)
        check_choice("layout", self.layout, LAYOUTS)
        activations.check_spec(self.activation, self.gate is not None)
        if isinstance(self.w1, list):
            object.__setattr__(self, "w1", tuple(self.w1))
        if isinstance(self.w1, tuple) and (len(self.w1) != 2 or self.gate != "first"):
            raise ValueError(
                'A tuple w1 must be a (gate, up) pair with gate="first", got '
                f"{len(self.w1)} arrays and gate={self.gate!r}."
            )


def w1_arrays(experts: Experts) -> tuple[Array, ...]:
    return experts.w1 if isinstance(experts.w1, tuple) else (experts.w1,)


def in_out(weight: Array, layout: str) -> tuple[int, int]:
    """The input and output widths of a weight [E, ., .]."""
    _, rows, cols = weight.shape
    return (rows, cols) if layout == "in_out" else (cols, rows)


def weight_shape(count: int, inputs: int, outputs: int, layout: str) -> tuple[int, int, int]:
    return (count, inputs, outputs) if layout == "in_out" else (count, outputs, inputs)


def other_layout(layout: str) -> str:
    return "out_in" if layout == "in_out" else "in_out"


def layout_hint(layout: str) -> str:
    owner = "torch stores them" if layout == "out_in" else "JAX's x @ w takes them"
    return f'These weights fit layout="{layout}", as {owner}.'


def check_weight(name: str, weight: Array, x_name: str, x: Array) -> None:
    check_array(name, weight, "floating")
    if weight.ndim != 3 or 0 in weight.shape:
        raise ValueError(f"{name} must have three axes, none empty, got shape {weight.shape}.")
    check_expert_count(name, weight.shape[0])
    if jnp.dtype(weight.dtype).name not in DTYPES:
        raise TypeError(f"{name} must be one of {DTYPES}, got {weight.dtype}. Cast it.")
    check_same_dtype(x_name, x, name, weight)


def check_experts(experts: Experts, x: Array) -> None:
    """Checks the weights against each other and against x [..., D]."""
    for weight in w1_arrays(experts):
        check_weight("w1", weight, "x", x)
    check_weight("w2", experts.w2, "x", x)
    model = x.shape[-1]
    if misfit := _misfit(experts, model, experts.layout):
        other = other_layout(experts.layout)
        raise ValueError(
            misfit if _misfit(experts, model, other) else f"{misfit} {layout_hint(other)}"
        )
    count, (hidden, _) = experts.w2.shape[0], in_out(experts.w2, experts.layout)
    if experts.bias1 is not None:
        check_array(
            "bias1", experts.bias1, "floating", (count, hidden * (2 if experts.gate else 1))
        )
    if experts.bias2 is not None:
        check_array("bias2", experts.bias2, "floating", (count, model))


def _misfit(experts: Experts, model: int, layout: str) -> str | None:
    first, *rest = w1_arrays(experts)
    count, (_, outputs) = first.shape[0], in_out(first, layout)
    halves = 2 if experts.gate and not rest else 1
    if outputs % halves:
        return f"w1 has {outputs} outputs, which cannot be a gate and an up half. Pass gate=None."
    expected = [
        *[("w1", w, weight_shape(count, model, outputs, layout)) for w in (first, *rest)],
        ("w2", experts.w2, weight_shape(count, outputs // halves, model, layout)),
    ]
    for name, weight, shape in expected:
        if weight.shape != shape:
            return (
                f'{name} has shape {weight.shape}, but layout="{layout}" expects {shape} '
                f"for x of width {model} and gate={experts.gate!r}."
            )
    return None
