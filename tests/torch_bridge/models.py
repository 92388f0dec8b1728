"""Small random models of transformers."""

import torch
import transformers

from tests.torch_bridge.oracle import HIDDEN, D, E, K
from torch_bridge import register_transformers

register_transformers()

SMALL = {
    "vocab_size": 64,
    "hidden_size": D,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": K,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
MODELS = {
    "mixtral": {"num_local_experts": E},
    "qwen3_moe": {"num_experts": E, "moe_intermediate_size": HIDDEN},
    "olmoe": {"num_experts": E},
    "gpt_oss": {"num_local_experts": E},
    "deepseek_v3": {
        "n_routed_experts": E,
        "moe_intermediate_size": HIDDEN,
        "first_k_dense_replace": 0,
        "n_group": 3,
        "topk_group": 2,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
    },
}


def small_model(name, implementation="jmoe"):
    config = transformers.AutoConfig.for_model(name, **SMALL, **MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation
    )
    for label, parameter in model.named_parameters():
        if label.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    return model.eval()


def experts_of(name):
    return next(m for m in small_model(name).modules() if hasattr(m, "has_gate"))
