"""Tune a model's MoE layer for every batch size, and save the table.

Name a model, or give the whole model's sizes. --tp and --ep then cut the layer as a server does.
Each bucket is saved as it finishes, and one that the file already holds is not tuned again.
"""

import argparse
import dataclasses
import functools
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from jmoe import activations
from jmoe.api import fused_moe
from jmoe.checkpoint import read_config
from jmoe.cli.common import positive
from jmoe.cli.show import print_entries
from jmoe.experts import DTYPES, GATES, LAYOUTS, Experts, weight_shape
from jmoe.routing import Router
from jmoe.tuning import buckets, folders
from jmoe.tuning.api import find_tasks
from jmoe.tuning.key import key_of
from jmoe.tuning.resolve import served_by
from jmoe.tuning.search import Task, search
from jmoe.tuning.table import Table

FILE_NAME = "jmoe-tactics.json"
_SIZES = ("experts", "top_k", "model_width", "expert_width")


@dataclasses.dataclass(frozen=True)
class _Layer:
    """Each field is an option, and is otherwise read from the model's configuration."""

    experts: int
    top_k: int
    model_width: int
    expert_width: int
    dtype: Any = "bfloat16"
    activation: str = "silu"
    gate: str | None = "first"
    biases: bool = False
    weight_on_input: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the layer (options override the model's values)").add_argument
    add("--model", metavar="ID", help="a checkpoint's folder or Hugging Face id")
    for name, letter in zip(_SIZES, "EKDF", strict=True):
        add(_option(name), metavar=letter, type=positive)
    add("--dtype", choices=DTYPES, help="default: bfloat16")
    add("--activation", choices=activations.NAMES, help="default: silu")
    add("--gate", choices=[*(gate or "none" for gate in GATES), "pair"], help="default: first")
    add("--biases", action="store_true", default=None, help="both projections have a bias")
    add("--weight-on-input", action="store_true", default=None, help="as in Llama-4")
    add("--layout", choices=LAYOUTS, default="out_in", help="default: out_in, as in checkpoints")

    add = parser.add_argument_group("how it is run").add_argument
    add("--tp", metavar="N", type=positive, default=1, help="GPUs that share each expert's width")
    add("--ep", metavar="N", type=positive, default=1, help="GPUs that share out the experts")
    add("--max-tokens", metavar="T", type=positive, default=8192, help="default: 8192")
    add("--min-tokens", metavar="T", type=positive, default=1, help="default: 1")
    add("--backward", action="store_true", help="tune the backward pass too")
    add("--backend", choices=("pallas", "xla"), help="default: pallas where it can run, else xla")

    add = parser.add_argument_group("the table").add_argument
    place = f"default: {FILE_NAME} in ${folders.VARIABLE}, or else here"
    add("--output", "-o", metavar="FILE", type=Path, help=place)
    add("--retune", action="store_true", help="also tune the buckets that the file holds")


def run(args: argparse.Namespace) -> int:
    if args.min_tokens > args.max_tokens:
        raise ValueError(f"--min-tokens {args.min_tokens} is above --max-tokens {args.max_tokens}.")
    tasks = _tasks(_layer(args), args)
    path = (args.output or (folders.user_folder() or Path()) / FILE_NAME).expanduser()
    Table().save(path)  # Fails now, not minutes from now, if the file cannot take the results.
    held = Table() if args.retune else Table.load(path)
    missing = [task for task in tasks if not served_by(held, task.problem, task.backend)]

    done = 0
    try:
        for entry in tqdm(search(missing), "tuning", len(missing), unit="bucket", leave=False):
            if entry:
                Table([entry]).save(path)
                done += 1
    except KeyboardInterrupt:
        print(
            f"Interrupted. {path} has {done} new entries; run again for the rest.", file=sys.stderr
        )
        raise
    keys = [key_of(task.problem, task.backend.name) for task in tasks]
    print_entries(entry for entry in Table.load(path) if entry["key"] in keys)
    print(f"{path}: {done} tuned, {len(tasks) - len(missing)} already there", end="")
    print(f", {len(missing) - done} failed" if done < len(missing) else "")
    return int(done < len(missing))


def _layer(args: argparse.Namespace) -> _Layer:
    names = [field.name for field in dataclasses.fields(_Layer)]
    values = {}
    if args.model is not None:
        config = read_config(args.model)
        values = {name: getattr(config, name) for name in names}
    values |= {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if absent := [_option(name) for name in _SIZES if name not in values]:
        raise ValueError(f"Name a --model, or give its sizes. Missing: {', '.join(absent)}.")
    if values.get("gate") == "none":
        values["gate"] = None
    return _Layer(**values)


def _tasks(layer: _Layer, args: argparse.Namespace) -> list[Task]:
    """Traces the call that each rank makes, so that the keys are those of a real one."""
    if layer.expert_width % args.tp:
        raise ValueError(f"--tp {args.tp} must divide the expert width, {layer.expert_width}.")
    if args.ep > layer.experts:
        raise ValueError(f"--ep {args.ep} is more than the {layer.experts} experts.")
    token_counts = buckets(args.max_tokens, args.min_tokens)

    def array(*shape: int, dtype: Any = layer.dtype) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    def total(x: Any, experts: Experts, logits: Any, expert_map: Any) -> Any:
        router = Router(layer.top_k)
        out = fused_moe(x, logits, experts, router, expert_map=expert_map, backend=args.backend)
        return out.sum()

    tasks = []
    # Where the experts do not divide evenly, some ranks hold one more than others.
    for held in sorted({layer.experts // args.ep, -(-layer.experts // args.ep)}):
        arguments = (
            array(token_counts[0], layer.model_width),
            _experts(dataclasses.replace(layer, experts=held), args.tp, args.layout),
            array(token_counts[0], layer.experts, dtype=jnp.float32),
            array(layer.experts, dtype=jnp.int32) if args.ep > 1 else None,
        )
        tasks += find_tasks(jax.grad(total) if args.backward else total, arguments, token_counts)
    return tasks


def _experts(layer: _Layer, tp: int, layout: str) -> Experts:
    array: Any = functools.partial(jax.ShapeDtypeStruct, dtype=layer.dtype)
    count, model, hidden = layer.experts, layer.model_width, layer.expert_width // tp
    outputs, pair = hidden * (2 if layer.gate else 1), layer.gate == "pair"
    w1 = array(weight_shape(count, model, hidden if pair else outputs, layout))
    return Experts(
        (w1, w1) if pair else w1,
        array(weight_shape(count, hidden, model, layout)),
        bias1=array((count, outputs)) if layer.biases else None,
        bias2=array((count, model)) if layer.biases else None,
        activation=layer.activation,
        gate="first" if pair else layer.gate,
        layout=layout,
        weight_on_input=layer.weight_on_input,
    )


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")
