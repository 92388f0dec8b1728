"""Launching a kernel body on a GPU or in the interpreter."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.xla_metadata import set_xla_metadata

from jmoe.device import H100, Device
from jmoe.operands import MAY_OVERWRITE
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.simt.overlap import LaunchLog

BUFFER_ALIGNMENT = 1024  # Pallas rounds every shared buffer up to this many bytes.


@dataclasses.dataclass(frozen=True)
class Target:
    """Where the kernels of one pass run.

    Attributes:
        interpret: Whether they run in JAX's interpreter.
        cores: The number of blocks in a persistent grid.
        overlaps: Whether the card has programmatic dependent launch.
        card: The card whose instructions and shared memory the kernels may use.
        releases: Whether a kernel may release the next one before it ends. See `internal`.
        log: The launches so far.
    """

    interpret: bool
    cores: int
    overlaps: bool = True
    card: Device = H100
    releases: bool = False
    log: LaunchLog = dataclasses.field(default_factory=LaunchLog, compare=False)

    def internal(self) -> "Target":
        """The target for a kernel whose results only jmoe's own kernels read.

        No other kernel may release early. Its successor may come from XLA or from torch, whose
        compilers can move a load of the result above that successor's wait.
        """
        return dataclasses.replace(self, releases=True)

    def external(self) -> "Target":
        """The target for a kernel whose results leave jmoe."""
        return dataclasses.replace(self, releases=False)


def block_index() -> Array:
    """The place of this block in the grid. The blocks of a cluster share one place."""
    return lax.axis_index("block")


def cluster_rank() -> Array:
    return lax.axis_index("cluster") if intrinsics.targets_sm(90) else jnp.int32(0)


def warpgroup_index() -> Array:
    return lax.axis_index("warpgroup")


def launch(
    body: Callable[[Any, Any, Any], None],
    inputs: Any,
    outputs: Any,
    scratch: Any = (),
    *,
    name: str,
    target: Target,
    blocks: int,
    warpgroups: int = 1,
    cluster: int = 1,
    reads_early: Any = None,
    holds: Any = None,
    release_at_start: bool = False,
    may_overwrite: Array | None = None,
) -> Any:
    """Runs `body(inputs, outputs, scratch)` with a reference for each leaf of those pytrees.

    The body must call `intrinsics.follow_previous_kernel` before it writes global memory or reads
    an input that is not in `reads_early`. `overlap.py` explains the rule and its terms.

    Args:
        reads_early: The inputs that the body reads before it waits.
        holds: The arrays that a later kernel reads early. The body does not get them.
        release_at_start: Whether to release the next kernel at once, and not after the wait.
        may_overwrite: An input whose memory the first output can share.
    """
    operands, output_types, scratch_types = map(jax.tree.leaves, (inputs, outputs, scratch))
    given = len(operands)
    held = {id(array): array for array in jax.tree.leaves(holds)}
    operands += [array for key, array in held.items() if key not in map(id, operands)]
    target.log.check(name, operands, jax.tree.leaves(reads_early))
    overlaps = target.overlaps and target.card.sm >= 90 and not target.interpret
    releases = overlaps and target.releases

    def kernel(*refs: intrinsics.Ref) -> None:
        late = releases and not release_at_start
        mode = intrinsics.Mode(target.interpret, overlaps, late, target.card.sm)
        refs = refs[:given] + refs[len(operands) :]
        with intrinsics.tracing_for(mode), jax.enable_x64(False):
            if releases and release_at_start:
                plgpu.griddepcontrol_launch_dependents()
            body(*jax.tree.unflatten(jax.tree.structure((inputs, outputs, scratch)), refs))

    kernel.__name__ = f"jmoe_{name}"
    has_clusters = target.card.sm >= 90  # Even a cluster of one block would read their registers.
    configure = functools.partial(
        plgpu.kernel,
        kernel,
        scratch_types=scratch_types,
        grid=(blocks,),
        grid_names=("block",),
        cluster=(cluster,) if has_clusters else (),
        cluster_names=("cluster",) if has_clusters else (),
        num_threads=warpgroups,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
        ),
    )
    if target.interpret:
        results = intrinsics.interpret(configure, name, operands, output_types)
    else:
        _check_fit(name, scratch_types, cluster, target.card)
        shared = [i for i, array in enumerate(operands) if array is may_overwrite]
        with set_xla_metadata(**({MAY_OVERWRITE: shared[0]} if shared else {})):
            call = configure(out_type=output_types)
            results = intrinsics.call_for(target.card.sm, call, operands)
    target.log.add(operands, results, waits_first=not release_at_start)
    return jax.tree.unflatten(jax.tree.structure(outputs), results)


def buffer_bytes(size: int) -> int:
    """The shared memory that a buffer of `size` bytes takes, with its padding."""
    return size + -size % BUFFER_ALIGNMENT


def _check_fit(name: str, scratch: Sequence[Any], cluster: int, card: Device) -> None:
    """Holds a launch to the card's limits. Mosaic GPU knows only those of the host's own card."""

    def shared_bytes(ref: Any) -> int:
        if hasattr(ref, "num_barriers"):
            return 8 * int(np.prod(ref.num_barriers))
        return buffer_bytes(math.prod(ref.shape) * np.dtype(ref.dtype).itemsize)

    if (needed := sum(map(shared_bytes, scratch))) > card.shared_bytes:
        raise ValueError(
            f"The {name} kernel needs {needed} bytes of shared memory, but a block on the "
            f"{card.name} may have {card.shared_bytes}."
        )
    if cluster > 1 and card.sm < 90:
        raise ValueError(f"The {name} kernel runs in clusters, which the {card.name} lacks.")
