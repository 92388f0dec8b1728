"""One record of a call of the layer, and the choice of the op that serves it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bridge.ops import schemas
from torch_bridge.ops.checks import check_optional_tensors, check_tensors
from torch_bridge.ops.prepare import as_stored, autocast, prepare

FP8_BLOCKS = 128, 64, 32  # The sides that a block of fp8 weights may have.
_SOFTMAX = "softmax", 1, 1, 1.0  # The score, groups, top groups and scale of the narrower ops.

Factor = Tensor | tuple[Tensor, Tensor] | None
Factors = tuple[Factor, Factor, Tensor | None, Tensor | None]  # a1, b1, a2, b2


class Weight(NamedTuple):
    """What `jmoe.QuantizedWeight` holds, or with no format a plain weight."""

    values: Tensor
    format: str | None = None
    scales: Tensor | None = None
    zeros: Tensor | None = None
    global_scale: Tensor | None = None
    input_scale: Tensor | None = None
    halves: bool | None = None
    prepared: bool = False
    w4a8: bool = False

    @property
    def stored_as(self) -> str | None:
        """The format as the ops are told it. Only the bridge itself may name a prepared one."""
        return self.format and self.format + "/prepared" * self.prepared + "/w4a8" * self.w4a8


class Activation(NamedTuple):
    """The arguments by which the ops describe an activation, in their order."""

    gate: str | None
    name: str
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None


class LayerCall(NamedTuple):
    """Everything that a call of the layer can say. Fill it by name, and then `run` it.

    The routing is `weights` and `ids`; or `logits`, the fields of `jmoe.Router` and a `mask` that
    is False for padding; or the `counts` of live rows in an x of shape [E, M, D]. A call has no
    gradient if it has `out`, `x_scales`, `counts`, a mask, or more of a router than `top_k` and
    `renormalize`.
    """

    x: Tensor
    w1: Tensor | Weight
    w2: Tensor | Weight
    weights: Tensor | None = None
    ids: Tensor | None = None
    logits: Tensor | None = None
    top_k: int = 0
    renormalize: bool = True
    selection_bias: Tensor | None = None
    mask: Tensor | None = None
    score: str = "softmax"
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    counts: Tensor | None = None
    x_scales: Tensor | None = None
    bias1: Tensor | None = None
    bias2: Tensor | None = None
    expert_map: Tensor | None = None
    lora: Factors | None = None
    adapter_ids: Tensor | None = None
    layout: str = "out_in"
    activation: Activation = Activation("first", "silu")
    weight_on_input: bool = False
    batch_invariant: bool = False
    backend: str | None = None
    out: Tensor | None = None
    compute: str | None = None

    def run(self) -> Tensor:
        """Follows autocast, and calls the op with the fewest arguments, as each costs host time."""
        if self.compute is not None:
            return self._run_on_masters()
        if self.counts is not None:
            return self._run_batched()
        router = self.score, self.groups, self.top_groups, self.scale
        routed_simply = self.mask is None and self.selection_bias is None and router == _SOFTMAX
        if self.out is not None or self.x_scales is not None or not routed_simply:
            x, tensors, options = self._layer_arguments()
            out, extras = self.result_for(x), (self._row_scales(), self.selection_bias, self.mask)
            schemas.layer_out(out, x, *tensors, *extras, *router, *options)
            return out
        w1, w2 = self.w1, self.w2
        adapted = self.lora is not None or self.adapter_ids is not None
        if adapted or isinstance(w1, Weight) or isinstance(w2, Weight):
            x, tensors, options = self._layer_arguments()
            return schemas.layer(x, *tensors, *options)
        layout, x, (w1, w2) = prepare(self.layout, self.x, w1, w2)
        rest = self.bias1, self.bias2, self.expert_map
        if self.logits is None:
            return schemas.fused_experts(
                x, w1, w2, self.weights, self.ids, *rest, *self._options(layout)
            )
        return schemas.fused_moe(
            x, w1, w2, self.logits, *rest, self.top_k, self.renormalize, *self._options(layout)
        )

    def _run_on_masters(self) -> Tensor:
        """Autocast casts only the tokens, since the op rounds the weights itself."""
        if not isinstance(self.compute, str):
            raise TypeError(f'compute must be a name, such as "bfloat16", got {self.compute!r}.')
        if isinstance(self.w1, Weight) or isinstance(self.w2, Weight):
            raise ValueError(
                "compute rounds plain master weights, but these are quantised already."
            )
        router = self.score, self.groups, self.top_groups, self.scale
        serving = self.out, self.x_scales, self.counts, self.mask, self.selection_bias
        if router != _SOFTMAX or any(tensor is not None for tensor in serving):
            raise ValueError(
                "compute rounds the weights at every call, and does not go with out=, x_scales= or "
                "the other options for serving. To serve the weights, round them once."
            )
        check_optional_tensors(adapter_ids=self.adapter_ids)
        layout, masters = as_stored(self.layout, (self.w1, self.w2))
        return schemas.master_layer(
            *(*autocast(self.x), *masters, self.weights, self.ids, self.logits),
            *(self.bias1, self.bias2, self.expert_map, *_flattened(self.lora), self.adapter_ids),
            *(self.top_k, self.renormalize, self.compute, *self._options(layout)),
        )

    def _run_batched(self) -> Tensor:
        for name in "weights", "ids", "logits", "mask", "expert_map", "lora", "adapter_ids":
            if getattr(self, name) is not None:
                raise ValueError(f"Batched rows take no {name}: each is at its expert already.")
        x, values, scales, options = self.prepared()
        out, biases = self.result_for(x), (self.bias1, self.bias2)
        schemas.batched_out(
            out, x, *values, self.counts, self._row_scales(), *biases, *scales, *options
        )
        return out

    def _layer_arguments(self) -> tuple[Tensor, tuple[Any, ...], tuple[Any, ...]]:
        """Returns the `layer` op's tokens, its other tensors, and its options."""
        check_optional_tensors(adapter_ids=self.adapter_ids)
        x, values, scales, options = self.prepared()
        tensors = (
            *(*values, self.weights, self.ids, self.logits, self.bias1, self.bias2),
            *(self.expert_map, *scales, *_flattened(self.lora), self.adapter_ids),
        )
        return x, tensors, (self.top_k, self.renormalize, *options)

    def prepared(self) -> tuple[Tensor, Sequence[Tensor], tuple[Any, ...], tuple[Any, ...]]:
        """Returns the tokens, both weights' values, their scales, and the options from there on."""
        w1, w2, layout = _as_weight(self.w1), _as_weight(self.w2), self.layout
        if w1.format is None and w2.format is None:
            layout, x, values = prepare(layout, self.x, w1.values, w2.values)
        else:
            x, *values = autocast(self.x, _frozen(w1), _frozen(w2))
        scales = (
            *(w1.scales, w1.zeros, w1.global_scale, w1.input_scale),
            *(w2.scales, w2.zeros, w2.global_scale, w2.input_scale),
        )
        return x, values, scales, (w1.stored_as, w2.stored_as, w1.halves, *self._options(layout))

    def _options(self, layout: str) -> tuple[Any, ...]:
        """Returns the arguments with which every op of the layer ends."""
        return layout, *self.activation, self.weight_on_input, self.batch_invariant, self.backend

    def result_for(self, x: Tensor) -> Tensor:
        """Returns `out`, or else new memory for the result."""
        if self.out is None:
            return x.new_empty(x.shape, dtype=x.dtype if self.x_scales is None else torch.bfloat16)
        check_tensors(out=self.out)
        return self.out

    def _row_scales(self) -> Tensor | None:
        """Returns `x_scales` with the rank of x, since the kernels read a scale for each row."""
        if (scales := self.x_scales) is None:
            return None
        check_tensors(x_scales=scales)
        if scales.numel() == 1:
            return scales.reshape(()).expand(*self.x.shape[:-1], 1)
        return scales[..., None] if scales.ndim == self.x.ndim - 1 else scales


