"""Every family's layer against transformers' own block."""

import json

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from hypothesis import strategies as st

import jmoe
from jmoe.checkpoint import families, read_config
from jmoe.checkpoint.settings import REQUIRED
from tests.checkpoint import tiny
from tests.layers import assert_close

X = np.random.default_rng(0).standard_normal((2, 19, tiny.WIDTH), np.float32)


def check(folder, block):
    assert_close(tiny.call(jmoe.load_layer(folder, 1), X), tiny.output_of(block, X), 1e-5)


def test_every_family_is_tested():
    assert tiny.FAMILIES.keys() == families.FAMILIES.keys()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_layer_equals_transformers_block(tmp_path, family):
    model = tiny.save(tmp_path / "published", family=family, max_shard_size="200kB")
    blocks = tiny.blocks(model)
    check(tmp_path / "published", blocks[1])
    model.save_pretrained(tmp_path / "modules", save_original_format=False)
    check(tmp_path / "modules", blocks[1])

    assert read_config(tmp_path / "published").moe_layers == tuple(blocks)
    for dense in {0, 1, 2} - blocks.keys():
        with pytest.raises(ValueError, match=f"Layer {dense} of .* is dense.* layers are .*1"):
            jmoe.load_layer(tmp_path / "published", dense)


def test_a_model_saved_without_its_head(tmp_path):
    model = tiny.build("qwen3_moe").model
    model.save_pretrained(tmp_path)
    check(tmp_path, tiny.blocks(model)[1])


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_shared_expert_of_no_width(tmp_path):
    model = tiny.save(tmp_path, family="deepseek_v3", changes={"n_shared_experts": 0})
    assert jmoe.load_layer(tmp_path, 1).shared is None
    check(tmp_path, tiny.blocks(model)[1])


def test_a_bfloat16_model_keeps_its_selection_bias_in_float32(tmp_path):
    gate = tiny.blocks(tiny.save(tmp_path, torch.bfloat16, "deepseek_v3"))[1].gate
    layer = jmoe.load_layer(tmp_path, 1)
    assert layer.experts.w1.dtype == layer.shared.w1.dtype == jnp.bfloat16
    np.testing.assert_array_equal(
        layer.router.selection_bias, gate.e_score_correction_bias.numpy(), strict=True
    )


@pytest.mark.parametrize("name", [name for name in tiny.FAMILIES if name != "kimi_k2"])
def test_absent_options_and_other_spellings_mean_what_they_do_in_transformers(name):
    family = families.FAMILIES[name]
    config = transformers.AutoConfig.for_model(name).get_text_config()
    keys = [key for key in vars(family).values() if isinstance(key, families.Key) and key.names]
    for key in keys:
        values = [getattr(config, spelling) for spelling in key.names if hasattr(config, spelling)]
        assert all(value == values[0] for value in values)
        if values and key.default not in (REQUIRED, None):
            assert key.default == values[0], key
    assert len(keys) >= 5


@hypothesis.settings(max_examples=12)
@hypothesis.given(
    layers=st.integers(1, 9), step=st.integers(1, 4), dense=st.lists(st.integers(0, 9), max_size=3)
)
def test_the_sparse_layers_are_those_of_transformers(tmp_path_factory, layers, step, dense):
    changes = {"num_hidden_layers": layers, "decoder_sparse_step": step, "mlp_only_layers": dense}
    config = transformers.Qwen3MoeConfig(**tiny.COMMON | tiny.QWEN | changes)
    with torch.device("meta"):
        expected = tuple(tiny.blocks(transformers.Qwen3MoeModel(config)))
    folder = tmp_path_factory.mktemp("config")
    (folder / "config.json").write_text(json.dumps(config.to_dict()))
    if expected:
        assert read_config(folder).moe_layers == expected
    else:
        with pytest.raises(ValueError, match="layers are dense"):
            read_config(folder)
