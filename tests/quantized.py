"""Seeded weights in every variant of every format, and adapters, made without jmoe's encoders."""

import dataclasses

import ml_dtypes
import numpy as np

import jmoe
from jmoe import arguments
from jmoe.experts import in_out
from jmoe.operands import RouteOperands
from tests.layers import normal

E4M3 = ml_dtypes.float8_e4m3fn
FORMATS = ("fp8_tensor", "fp8_channel", "fp8_block", "int8", "int4", "mxfp4", "nvfp4")

# The options of `random_weight`. `halves` applies only to a w1 that has them.
VARIANTS = {
    "fp8_tensor": {"format": "fp8_tensor"},
    "fp8_tensor-halves-static": {"format": "fp8_tensor", "halves": True, "static": True},
    "fp8_channel": {"format": "fp8_channel"},
    "fp8_block": {"format": "fp8_block"},
    "fp8_block-halves-static": {"format": "fp8_block", "halves": True, "static": True},
    "int8-signed": {"format": "int8", "signed": True},
    "int8-zeros": {"format": "int8", "zeros": True},
    "int8-128": {"format": "int8", "group": 128, "scale_dtype": "float16"},
    "int8-32-zeros": {"format": "int8", "group": 32, "zeros": True},
    "int4": {"format": "int4"},
    "int4-16": {"format": "int4", "group": 16},
    "int4-256": {"format": "int4", "group": 256},
    "int4-32": {"format": "int4", "group": 32, "scale_dtype": "bfloat16"},
    "int4-64-zeros": {"format": "int4", "group": 64, "zeros": True, "scale_dtype": "float16"},
    "int4-128-zeros": {"format": "int4", "group": 128, "zeros": True},
    "mxfp4": {"format": "mxfp4"},
    "nvfp4": {"format": "nvfp4"},
    "nvfp4-halves": {"format": "nvfp4", "halves": True},
}
# These are kept apart, because seeded draws pick among the variants above by position.
SMALL_BLOCKS = {
    "fp8_block-64": {"format": "fp8_block", "group": 64},
    "fp8_block-64-halves-static": {
        "format": "fp8_block",
        "group": 64,
        "halves": True,
        "static": True,
    },
    "fp8_block-32": {"format": "fp8_block", "group": 32},
    "fp8_block-32-halves": {"format": "fp8_block", "group": 32, "halves": True},
}
W4A8 = {
    "int4-w4a8": {"format": "int4", "activations": "fp8"},
    "int4-128-w4a8": {"format": "int4", "group": 128, "activations": "fp8"},
    "int4-256-w4a8": {"format": "int4", "group": 256, "activations": "fp8"},
    "int4-32-zeros-w4a8": {"format": "int4", "group": 32, "zeros": True, "activations": "fp8"},
    "mxfp4-w4a8": {"format": "mxfp4", "activations": "fp8"},
}
EVERY_VARIANT = VARIANTS | SMALL_BLOCKS | W4A8


