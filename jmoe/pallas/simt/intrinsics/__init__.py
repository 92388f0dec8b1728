"""The portable intrinsics, which do with inline PTX what Pallas cannot express.

Pallas programs a warpgroup as one thread. Sorting, gathering and ragged stores need each of its
128 CUDA threads to hold a value of its own, so these intrinsics add two kinds of value:

- A *thread scalar* is a scalar on the GPU, where every thread runs the program anyway, and a
  [128, 1] column in the interpreter. It cannot steer control flow; pass it as a `where`.
- A *thread vector* is [128, n] in both, and row t lives in the registers of thread t.

Ordinary `jnp` arithmetic works on both, and on ordinary scalars beside them. Every intrinsic has
a twin in plain Pallas for the interpreter, and a GPU test holds each pair equal.
"""

from jmoe.pallas.simt.intrinsics.architecture import call_for
from jmoe.pallas.simt.intrinsics.codes import mask_and_flip, pick_bytes, split, split_and_add
from jmoe.pallas.simt.intrinsics.interpreter import interpret
from jmoe.pallas.simt.intrinsics.memory import (
    assign,
    increment,
    load,
    prefetch,
    prefetch_run,
    store,
)
from jmoe.pallas.simt.intrinsics.primitive import (
    THREADS,
    WARP,
    WARPS,
    Mode,
    Ref,
    follow_previous_kernel,
    targets_sm,
    tracing_for,
    wait_for_previous_kernel,
)
from jmoe.pallas.simt.intrinsics.runs import Runs, gather_run
from jmoe.pallas.simt.intrinsics.threads import (
    approximate,
    everywhere,
    interleave,
    match,
    meet,
    pack,
    per_thread,
    quotient,
    select,
    shuffle,
    sync_threads,
    thread_index,
    uniform,
    unpack,
    warp_reduce,
    zeros,
)
from jmoe.pallas.simt.intrinsics.warp_mma import QUAD, QUADS, Lines, add_products

__all__ = [
    "QUAD",
    "QUADS",
    "THREADS",
    "WARP",
    "WARPS",
    "Lines",
    "Mode",
    "Ref",
    "Runs",
    "add_products",
    "approximate",
    "assign",
    "call_for",
    "everywhere",
    "follow_previous_kernel",
    "gather_run",
    "increment",
    "interleave",
    "interpret",
    "load",
    "mask_and_flip",
    "match",
    "meet",
    "pack",
    "per_thread",
    "pick_bytes",
    "prefetch",
    "prefetch_run",
    "quotient",
    "select",
    "shuffle",
    "split",
    "split_and_add",
    "store",
    "sync_threads",
    "targets_sm",
    "thread_index",
    "tracing_for",
    "uniform",
    "unpack",
    "wait_for_previous_kernel",
    "warp_reduce",
    "zeros",
]
