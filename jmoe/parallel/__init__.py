"""The layer on a mesh of devices, built from `shard_map` and JAX's collectives.

api         check the call, and choose how tokens travel
axes        names of mesh axes
layout      how the tokens are split, and whether the operands are stored to match
weights     how the weights and adapters are split
shard       what one device does
exchange    tokens go out and results come back, and their gradients do the reverse
all_to_all  the exchange in which a token goes only to the devices that hold its experts
width       one device's part of every expert, where their width F is split
"""

from jmoe.parallel.api import sharded_experts

__all__ = ["sharded_experts"]
