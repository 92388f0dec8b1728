"""Compiling for any card on a machine that may have none. It needs JAX's CUDA plugin."""

import functools
import os
import re
import string
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies
from jax.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir import ir

from jmoe import device


@functools.cache
def devices(name, topology="1x1x1"):
    """Cards that can be compiled for but not run on."""
    card = device.CARDS[name]
    config = string.Template(Path(__file__).with_name("card.txtpb").read_text()).substitute(
        kind=card.kind,
        major=card.sm // 10,
        minor=card.sm % 10,
        features="ACCELERATED_FEATURES" if card.sm >= 90 else "NONE",
        cores=card.cores,
        shared=card.shared_bytes,
        shared_per_core=card.shared_bytes + 1024,
    )
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=topology
    ).devices


def h100s(count=1):
    return devices("H100", f"1x1x{count}")


def lower_for(name, function, *args):
    """Lowers the kernels of the card that has that name in `device.CARDS`.

    `args` are pytrees of arrays or shapes. Those with no sharding go on one H100, so the result's
    `compile()` does what forcing that card on an H100 does.
    """
    single = jax.sharding.make_single_device_sharding(h100s()[0])

    def spec(leaf):
        given = leaf.sharding if isinstance(leaf, jax.ShapeDtypeStruct) else None
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=given or single)

    with device.target(device.CARDS[name]):
        return jax.jit(function).lower(*jax.tree.map(spec, args))


lower_for_h100 = functools.partial(lower_for, "H100")


class Compiled(NamedTuple):
    text: str  # Every kernel's PTX, and what ptxas said of it.

    @property
    def spills(self):
        """The bytes that each kernel spills. Of kernels that share a name, the worst counts."""
        found = re.findall(r"properties for (\w+)\n.*?(\d+) bytes spill stores", self.text)
        return dict(sorted((kernel, int(size)) for kernel, size in found))

    @property
    def registers(self):
        return [*map(int, re.findall(r"Used (\d+) registers", self.text))]


def compile_for(name, function, *args, on=None):
    """Compiles the named card's kernels for that card, or for the card `on`.

    JAX's plugin gives ptxas the architecture of a process's first kernel ever after, so this takes
    a process of its own. That costs a few seconds: put several layers in one `function`.
    """
    root = Path(__file__).parents[2]
    dumps = {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_PTXAS": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.pallas.offline", on or name],
        input=lower_for(name, function, *args).as_text(),
        env=os.environ | dumps | {"JAX_PLATFORMS": "cpu"},
        cwd=root,
        capture_output=True,
        text=True,
    )
    assert not done.returncode, done.stderr[-4000:]
    return Compiled(done.stdout + done.stderr)


if __name__ == "__main__":
    cards = xla_client.DeviceList(tuple(devices(sys.argv[1])))
    with mlir.make_ir_context():
        module = ir.Module.parse(sys.stdin.read())
        cards[0].client.compile(module, cards, xla_client.CompileOptions())
