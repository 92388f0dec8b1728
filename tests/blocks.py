"""Seeded `Layer`s with shared experts, and their output by the oracle's parts."""

import dataclasses

import jax
import numpy as np

import jmoe
from tests.layers import make_case, normal, on_cpu, tolerance_of
from tests.quantized import with_variants

SAME = object()


def make_block(
    tokens, variant=None, *, shared=SAME, slices=1, experts=1, gated=True, hidden=128, **options
):
    """A layer, its input and its bound. `shared` is the variant of its `experts` shared experts."""
    options = {"count": 3, "layout": "out_in", "hidden": hidden} | options
    case = with_variants(make_case(tokens, **options), variant, variant)
    options |= {"count": experts, "hidden": int(slices * hidden), "weight_on_input": False}
    variant = variant if shared is SAME else shared
    wide = with_variants(make_case(1, seed=1, **options), variant, variant)
    count, model = case.logits.shape[-1], case.x.shape[-1]
    rows = normal(np.random.default_rng(3), (count + experts, model), case.x.dtype, model**-0.5)
    layer = jmoe.Layer(
        router_weight=rows[:count],
        router=case.router,
        experts=case.experts,
        shared=wide.experts,
        shared_gate=rows[count:] if gated else None,
    )
    return layer, case.x, max(map(tolerance_of, (case, wide)))


def block_reference(layer, x, options=None):
    def product(matrix):
        return jax.numpy.matmul(x.astype("f4"), matrix.astype("f4").T, precision="highest")

    logits = product(layer.router_weight) + (0 if layer.router_bias is None else layer.router_bias)
    y = jmoe.reference.fused_moe(x, logits, layer.experts, layer.router, **(options or {}))
    if layer.shared is None:
        return y
    count = layer.shared.w2.shape[0]
    ids = np.broadcast_to(np.arange(count), (*x.shape[:-1], count))
    gates = np.ones(ids.shape, "f4")
    if layer.shared_gate is not None:
        gates = 1 / (1 + jax.numpy.exp(-product(layer.shared_gate)))
    extra = jmoe.reference.fused_experts(
        x, jmoe.Routing(layer.shared_scale * gates, ids), layer.shared
    )
    return y + extra * (options or {}).get("mask", np.True_)[..., None]


block_oracle = on_cpu(block_reference)


def changed(block, **fields):
    return dataclasses.replace(block[0], **fields), *block[1:]
