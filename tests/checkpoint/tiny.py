"""Small random models of every family, saved by transformers as real ones are."""

import json

import tokenizers
import torch
import transformers

from tests.layers import on_cpu

WIDTH = 128
COMMON = {
    "vocab_size": 256,
    "hidden_size": WIDTH,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LOCAL = {"num_local_experts": 6}
QWEN = {"num_experts": 6, "moe_intermediate_size": 48}
SHARED = {"shared_expert_intermediate_size": 80}
LINEAR = {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
GROUPED = {
    "moe_intermediate_size": 48,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
}
DEEPSEEK = GROUPED | {"n_routed_experts": 12}
LLAMA4 = LOCAL | {"interleave_moe_layer_step": 2, "intermediate_size_mlp": 32, "head_dim": 16}
VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}

# Layer 1 is sparse in each.
FAMILIES = {
    "deepseek_v3": DEEPSEEK,
    "gpt_oss": LOCAL,
    "granitemoe": LOCAL,
    "kimi_k2": DEEPSEEK | {"n_group": 1, "topk_group": 1, "n_shared_experts": 1},
    "kimi_k25": DEEPSEEK | {"norm_topk_prob": False},
    "kimi_linear": GROUPED | LINEAR | {"num_experts": 12, "linear_num_heads": 1},
    "llama4": LLAMA4 | {"num_experts_per_tok": 1},
    "llama4_text": LLAMA4 | {"moe_layers": [0, 1]},
    "mixtral": LOCAL,
    "olmoe": {"num_experts": 6},
    "qwen2_moe": QWEN | SHARED | {"decoder_sparse_step": 2},
    "qwen3_moe": QWEN | {"mlp_only_layers": [0], "norm_topk_prob": True},
    "qwen3_next": QWEN | SHARED | LINEAR | {"linear_num_key_heads": 1, "linear_num_value_heads": 1},
}
MULTIMODAL = {
    "kimi_k25": (
        "Kimi_K25ForConditionalGeneration",
        {"vision_config": VISION | {"num_attention_heads": 1}, "projection_hidden_size": 16},
    ),
    "llama4": (
        "Llama4ForConditionalGeneration",
        {
            "vision_config": VISION
            | {"num_attention_heads": 1, "image_size": 28, "vision_output_dim": 16}
            | {"projector_input_dim": 16, "projector_output_dim": 16}
        },
    ),
}


def build(family, **changes):
    torch.manual_seed(0)
    values = COMMON | FAMILIES[family] | changes
    if family in MULTIMODAL:
        name, others = MULTIMODAL[family]
        config = transformers.AutoConfig.for_model(family, text_config=values, **others)
        model = getattr(transformers, name)(config)
    else:
        kind = "deepseek_v3" if family == "kimi_k2" else family
        config = transformers.AutoConfig.for_model(kind, **values)
        model = transformers.AutoModelForCausalLM.from_config(config)
    # transformers starts biases, and some routers, at zero, which would hide their loss.
    for block in blocks(model).values():
        for name, tensor in block.state_dict().items():
            tensor.normal_(std=0.3 if name.endswith("bias") else 0.1)
        if family == "gpt_oss":  # Enough to reach the clamps.
            block.experts.gate_up_proj.data *= 3
            block.experts.down_proj.data /= 6
    return model.eval()


def blocks(model):
    """The MoE blocks, by the number of their layer."""
    modules = model.named_modules()
    return {int(name.split(".")[-2]): m for name, m in modules if hasattr(m, "experts")}


def forward(block, x):
    out = block(x.reshape(1, -1, x.shape[-1]))
    return (out[0] if isinstance(out, tuple) else out).reshape(x.shape)


def output_of(block, x):
    """Near 1, so that a comparison by relative norm means something."""
    out = forward(block, torch.tensor(x)).detach().numpy()
    assert 0.3 < out.std() < 5
    return out


@on_cpu
def call(layer, x):
    return layer(x)


def save(folder, dtype=torch.float32, family="granitemoe", changes=(), **save_options):
    model = build(family, **dict(changes))
    for parameter in model.parameters():  # The selection bias is a buffer, and stays float32.
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder, **save_options)
    if family == "kimi_k2":  # DeepSeek-V3 under a name that transformers has no class for.
        edit_config(folder, model_type=family)

    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(byte_level.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = byte_level()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return model


def edit_config(folder, file="config.json", **changes):
    """A value of `...` removes its key."""
    config = json.loads((folder / file).read_text()) | changes
    (folder / file).write_text(json.dumps({k: v for k, v in config.items() if v != ...}))