def random_weight(
    shape,
    format,
    *,
    group=None,
    zeros=False,
    signed=False,
    halves=False,
    static=False,
    scale_dtype="float32",
    activations=None,
    seed=0,
):
    """[E, out, in] with a deviation near in^-0.5. Scales differ enough to show a misplaced one."""
    rng, (count, outputs, inputs) = np.random.default_rng(seed), shape
    halved = (count, 2) if halves else (count,)

    def runs(length, group):
        return -(-length // group)

    def scales(shape, spread_of_codes, dtype="float32"):
        return (2 ** rng.uniform(-1, 1, shape) * inputs**-0.5 / spread_of_codes).astype(dtype)

    def any_bytes(*shape):
        return rng.integers(256, size=shape, dtype=np.uint8)

    if format.startswith("fp8"):
        block = group or 128
        down = 2 * runs(outputs // 2, block) if halves else runs(outputs, block)
        shapes = {"fp8_tensor": halved, "fp8_channel": (count, outputs)}
        return jmoe.QuantizedWeight(
            format,
            normal(rng, shape, E4M3, 64),
            scales(shapes.get(format, (count, down, runs(inputs, block))), 64),
            input_scale=np.float32([0.1]) if static else None,
            halves=halves if format == "fp8_block" else None,
        )
    packing = 1 if format == "int8" else 2
    values = any_bytes(count, outputs, inputs // packing)
    if format == "mxfp4":
        exponents = np.log2(scales((count, outputs, runs(inputs, 32)), 3)).round()
        exponents = (exponents + 127).astype(np.uint8)
        return jmoe.QuantizedWeight(format, values, exponents, activations=activations)
    if format == "nvfp4":
        blocks = rng.uniform(64, 256, (count, outputs, runs(inputs, 16))).astype(E4M3)
        return jmoe.QuantizedWeight(format, values, blocks, global_scale=scales(halved, 3 * 160))
    groups = (runs(inputs, group),) if group else ()
    points = any_bytes(count, runs(outputs, packing), *groups) if zeros else None
    if zeros and format == "int8":  # Far from the middle, every weight of a row has one sign.
        points = points // 8 + 112
    elif zeros:
        points = (points & 0x33) + 0x66
    return jmoe.QuantizedWeight(
        format,
        values.view(np.int8) if signed else values,
        scales((count, outputs, *groups), 74 if format == "int8" else 4.6, scale_dtype),
        zeros=points,
        activations=activations,
    )


def width_for(variant, least):
    """The first width from `least` on at which a variant's rows are whole 16 bytes."""
    multiple = 8 if variant is None else 16 if "8" in EVERY_VARIANT[variant]["format"] else 32
    return least + -least % multiple


def with_variants(case, w1, w2):
    """`case` with new weights in the variants that are named. None leaves a weight plain."""
    experts = case.experts
    count, (hidden, model) = len(experts.w2), in_out(experts.w2, experts.layout)

    def weight(name, outputs, inputs, seed, has_halves=False):
        options = EVERY_VARIANT[name] | ({} if has_halves else {"halves": False})
        return random_weight((count, outputs, inputs), seed=seed, **options)

    if w1 and isinstance(experts.w1, tuple):
        case = case.with_weights(w1=tuple(weight(w1, hidden, model, seed) for seed in (1, 2)))
    elif w1:
        outputs = hidden * (2 if experts.gate else 1)
        case = case.with_weights(
            w1=weight(w1, outputs, model, 1, experts.gate in ("first", "last"))
        )
    return case.with_weights(w2=weight(w2, model, hidden, 3)) if w2 else case


def with_adapters(case, adapter_ids, *, count=3, ranks=(4, 3), pairs=(), shared=(), dtype=None):
    """Adapters as large as the weights. `pairs` and `shared` name fields of `LoRA`."""
    rng, experts = np.random.default_rng(2), case.experts
    hidden, model = in_out(experts.w2, experts.layout)

    def factor(name, outputs, inputs):
        if not inputs * outputs:
            return None
        lead = (count, 1 if name in shared else experts.w2.shape[0])
        if name == "b1" and name in pairs:
            outputs //= 2
        shape, scale = (*lead, outputs, inputs), 0.8 * inputs**-0.5
        arrays = tuple(normal(rng, shape, dtype or case.x.dtype, scale) for _ in range(2))
        return arrays if name in pairs else arrays[0]

    lora = jmoe.LoRA(
        factor("a1", ranks[0], model),
        factor("b1", hidden * (2 if experts.gate else 1), ranks[0]),
        factor("a2", ranks[1], hidden),
        factor("b2", model, ranks[1]),
    )
    return case._replace(lora=lora, adapter_ids=adapter_ids)


def problem_of(case, **changes):
    routing = case.routing or RouteOperands(case.logits, case.router)
    operands = arguments.layer_operands(
        case.x, routing, case.experts, case.expert_map, case.lora, case.adapter_ids
    )
    return dataclasses.replace(operands.problem(), **changes)
