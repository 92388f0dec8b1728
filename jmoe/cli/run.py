"""Run one layer, check its output and time it.

Without --model the layer and its input are seeded. With it, transformers records the layer's input
on real text, and its experts and routing are compared too.
"""

import argparse
import dataclasses
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmoe.backends import BACKENDS
from jmoe.checkpoint import Layer, load_layer, read_config
from jmoe.checkpoint.files import Checkpoint
from jmoe.checks import DTYPES
from jmoe.cli import network, recording
from jmoe.cli.common import (
    FP8_TOLERANCE,
    TOLERANCES,
    add_format,
    check_format,
    positive,
    print_fields,
)
from jmoe.cli.recording import Recording, relative_error
from jmoe.experts import Experts, in_out, scheme_of, w1_arrays
from jmoe.quant.weight import QuantizedWeight
from jmoe.routing import Router
from jmoe.tuning.api import explain

BUILT_IN = (16, 4, 512, 256)  # E, K, D, F


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="ID", help="a checkpoint's folder or Hugging Face id")
    add("--revision", metavar="REV", help="a branch, tag or commit on the hub")
    add("--layer", metavar="N", type=int, help="which of the model's layers (default: first MoE)")
    add("--text", metavar="FILE", type=Path, help="text to run the model on, instead of a sample")
    add("--tokens", type=positive, default=256, help="how many to run, at most (default: 256)")
    add("--dtype", choices=DTYPES, help="default: the checkpoint's, or bfloat16")
    add_format(add)
    add("--backend", choices=BACKENDS, help="default: pallas where it can run, else xla")


def run(args: argparse.Namespace) -> int:
    if args.model is None and (args.layer is not None or args.text or args.revision):
        raise ValueError(
            "--revision, --layer and --text belong to a real model. Name one with --model."
        )
    check_format(args)
    text = recording.TEXT if args.text is None else _read_text(args.text)
    index, loaded = _load(args)
    layer = _quantised(loaded, args) if args.format else loaded
    dtype, width = _dtype(layer), layer.router_weight.shape[1]
    expert_width, _ = in_out(layer.experts.w2, layer.experts.layout)
    name = "built-in" if args.model is None else f"{index} of {args.model}"
    sizes = f"E={len(layer.router_weight)}, K={layer.router.top_k}, D={width}, F={expert_width}"
    print_fields({"layer": f"{name} ({', '.join([sizes, dtype, *_formats(layer)])})"})

    recorded = None
    if (reason := _why_seeded(args, index, loaded)) is not None:
        ids = (
            None
            if layer.token_experts is None
            else jnp.arange(args.tokens) % len(layer.token_experts)
        )
        x = _normal(3, args.tokens, width).astype(dtype)
        print_fields({"input": f"{len(x)} seeded tokens{reason}"})
    else:
        print("Recording the layer's input with transformers...", file=sys.stderr)
        token_ids, source = _token_ids(args, text)
        recorded = recording.record(args.model, index, token_ids, dtype, revision=args.revision)
        x, ids = recorded.x, recorded.token_ids
        print_fields({"input": f"{len(x)} {source}"})

    passed = _run_layer(layer, x, ids, args.backend)
    if args.format:
        loss = relative_error(recording.oracle(layer, x, ids), recording.oracle(loaded, x, ids))
        print_fields({"rounding": f"{loss:.1e} from the weights' rounding to {args.format}"})
    if recorded is not None:
        passed &= _compare(loaded, recorded, args.backend)
    return 0 if passed else 1


def _load(args: argparse.Namespace) -> tuple[int, Layer]:
    """The layer's number, and the layer with its plain arrays in one dtype."""
    if args.model is None:
        index, layer, dtype = 0, _built_in_layer(), "bfloat16"
    else:
        config = read_config(args.model, revision=args.revision)
        index = config.moe_layers[0] if args.layer is None else args.layer
        layer = load_layer(args.model, index, revision=args.revision)
        dtype = getattr(layer.experts.w2, "dtype", config.dtype).name

    def is_kept(node: object) -> bool:
        """A rounded scale would change the weights, and a rounded selection bias the choice."""
        return isinstance(node, QuantizedWeight | Router)

    def cast(node: Any) -> Any:
        kept = is_kept(node) or not jnp.issubdtype(node.dtype, jnp.floating)
        return node if kept else node.astype(args.dtype or dtype)

    return index, jax.tree.map(cast, layer, is_leaf=is_kept)


def _quantised(layer: Layer, args: argparse.Namespace) -> Layer:
    if scheme := scheme_of(layer.experts.w2):
        raise ValueError(f"{args.model} is already in {scheme.format}. Leave --format out.")
    return dataclasses.replace(layer, experts=layer.experts.quantize(args.format, group=args.group))


