"""Tunes jmoe for the benchmark's cells through its own API, in a process that then ends."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

import jmoe
from bench.models import Task
from torch_bridge.runtime.tuning import measuring


def trace_cell(task: Task) -> None:
    """Makes the calls that the bridge will make, on shapes alone."""
    model, tokens, train = task

    def stored(w: Array) -> Array | jmoe.QuantizedWeight:
        if model.format == "bf16":
            return w
        return jmoe.quantize(w, model.format, group=model.group, layout="out_in")

    def total(x: Array, logits: Array, w1: Array, w2: Array) -> Array:
        experts = jmoe.Experts(stored(w1), stored(w2), layout="out_in").prepare()
        options: dict[str, Any] = {}
        if model.shards > 1:
            options["expert_map"] = jnp.zeros(model.experts, jnp.int32)
        if model.adapters:
            gate_a, up_a, gate_b, up_b, a2, b2 = (
                jnp.zeros(shape, x.dtype) for shape in model.adapter_shapes
            )
            options["lora"] = jmoe.LoRA((gate_a, up_a), (gate_b, up_b), a2, b2)
            options["adapter_ids"] = jnp.zeros(tokens, jnp.int32)
        return jmoe.fused_moe(x, logits, experts, jmoe.Router(model.top_k), **options).sum()

    jax.eval_shape(
        jax.grad(total, argnums=range(4 if model.format == "bf16" else 2)) if train else total,
        jax.ShapeDtypeStruct((tokens, model.width), jnp.bfloat16),
        jax.ShapeDtypeStruct((tokens, model.experts), jnp.float32),
        *(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in model.shapes),
    )


class Tuning:
    def __init__(self, table: Path) -> None:
        self.table = table

    def tune(self, tasks: Sequence[Task]) -> None:
        """Adds to the table the tasks that it lacks, and the same without their adapters."""
        plain = [task._replace(model=task.model._replace(adapters=0)) for task in tasks]
        cells = [partial(trace_cell, task) for task in dict.fromkeys([*tasks, *plain])]
        with measuring(torch.device("cuda", 0)):
            with jmoe.autotune(False, cache=self.table):
                cells = [c for c in cells if any(it.source != "table" for it in jmoe.explain(c))]
            if cells:
                jmoe.tune(lambda: [cell() for cell in cells]).save(self.table)
