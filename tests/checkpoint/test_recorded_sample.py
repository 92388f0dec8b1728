"""A real layer on the GPU, against transformers' results recorded on another machine.

Half of the experts make the sample small enough to move. Record it, then name it:

    python -m tests.checkpoint.test_recorded_sample sample.safetensors [MODEL [LAYER]]
    JMOE_SAMPLE=sample.safetensors pytest tests/checkpoint/test_recorded_sample.py
"""

import os
import sys

import jax
import jax.numpy as jnp
import pytest
from safetensors.flax import load_file, save_file

import jmoe
from jmoe.cli import network, recording
from jmoe.cli.recording import Recording


def save_sample(path, model="ibm-granite/granite-3.1-1b-a400m-instruct", index=12):
    layer = jmoe.load_layer(model, int(index))
    count = len(layer.router_weight)
    held = range(1, count, 2)
    token_ids = network.tokenize(model, recording.TEXT)[:256]
    recorded = recording.record(model, int(index), token_ids, "bfloat16", held)
    experts = jax.tree.map(lambda w: w[1::2].astype(jnp.bfloat16), layer.experts)
    arrays = {
        "router_weight": layer.router_weight.astype(jnp.bfloat16),
        "w1": experts.w1,
        "w2": experts.w2,
        "expert_map": jnp.array([held.index(e) if e in held else -1 for e in range(count)]),
    }
    save_file(recorded._asdict() | arrays, path)


def check_sample(path, backend):
    arrays = load_file(path)
    recorded = Recording(*(arrays[name] for name in Recording._fields))
    layer = jmoe.Layer(
        router_weight=arrays["router_weight"],
        router=jmoe.Router(recorded.ids.shape[-1]),
        experts=jmoe.Experts(arrays["w1"], arrays["w2"], layout="out_in"),
    )
    result = recording.compare(layer, recorded, backend, arrays["expert_map"])
    print(f"{len(recorded.x)} tokens on {backend}: {result}")
    assert result.output_error < 1e-2 and result.weight_error < 1e-2
    assert result.misrouted == 0 and result.near_ties < len(recorded.x) / 10


@pytest.mark.gpu
@pytest.mark.skipif("JMOE_SAMPLE" not in os.environ, reason="JMOE_SAMPLE names no recorded sample")
def test_real_weights_and_activations():
    check_sample(os.environ["JMOE_SAMPLE"], "pallas")


def test_a_sample_of_a_small_model(tmp_path):
    from tests.checkpoint import tiny

    tiny.save(tmp_path)
    save_sample(tmp_path / "sample", str(tmp_path), 1)
    check_sample(tmp_path / "sample", "xla")


if __name__ == "__main__":
    save_sample(*sys.argv[1:])