def _dtype(layer: Layer) -> str:
    return layer.router_weight.dtype.name


def _formats(layer: Layer) -> list[str]:
    groups = filter(None, (layer.experts, layer.shared))
    weights = (weight for experts in groups for weight in (*w1_arrays(experts), experts.w2))
    return sorted({weight.format for weight in weights if isinstance(weight, QuantizedWeight)})


def _why_seeded(args: argparse.Namespace, index: int, layer: Layer) -> str | None:
    """None if the input can be recorded."""
    if args.model is None:
        return ""
    if missing := [n for n in ("torch", "transformers") if not importlib.util.find_spec(n)]:
        reason = f"real text needs: pip install {' '.join(missing)}"
    elif _formats(layer):
        reason = "real text needs a checkpoint that is not quantised"
    elif obstacle := network.obstacle(Checkpoint(args.model, revision=args.revision), index):
        reason = obstacle
    else:
        return None
    if args.text is not None:
        raise ValueError(f"--text cannot be used: {reason}.")
    return f" ({reason})"


def _token_ids(args: argparse.Namespace, text: str) -> tuple[list[int], str]:
    """The ids to run, and what they are."""
    try:
        token_ids = network.tokenize(args.model, text, args.revision)
    except ValueError as error:
        if args.text is not None:
            raise
        token_ids = network.seeded_ids(args.model, args.tokens, args.revision)
        print(error, file=sys.stderr)
        return token_ids, "seeded token ids (no usable tokenizer)"
    return token_ids[: args.tokens], f"tokens of {args.text or 'the Gettysburg Address'}"


def _run_layer(layer: Layer, x: Array, token_ids: Array | None, backend: str | None) -> bool:
    call = jax.jit(lambda layer, x: layer(x, token_ids=token_ids, backend=backend))
    choice = explain(call, layer, x)[0]
    print_fields({"device": choice.problem.device.name, "backend": choice.backend})
    print_fields({"tactic": f"{choice.tactic} ({choice.source})"})
    first = _seconds(lambda: call(layer, x))
    repeats = min(100, max(1, int(0.5 / _seconds(lambda: call(layer, x)))))
    typical = statistics.median(_seconds(lambda: call(layer, x)) for _ in range(repeats))
    print_fields(
        {"time": f"{typical * 1e3:.3f} ms with dispatch; the first call took {first:.1f} s"}
    )
    fp8 = any(format.startswith("fp8") for format in _formats(layer))
    bound = FP8_TOLERANCE if fp8 else TOLERANCES[x.dtype.name]
    error = relative_error(call(layer, x), recording.oracle(layer, x, token_ids))
    return _verdict("error", error, bound, "the float32 oracle")


def _compare(layer: Layer, recorded: Recording, backend: str | None) -> bool:
    x, result = recorded.x, recording.compare(layer, recorded, backend)
    bound = TOLERANCES[x.dtype.name]
    passed = _verdict("experts", result.output_error, bound, "transformers' experts on its routing")
    passed &= _verdict("weights", result.weight_error, bound, "transformers' routing weights")
    same = len(x) - result.near_ties - result.misrouted
    summary = f"{same} tokens as in transformers, {result.near_ties} near-ties"
    outcome = f", {result.misrouted} others: FAILED" if result.misrouted else ": ok"
    print_fields({"routing": summary + outcome})
    return passed and not result.misrouted


def _verdict(name: str, error: float, bound: float, against: str) -> bool:
    outcome = "ok" if error < bound else "FAILED"
    print_fields({name: f"{error:.1e} against {against} (bound {bound:.0e}): {outcome}"})
    return error < bound


def _seconds(call: Callable[[], Array]) -> float:
    start = time.perf_counter()
    call().block_until_ready()
    return time.perf_counter() - start


def _normal(seed: int, *shape: int, scale: float = 1) -> Array:
    values = scale * np.random.default_rng(seed).standard_normal(shape, np.float32)
    return jnp.asarray(values.astype(jnp.bfloat16))


def _built_in_layer() -> Layer:
    experts, top_k, width, expert_width = BUILT_IN
    w1 = _normal(1, experts, 2 * expert_width, width, scale=width**-0.5)
    w2 = _normal(2, experts, width, expert_width, scale=expert_width**-0.5)
    return Layer(
        router_weight=_normal(0, experts, width, scale=width**-0.5),
        router=Router(top_k),
        experts=Experts(w1, w2, layout="out_in"),
    )


def _read_text(path: Path) -> str:
    utf16 = path.read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff")
    try:
        text = path.read_text("utf-16" if utf16 else "utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if not text.strip():
        raise ValueError(f"{path} holds no text.")
    return text.strip()
