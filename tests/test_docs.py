"""The manual's JAX examples run as they are written."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize(
    ("page", "name"),
    [
        ("../README.md", "y"),
        ("jax.md", "y"),
        ("training.md", "gradients"),
        ("quantization.md", "y"),
        ("lora.md", "y"),
    ],
)
def test_examples(page, name):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.S)
    assert blocks
    variables = {}
    for block in blocks:
        exec(block, variables)
        for array in jax.tree.leaves(variables.pop(name)):
            assert 0 < np.linalg.norm(np.asarray(array, np.float32)) < np.inf
