"""The real model and the public text that the quantisation examples share.

The text is from the Python Language Reference (Python Software Foundation, PSF licence), which
ships with Python.
"""

import hashlib
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_TOPICS = ("execmodel", "objects", "compound", "specialnames")


def load_tokens(count: int) -> torch.Tensor:
    """The text's first `count` tokens. Prints their digest, since Python's releases revise it."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer("\n".join(topics[name] for name in _TOPICS)).input_ids
    if not 2 <= count <= len(ids):
        raise SystemExit(f"--tokens must be from 2 to {len(ids)}, got {count}.")
    digest = hashlib.sha256(
        tokenizer.decode(ids[:count], clean_up_tokenization_spaces=False).encode()
    ).hexdigest()
    print(f"{MODEL}, {count} tokens, text {digest[:12]}", flush=True)
    return torch.tensor(ids[:count])


def load_model() -> Any:
    """On the CPU. The experts stay in bfloat16, and all else is float32 so as to add no noise."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if ".experts." not in name:
            parameter.data = parameter.data.float()
    return model.requires_grad_(False)
