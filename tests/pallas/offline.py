"""Compiling for H100s on a machine that may have none. It needs JAX's CUDA plugin."""

import functools
from pathlib import Path

import jax
from jax.experimental import topologies

from jmoe import device


@functools.cache
def h100s(count=1):
    """Devices that can be compiled for but not run on."""
    config = Path(__file__).with_name("h100.txtpb").read_text()
    shape = f"1x1x{count}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=shape
    ).devices


def lower_for_h100(function, *args):
    """`args` are pytrees of arrays or shapes. Those with no sharding go on one H100."""
    single = jax.sharding.make_single_device_sharding(h100s()[0])

    def spec(leaf):
        given = leaf.sharding if isinstance(leaf, jax.ShapeDtypeStruct) else None
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=given or single)

    with device.target(device.H100):
        return jax.jit(function).lower(*jax.tree.map(spec, args))
