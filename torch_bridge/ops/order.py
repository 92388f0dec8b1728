"""Reordering 4-bit codes in torch's own memory, as `jmoe.Experts.prepare` does in JAX's."""

import torch
from torch import Tensor

from torch_bridge.ops.layer import Weight


def can_prepare(format: str, values: Tensor) -> bool:
    from jmoe.quant.weight import FORMATS, can_prepare

    return can_prepare(format, values.shape[-1] * FORMATS[format].packing)


def prepare_in_place(values: Tensor, format: str) -> None:
    """Reorders a checkpoint's bytes [E, ...], an expert at a time to save memory."""
    from jmoe.quant import prepared

    table = torch.from_numpy(prepared.word_table(format)).to(values.device)
    for matrix in values.detach():
        matrix.copy_(prepared.reordered(matrix, table))


def restored(weight: Weight) -> Weight:
    """The weight with a checkpoint's order of codes."""
    from jmoe.quant import prepared

    if not weight.prepared:
        return weight
    assert weight.format is not None
    table = torch.from_numpy(prepared.code_table(weight.format)).to(weight.values.device)
    values = torch.stack([prepared.restored(matrix, table) for matrix in weight.values])
    return weight._replace(values=values, prepared=False)
