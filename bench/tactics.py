"""Tunes jmoe for the benchmark's cells through its own API, in a process that then ends."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import torch
from jax import Array

import jmoe
from bench.models import Model
from torch_bridge.tuning import measuring


def trace_cell(model: Model, tokens: int, train: bool) -> None:
    """Makes the calls that the bridge will make, on shapes alone."""

    def stored(w: Array) -> Array | jmoe.QuantizedWeight:
        if model.format == "bf16":
            return w
        return jmoe.quantize(w, model.format, group=model.group, layout="out_in")

    def total(x: Array, logits: Array, w1: Array, w2: Array) -> Array:
        experts = jmoe.Experts(stored(w1), stored(w2), layout="out_in")
        return jmoe.fused_moe(x, logits, experts, jmoe.Router(model.top_k)).sum()

    jax.eval_shape(
        jax.grad(total, argnums=(0, 1, 2, 3)) if train else total,
        jax.ShapeDtypeStruct((tokens, model.width), jnp.bfloat16),
        jax.ShapeDtypeStruct((tokens, model.experts), jnp.float32),
        *(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in model.shapes),
    )


class Tuning:
    def __init__(self, token_counts: Sequence[int], train: bool, table: Path) -> None:
        self.token_counts, self.train, self.table = token_counts, train, table

    def tune(self, models: Sequence[Model]) -> None:
        """Adds to the table the cells that it lacks."""
        cells = [
            partial(trace_cell, model, tokens, self.train)
            for model in models
            for tokens in self.token_counts
        ]
        with measuring(torch.device("cuda", 0)):
            with jmoe.autotune(False, cache=self.table):
                cells = [c for c in cells if any(it.source != "table" for it in jmoe.explain(c))]
            if cells:
                jmoe.tune(lambda: [cell() for cell in cells]).save(self.table)
