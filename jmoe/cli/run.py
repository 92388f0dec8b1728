"""Run one layer, check its output and time it.

Without --model the layer and its input are seeded. With it, transformers records the layer's input
on real text, and its experts and routing are compared too.
"""

import argparse
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmoe import reference
from jmoe.backends import BACKENDS
from jmoe.checkpoint import Layer, load_layer
from jmoe.cli import recording
from jmoe.cli.common import positive, print_fields
from jmoe.cli.recording import TOLERANCES, Recording, relative_error
from jmoe.experts import DTYPES, Experts
from jmoe.routing import Router
from jmoe.tuning.api import explain

BUILT_IN = (16, 4, 512, 256)  # E, K, D, F


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="ID", help="a checkpoint's folder or Hugging Face id")
    add("--layer", metavar="N", type=int, help="which of the model's layers (default: 0)")
    add("--text", metavar="FILE", type=Path, help="text to run the model on, instead of a sample")
    add("--tokens", type=positive, default=256, help="how many to run, at most (default: 256)")
    add("--dtype", choices=DTYPES, help="default: the checkpoint's, or bfloat16")
    add("--backend", choices=BACKENDS, help="default: pallas where it can run, else xla")


def run(args: argparse.Namespace) -> int:
    if args.model is None and (args.layer is not None or args.text is not None):
        raise ValueError("--layer and --text belong to a real model. Name one with --model.")
    text = recording.TEXT if args.text is None else _read_text(args.text)
    index = args.layer or 0
    layer = _built_in_layer() if args.model is None else load_layer(args.model, index)
    dtype = args.dtype or layer.experts.w2.dtype.name  # type: ignore[union-attr]
    layer = jax.tree.map(lambda array: array.astype(dtype), layer)
    experts, width, expert_width = layer.experts.w2.shape
    name = "built-in" if args.model is None else f"{index} of {args.model}"
    sizes = f"E={experts}, K={layer.router.top_k}, D={width}, F={expert_width}, {dtype}"
    print_fields({"layer": f"{name} ({sizes})"})

    recorded = None
    missing = [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]
    if args.model is None or missing:
        x = _normal(3, args.tokens, width).astype(dtype)
        reason = f" (real text needs: pip install {' '.join(missing)})" if args.model else ""
        print_fields({"input": f"{len(x)} seeded tokens{reason}"})
    else:
        print("Recording the layer's input with transformers...", file=sys.stderr)
        recorded = recording.record(args.model, index, text, args.tokens, dtype)
        x = recorded.x
        print_fields({"input": f"{len(x)} tokens of {args.text or 'the Gettysburg Address'}"})

    passed = _run_layer(layer, x, args.backend)
    if recorded is not None:
        passed &= _compare(layer, recorded, args.backend)
    return 0 if passed else 1


def _run_layer(layer: Layer, x: Array, backend: str | None) -> bool:
    call = jax.jit(lambda layer, x: layer(x, backend=backend))
    choice = explain(call, layer, x)[0]
    print_fields({"device": choice.problem.device.kind, "backend": choice.backend})
    print_fields({"tactic": f"{choice.tactic} ({choice.source})"})
    first = _seconds(lambda: call(layer, x))
    repeats = min(100, max(1, int(0.5 / _seconds(lambda: call(layer, x)))))
    typical = statistics.median(_seconds(lambda: call(layer, x)) for _ in range(repeats))
    print_fields(
        {"time": f"{typical * 1e3:.3f} ms with dispatch; the first call took {first:.1f} s"}
    )
    expected = jax.jit(reference.fused_moe)(x, layer.logits(x), layer.experts, layer.router)
    return _verdict("error", relative_error(call(layer, x), expected), x, "the float32 oracle")


def _compare(layer: Layer, recorded: Recording, backend: str | None) -> bool:
    x, result = recorded.x, recording.compare(layer, recorded, backend)
    passed = _verdict("experts", result.output_error, x, "transformers' experts on its routing")
    passed &= _verdict("weights", result.weight_error, x, "transformers' routing weights")
    same = len(x) - result.near_ties - result.misrouted
    summary = f"{same} tokens as in transformers, {result.near_ties} near-ties"
    outcome = f", {result.misrouted} others: FAILED" if result.misrouted else ": ok"
    print_fields({"routing": summary + outcome})
    return passed and not result.misrouted


def _verdict(name: str, error: float, x: Array, against: str) -> bool:
    bound = TOLERANCES[x.dtype.name]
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
