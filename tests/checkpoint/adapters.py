"""Adapters that PEFT itself saves, in both of its forms."""

import peft
import torch

from tests.checkpoint import tiny

BOTH = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def save(folder, model, **options):
    """Adapts `model` in place."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | options))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:  # It starts at zero.
            parameter.data.normal_(std=0.2)
    adapted.save_pretrained(folder)
    return adapted


class LinearExperts(torch.nn.ModuleList):
    """Experts as transformers 4 had them, with the weights of fused ones."""

    def __init__(self, fused, names):
        super().__init__()
        self.names = names
        for gate_up, down in zip(fused.gate_up_proj, fused.down_proj, strict=True):
            self.append(expert := torch.nn.Module())
            for name, weight in zip(names, [*gate_up.chunk(2), down], strict=True):
                setattr(expert, name, torch.nn.Linear(*weight.T.shape, bias=False))
                getattr(expert, name).weight.data.copy_(weight)

    def forward(self, x, ids, weights):
        out = 0
        for index, expert in enumerate(self):
            gate, up, down = (getattr(expert, name) for name in self.names)
            share = (weights * (ids == index)).sum(dim=1, keepdim=True)
            out += share * down(torch.nn.functional.silu(gate(x)) * up(x))
        return out


def with_linear_experts(model, names):
    for block in tiny.blocks(model).values():
        block.experts = LinearExperts(block.experts, names)
    model.config.model_type = "llama"  # Or PEFT would look for fused parameters.
    return model
