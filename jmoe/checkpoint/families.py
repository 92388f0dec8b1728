"""What each family of models calls its sizes and tensors. A new family is a new row."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """Keys in config.json, then the names that a tensor may have after `prefix`.

    Weights are stored as torch has them: the router [E, D], w1 [E, 2F, D] and w2 [E, D, F].
    """

    experts: str
    top_k: str
    expert_width: str
    model_width: str = "hidden_size"
    layers: str = "num_hidden_layers"
    activation: str = "hidden_act"

    prefix: str
    router_weight: tuple[str, ...]
    w1: tuple[str, ...]
    w2: tuple[str, ...]

    score: str = "softmax"
    renormalize: bool = True
    gate: str = "first"


FAMILIES = {
    "granitemoe": Family(
        experts="num_local_experts",
        top_k="num_experts_per_tok",
        expert_width="intermediate_size",
        prefix="model.layers.{layer}.block_sparse_moe.",
        # The published names, then those of transformers' own modules.
        router_weight=("router.layer.weight", "router.weight"),
        w1=("input_linear.weight", "experts.gate_up_proj"),
        w2=("output_linear.weight", "experts.down_proj"),
    ),
}

# transformers' names, and jmoe's for the same functions.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}