def fp8_weight(weight: Weight, block: Any, has_halves: bool) -> Weight:
    """Gives the weight the fp8 format that `block`, or else the shape of its scales, stands for."""
    values, scales = weight.values, weight.scales
    assert scales is not None
    halves = None
    if block is not None:
        format, halves = "fp8_block", _blocks_restart(values, scales, list(block), has_halves)
    elif scales.numel() == values.shape[0]:
        format, scales = "fp8_tensor", scales.flatten()
    else:
        format = "fp8_tensor" if scales.shape[1:] == (2,) else "fp8_channel"
    return Weight(values, format, scales, weight.zeros, None, weight.input_scale, halves)


def _blocks_restart(values: Tensor, scales: Tensor, block: list[int], has_halves: bool) -> bool:
    """Whether blocks restart at the second half. It raises unless the scales fit `block`.

    jmoe takes the size of a block from the scales' shape, which need not be the size in `block`.
    """
    if block not in (known := [[side, side] for side in FP8_BLOCKS]):
        raise ValueError(f"fp8 takes block_shape {' or '.join(map(str, known))}, got {block}.")
    (experts, outputs, inputs), side = values.shape, block[0]
    # Unless there are scales to spare, blocks run through the outputs as in vLLM's kernel.
    sections = 2 if has_halves and scales.ndim == 3 and scales.shape[1] > -(-outputs // side) else 1
    shape = experts, sections * -(-(outputs // sections) // side), -(-inputs // side)
    if scales.shape != shape:
        raise ValueError(
            f"For block_shape {block}, the scales of a weight of shape {tuple(values.shape)} must "
            f"have shape {shape}, got {tuple(scales.shape)}."
        )
    return sections == 2


def _as_weight(weight: Tensor | Weight) -> Weight:
    return weight if isinstance(weight, Weight) else Weight(weight)


def _frozen(weight: Weight) -> Tensor:
    """An fp8 parameter asks for a gradient by default, though it cannot take one."""
    values = weight.values
    return values.detach() if weight.format and values.requires_grad else values


def _flattened(lora: Factors | None) -> tuple[Any, ...]:
    """Returns a1, a1_up, b1, b1_up, a2 and b2."""
    if lora is None:
        return (None,) * 6
    if not isinstance(lora, (tuple, list)) or len(lora) != 4:
        raise TypeError("lora must be a tuple (a1, b1, a2, b2), with None for what is absent.")
    flat: list[Any] = []
    for name, factor in ("a1", lora[0]), ("b1", lora[1]):
        if not isinstance(factor, (tuple, list)):
            flat += [factor, None]
        elif len(factor) == 2 and factor[0] is not None and factor[1] is not None:
            flat += factor
        else:
            raise ValueError(f"lora's {name} must be a tensor, None, or a (gate, up) pair.")
    flat += lora[2:]
    check_optional_tensors(a1=flat[0], a1_up=flat[1], b1=flat[2], b1_up=flat[3])
    check_optional_tensors(a2=flat[4], b2=flat[5])
    return tuple(flat)
