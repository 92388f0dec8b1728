"""What each family of models calls its settings and tensors. A new family is a new row."""

import dataclasses
from typing import Any

from jmoe.checkpoint.settings import Key, always, key

LINEARS = ("gate_proj", "up_proj", "down_proj")
FUSED = ("experts.gate_up_proj", "experts.down_proj")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """Where a family keeps each fact. Defaults are those of transformers' config classes.

    Tensors are named within the block. Where there is a choice, the published name comes first,
    then that of transformers' modules.
    """

    section: str | None = None  # The object in config.json that holds the keys, if not the top.
    architecture: str | None = None  # transformers' model_type for the text model, if another.

    layers: Key = key("num_hidden_layers")
    experts: Key = key("num_local_experts", "num_experts")
    top_k: Key = key("num_experts_per_tok")
    model_width: Key = key("hidden_size")
    expert_width: Key = key("intermediate_size")
    activation: Key = key("hidden_act", default="silu")
    shared_width: Key = always(0)
    shared_count: Key = always(1)  # Several are saved as one that is so many times as wide.

    score: str = "softmax"
    renormalize: Key = always(True)
    groups: Key = always(1)
    top_groups: Key = always(1)
    scale: Key = always(1.0)
    # Keys that transformers ignores and the makers' own code obeys. Only this value suits both.
    assumed: tuple[tuple[str, Any], ...] = ()

    # Which layers are sparse. Either list, where it is given, overrides the three rules after it.
    sparse_layers: Key = always(None)
    layer_kinds: Key = always(None)
    first_sparse: Key = always(0)
    sparse_step: Key = always(1)
    dense_layers: Key = always(None)

    blocks: tuple[str, ...] = ("mlp",)
    routers: tuple[str, ...] = ("gate.weight",)
    router_bias: str | None = None
    selection_bias: str | None = None
    linears: tuple[str, ...] = LINEARS  # Within "experts.N.", if each expert is saved apart.
    fused: tuple[tuple[str, str], ...] = (FUSED,)  # w1 and w2, if all are saved together.
    bias1: str | None = None
    bias2: str | None = None
    shared: str | None = None  # A module of `LINEARS`.
    shared_gate: str | None = None

    layout: str = "out_in"  # Of plain, fused weights.
    gate: str = "first"
    weight_on_input: bool = False


_like = dataclasses.replace

_MIXTRAL = Family(blocks=("block_sparse_moe", "mlp"), linears=("w1", "w3", "w2"))
_OLMOE = Family(renormalize=key("norm_topk_prob", default=False))
_QWEN3 = _like(
    _OLMOE,
    expert_width=key("moe_intermediate_size"),
    sparse_step=key("decoder_sparse_step", default=1),
    dense_layers=key("mlp_only_layers", default=None),
)
_QWEN2 = _like(
    _QWEN3,
    shared_width=key("shared_expert_intermediate_size"),
    shared="shared_expert",
    shared_gate="shared_expert_gate.weight",
)
_DEEPSEEK = Family(
    architecture="deepseek_v3",
    experts=key("n_routed_experts", "num_local_experts"),
    expert_width=key("moe_intermediate_size"),
    shared_width=key("moe_intermediate_size"),
    shared_count=key("n_shared_experts", default=1),
    score="sigmoid",
    renormalize=key("norm_topk_prob", default=True),
    groups=key("n_group", default=8),
    top_groups=key("topk_group", default=4),
    scale=key("routed_scaling_factor", default=2.5),
    assumed=(("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)),
    first_sparse=key("first_k_dense_replace", default=3),
    selection_bias="gate.e_score_correction_bias",
    shared="shared_experts",
)
_LLAMA4 = Family(
    architecture="llama4_text",
    shared_width=key("intermediate_size"),
    score="sigmoid",
    renormalize=always(False),
    sparse_layers=key("moe_layers", default=None),
    sparse_step=key("interleave_moe_layer_step", default=1),
    blocks=("feed_forward",),
    routers=("router.weight",),
    shared="shared_expert",
    layout="in_out",
    weight_on_input=True,
)

FAMILIES = {
    "deepseek_v3": _DEEPSEEK,
    "gpt_oss": Family(
        activation=always("swiglu_oai"),  # Its hidden_act says silu, and nothing reads it.
        assumed=(("swiglu_limit", 7),),
        routers=("router.weight",),
        router_bias="router.bias",
        linears=(),
        bias1="experts.gate_up_proj_bias",
        bias2="experts.down_proj_bias",
        layout="in_out",
        gate="interleaved",
    ),
    "granitemoe": Family(
        blocks=("block_sparse_moe",),
        routers=("router.layer.weight", "router.weight"),
        linears=(),
        fused=(("input_linear.weight", "output_linear.weight"), FUSED),
    ),
    "kimi_k2": _DEEPSEEK,
    "kimi_k25": _like(_DEEPSEEK, section="text_config"),
    "kimi_linear": _like(
        _DEEPSEEK,
        architecture=None,
        experts=key("num_experts", "num_local_experts"),
        top_k=key("num_experts_per_token", "num_experts_per_tok"),
        shared_count=key("num_shared_experts", "n_shared_experts", default=1),
        renormalize=key("moe_renormalize", "norm_topk_prob", default=True),
        groups=key("num_expert_group", "n_group", default=1),
        top_groups=key("topk_group", default=1),
        scale=key("routed_scaling_factor", default=2.446),
        assumed=(("moe_router_activation_func", "sigmoid"), ("moe_layer_freq", 1)),
        layer_kinds=key("mlp_layer_types", default=None),
        first_sparse=key("first_k_dense_replace", default=1),
        blocks=_MIXTRAL.blocks,
        linears=_MIXTRAL.linears,
    ),
    "llama4": _like(_LLAMA4, section="text_config"),
    "llama4_text": _LLAMA4,
    "mixtral": _MIXTRAL,
    "olmoe": _OLMOE,
    "qwen2_moe": _QWEN2,
    "qwen3_moe": _QWEN3,
    "qwen3_next": _like(_QWEN2, renormalize=key("norm_topk_prob", default=True)),
}

# What comes before a layer's number in a language model, a bare model and the multimodal ones.
STACKS = (
    "model.layers.",
    "layers.",
    "language_model.model.layers.",
    "model.language_model.layers.",
    "language_model.layers.",
    "language_model.model.blocks.",  # transformers saves Kimi-K2.5 so.
)

# transformers' names, and jmoe's for the same functions.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "swiglu_oai": "swiglu_oai",
}
