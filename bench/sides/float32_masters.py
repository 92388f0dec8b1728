"""jmoe on float32 master weights, which it rounds to bf16 in every call."""

from functools import partial

import torch

from bench.sides import jmoe
from bench.workloads import recast

variants = partial(jmoe.variants, compute="bfloat16")
prepare = partial(recast, dtype=torch.float32)
