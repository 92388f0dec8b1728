"""Decides how an experts module may run on jmoe. No module is known by its name.

transformers changes its experts every few releases. So every tensor, child and flag of a module
must be accounted for, and its forward pass and its gate must give the expected test values.
"""

import functools
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bridge.hf import probes
from torch_bridge.hf.modules import Snapshot, constant, is_from, rebuild, snapshot
from torch_bridge.ops.layer import Activation

# The tensors that may accompany a weight: those of transformers' FP8 modules, then `storage`'s.
_COMPANIONS = (
    "scale_inv",
    "activation_scale",
    "scales",
    "zeros",
    "global_scale",
    "input_scale",
    "prepared",
)
_FLAGS = {"has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated"}
_GATE_FLAGS = {"limit_after_act"}  # The probe of the gate shows what these do.


class Form(NamedTuple):
    """What an experts module computes."""

    gated: bool = True
    layout: str = "out_in"
    biased: bool = False
    normed: bool = False  # A norm follows each expert.
    identity: bool = False  # An id past the last expert passes the token through, as in LongCat.
    dense: bool = False  # Its block hands every expert all tokens, weighted, as in Llama-4.
    activation: Activation | None = None  # None if the module's own gate has to run.
    obstacle: str | None = None  # Why jmoe cannot run the module at all.

    @property
    def names(self) -> tuple[str, str]:
        return "gate_up_proj" if self.gated else "up_proj", "down_proj"


def examine(module: Any) -> Form:
    """Looks at the module as it is now. Each new kind of module is probed once."""
    gate = vars(module).get("_apply_gate")
    override = None if gate is None else _names_in(gate)
    *fields, activation, obstacle = _examine(snapshot(module), override)
    return Form(*fields, activation and Activation(*activation), obstacle)  # type: ignore[call-arg]


def gate_of(module: Any, gated: bool) -> Callable[[Tensor], Tensor]:
    """The module's own code between its two projections."""
    if not gated:
        return module.act_fn
    if hasattr(module, "_apply_gate"):
        return module._apply_gate
    return functools.partial(_inline_gate, module)


def dispatched_forward(kind: type) -> Callable[..., Any] | None:
    """The forward pass that the experts hook replaces, if the class has that hook."""
    for forward in (vars(base).get("forward") for base in kind.__mro__):
        if forward and forward.__code__.co_qualname.startswith("use_experts_implementation."):
            return inspect.unwrap(forward)
    return None


def _inline_gate(module: Any, rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, -1)
    return module.act_fn(gate) * up


def _names_in(function: Any) -> tuple[str, ...]:
    return function.__code__.co_names if hasattr(function, "__code__") else ()


@constant
def _examine(state: tuple[Any, ...], override: tuple[str, ...] | None) -> tuple[Any, ...]:
    return _verdict(Snapshot(*state), override)


@functools.lru_cache(maxsize=1024)
def _verdict(state: Snapshot, override: tuple[str, ...] | None) -> tuple[Any, ...]:
    # A new thread is free of the caller's autocast, default device, fake tensors and tracers.
    with ThreadPoolExecutor(1) as thread:
        form = thread.submit(torch.no_grad()(_probe), state, override).result()
    return *form[:-2], form.activation and tuple(form.activation), form.obstacle


def _probe(state: Snapshot, override: tuple[str, ...] | None) -> Form:
    """`override` holds the names that the gate reads, if it was replaced on the instance."""
    module, children = rebuild(state), dict(state.children)
    forward, name = state.kind.forward, state.kind.__name__  # type: ignore[attr-defined]
    follows_interface = hasattr(module, "has_gate")
    if not follows_interface and not (
        is_from(forward, "transformers") and "gate_up_proj" in state.tensors
    ):
        return Form(obstacle=f"{name} does not follow transformers' experts interface")
    form = Form(
        gated=getattr(module, "has_gate", True),
        biased=getattr(module, "has_bias", False),
        normed=getattr(module, "has_post_expert_norm", False),
        identity="identity_expert" in children,
        dense=not follows_interface and len(inspect.signature(forward).parameters) == 2,
    )
    if getattr(module, "is_transposed", form.dense):
        form = form._replace(layout="in_out")
    if unknown := _unaccounted(state, form, override):
        return form._replace(obstacle=f"jmoe does not know what its {min(unknown)} does")
    if not probes.forward_agrees(rebuild(state), form, state.tensors):
        return form._replace(obstacle=f"{name}'s forward pass is not one that jmoe knows")
    gate = getattr(state.kind, "_apply_gate", None)
    if form.gated and (override is not None or (gate and not is_from(gate, "transformers"))):
        return form
    activation = probes.find_activation(
        module, lambda rows: gate_of(module, form.gated)(rows), form.gated
    )
    return form._replace(activation=activation)


def _unaccounted(state: Snapshot, form: Form, override: tuple[str, ...] | None) -> list[str]:
    """The tensors, children and raised flags that neither jmoe nor the gate or the norm reads."""
    suffixes = (*_COMPANIONS, "bias") if form.biased else _COMPANIONS
    known = {*form.names, *(f"{name}_{suffix}" for name in form.names for suffix in suffixes)}
    known |= {"act_fn", "identity_expert", *_FLAGS, *_GATE_FLAGS, *(override or ())}
    known |= {*_names_in(getattr(state.kind, "_apply_gate", None))}
    if form.normed:
        known |= {*_names_in(getattr(state.kind, "_apply_post_expert_norm", None))}
    raised = [name for name, value in state.settings if value is True and name[0] != "_"]
    return [name for name in (*state.tensors, *dict(state.children), *raised) if name not in known]
