"""`load_lora`: several PEFT adapters, stacked for one batch."""

import os
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jmoe.checkpoint.layer import check_layer_number, some_of
from jmoe.checkpoint.peft import Adapter, Factors
from jmoe.checks import DTYPES, check_choice, check_type
from jmoe.experts import Experts
from jmoe.lora import LoRA

Folder = str | os.PathLike[str]


def load_lora(
    folders: Folder | Sequence[Folder],
    layer: int,
    *,
    experts: Experts,
    dtype: DTypeLike | None = None,
    routed_only: bool = False,
) -> LoRA:
    """Reads what PEFT's LoRA adapters add to the routed experts of block number `layer`.

    Args:
        folders: Each adapter's folder or hub id. Its place here is its id in `adapter_ids`.
        layer: Counted from 0, dense layers included.
        experts: All the layer's experts. Only their shapes and options are read.
        dtype: By default that of plain experts, and bfloat16 for quantised ones.
        routed_only: Whether to skip, and not refuse, an adapted router or shared expert.
    """
    check_layer_number(layer)
    check_type("experts", experts, Experts)
    dtype = jnp.dtype(getattr(experts.w2, "dtype", "bfloat16") if dtype is None else dtype)
    check_choice("dtype", dtype.name, DTYPES)
    folders = [folders] if isinstance(folders, str | os.PathLike) else list(folders)
    if not folders:
        raise ValueError("folders must name at least one adapter.")
    adapters = [Adapter(folder, experts) for folder in folders]
    read = [adapter.read(layer, routed_only) for adapter in adapters]
    if not any(read):
        layers = sorted(set().union(*(adapter.layers for adapter in adapters)))
        raise ValueError(
            f"The experts of layer {layer} are not adapted by {', '.join(map(str, folders))}. "
            + (f"Those of layers {some_of(layers)} are." if layers else "Nor are any others.")
        )

    def stack(part: str) -> tuple[Array | None, Array | None]:
        return _stack([factors.get(part) for factors in read], dtype)

    # transformers puts the gate first, so experts that have it last need the two apart.
    if experts.gate != "last" and not any(f.keys() & {"gate", "up"} for f in read):
        return LoRA(*stack("w1"), *stack("w2"))
    read = [_apart(factors, experts.gate) for factors in read]
    gate, up = stack("gate"), stack("up")
    a1, b1 = (_pair(*halves) for halves in zip(gate, up, strict=True))
    return LoRA(a1, b1, *stack("w2"))


def _apart(factors: dict[str, Factors], gate: str | None) -> dict[str, Factors]:
    if "w1" not in factors:
        return factors
    a, b = factors["w1"]
    gates, ups = (b[:, 0::2], b[:, 1::2]) if gate == "interleaved" else np.split(b, 2, axis=1)
    return factors | {"gate": Factors(a, gates), "up": Factors(a, ups)}


def _stack(adapters: list[Factors | None], dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """Zeros fill the place of a lower rank, and of an adapter that leaves the projection alone."""
    given = [factors for factors in adapters if factors]
    if not given:
        return None, None
    a, b = (
        np.zeros((len(adapters), *np.max([array.shape for array in arrays], axis=0)), dtype)
        for arrays in zip(*given, strict=True)
    )
    for slot, factors in enumerate(adapters):
        if factors:
            rank = factors.a.shape[1]
            a[slot, :, :rank], b[slot, :, :, :rank] = factors
    return jnp.asarray(a), jnp.asarray(b)


def _pair(gate: Any, up: Any) -> Any:
    if gate is None and up is None:
        return None
    return jnp.zeros_like(up) if gate is None else gate, jnp.zeros_like(gate) if up is None else up
