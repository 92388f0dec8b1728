"""Granite's perplexity with its experts in bfloat16 and in each quantised format.

python -m examples.perplexity
python -m examples.perplexity --formats int4:32 nvfp4 --tokens 2048
"""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from transformers.integrations.moe import ExpertsInterface

import jmoe
from examples import granite
from torch_bridge import to_jax

FORMATS = (
    *("fp8_tensor", "fp8_channel", "fp8_block", "int8", "int4", "int4:32", "mxfp4", "nvfp4"),
    *("int4+fp8", "mxfp4+fp8"),
)


def run_experts(
    format: str | None, module: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """transformers' experts function. A layer is quantised as it is reached, and not kept."""
    operands = x.bfloat16(), ids.int(), weights, module.gate_up_proj, module.down_proj
    rows, choices, factors, w1, w2 = jax.device_put(list(map(to_jax, operands)), jax.devices()[0])
    experts = jmoe.Experts(w1, w2, layout="out_in")
    if format is not None:
        weights_format, _, activations = format.partition("+")
        name, _, group = weights_format.partition(":")
        size = int(group) if group else None
        experts = experts.quantize(name, group=size, activations=activations or None)
    y = jmoe.fused_experts(rows, jmoe.Routing(factors, choices), experts)
    return torch.from_numpy(np.array(y, np.float32))


def predict(model: Any, tokens: torch.Tensor, format: str | None) -> torch.Tensor:
    """The log-probabilities of each next token, [tokens - 1, vocabulary]."""
    ExpertsInterface.register("jmoe_example", functools.partial(run_experts, format))
    model.set_experts_implementation("jmoe_example")
    return model(tokens[None, :-1], use_cache=False).logits[0].log_softmax(dim=-1)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--formats", nargs="+", default=FORMATS, help="FORMAT[:GROUP][+fp8]")
    parser.add_argument("--tokens", type=int, default=1024, help="default: 1024")
    args = parser.parse_args(argv)
    tokens, model = granite.load_tokens(args.tokens), granite.load_model()
    baseline = predict(model, tokens, None)
    print(f"{'experts':12} {'perplexity':>10} {'KL from bfloat16':>17} {'same top token':>15}")
    for format in (None, *args.formats):
        found = baseline if format is None else predict(model, tokens, format)
        perplexity = torch.nn.functional.nll_loss(found, tokens[1:]).exp()
        divergence = (baseline.exp() * (baseline - found)).sum(dim=-1).mean()
        agreement = (baseline.argmax(dim=-1) == found.argmax(dim=-1)).float().mean()
        name = format or "bfloat16"
        print(f"{name:12} {perplexity:10.3f} {divergence:17.4f} {agreement:15.1%}", flush=True)


if __name__ == "__main__":
    main()
