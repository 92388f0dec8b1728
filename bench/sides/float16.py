"""jmoe on float16 copies of the tokens and the weights."""

from functools import partial

import torch

from bench.sides import jmoe
from bench.workloads import recast

variants = jmoe.variants
prepare = partial(recast, dtype=torch.float16, tokens=True)
