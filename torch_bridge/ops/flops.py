"""Tells torch's `FlopCounterMode` what the ops multiply.

It sees only shapes, so the counts include every pair of a token and an expert, dropped or not.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import register_flop_formula

from torch_bridge.ops import schemas  # noqa: F401 (It declares the ops.)
from torch_bridge.ops.register import OPS
from torch_bridge.runtime.op import Op

Arguments = dict[str, Any]  # By name, with shapes for tensors and None for what is absent.


class _Matmul(NamedTuple):
    flops: int
    rows_from: frozenset[str]  # The arguments on which its rows depend.
    weight: str

    def backward_flops(self, wanted: Collection[str]) -> int:
        return self.flops * ((not self.rows_from.isdisjoint(wanted)) + (self.weight in wanted))


def _layer(a: Arguments) -> Iterator[_Matmul]:
    *tokens, model = a["x"]
    rows = math.prod(tokens) * (a["ids"][1] if a["ids"] else a["top_k"] or 1)
    outputs = a["w1"][1 if a["format1"] or a["layout"] == "out_in" else 2]
    hidden = outputs // 2 if a["gate"] else outputs
    routing = ("weights", "logits") if a["weight_on_input"] else ()
    x = frozenset({"x", *routing})
    h = x | {"w1", "bias1", "a1", "a1_up", "b1", "b1_up"}
    yield _Matmul(2 * rows * model * outputs, x, "w1")
    yield _Matmul(2 * rows * hidden * model, h, "w2")
    for suffix, source in ("1", x), ("1_up", x), ("2", h):
        shrink, expand = f"a{suffix}", f"b{suffix}"
        if a[shrink]:
            yield _Matmul(2 * rows * math.prod(a[shrink][-2:]), source, shrink)
        if a[expand]:
            yield _Matmul(2 * rows * math.prod(a[expand][-2:]), source | {shrink}, expand)


def _logits(a: Arguments) -> Iterator[_Matmul]:
    for name in "router_weight", "shared_gate":
        if a[name]:
            yield _Matmul(2 * a["x"][0] * math.prod(a[name]), frozenset({"x"}), name)


def _block(a: Arguments) -> Iterator[_Matmul]:
    yield from (*_logits(a), *_layer(a))
    if a["shared_w1"]:
        own = {name: a[f"shared_{name}"] for name in ("w1", "format1", "layout")}
        yield from _layer(a | own | {"top_k": a["shared_w1"][0]})


def _grouped_matmul(a: Arguments) -> Iterator[_Matmul]:
    yield _Matmul(2 * a["lhs"][0] * math.prod(a["rhs"][1:]), frozenset({"lhs"}), "rhs")


def _grouped_outer(a: Arguments) -> Iterator[_Matmul]:
    yield _Matmul(2 * math.prod(a["lhs"]) * a["rhs"][1], frozenset({"lhs"}), "rhs")


def _register(op: Op, matmuls: Callable[[Arguments], Iterator[_Matmul]]) -> None:
    def named(args: tuple[Any, ...]) -> Arguments:
        return defaultdict(lambda: None, zip((*op.tensors, *op.options), args, strict=True))

    def forward(*args: Any, out_shape: Any) -> int:
        return sum(matmul.flops for matmul in matmuls(named(args)))

    def backward(cotangent: Any, residuals: Any, wanted: list[bool], *args: Any, **_: Any) -> int:
        names = {name for name, want in zip(op.tensors, wanted, strict=True) if want}
        return sum(matmul.backward_flops(names) for matmul in matmuls(named(args)))

    register_flop_formula(getattr(torch.ops.jmoe, f"_{op.name}"))(forward)
    if op.differentiable:
        register_flop_formula(getattr(torch.ops.jmoe, f"_{op.name}_saving"))(forward)
        register_flop_formula(getattr(torch.ops.jmoe, f"_{op.name}_backward"))(backward)


for _op in OPS.values():
    if "w1" in _op.tensors:
        _register(_op, _block if "router_weight" in _op.tensors else _layer)
_register(OPS["router_logits"], _logits)
_register(OPS["grouped_matmul"], _grouped_matmul)
_register(OPS["grouped_matmul_float32"], _grouped_matmul)
_register(OPS["grouped_outer"], _grouped_outer)
