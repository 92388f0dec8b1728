"""Drawing tickets from a counter in global memory, and posting messages to a cluster's blocks."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from jmoe.pallas.simt.intrinsics.memory import registers
from jmoe.pallas.simt.intrinsics.primitive import (
    Ref,
    base_address,
    constant,
    emit,
    int_type,
    ptx,
    value_type,
    with_twin,
)
from jmoe.pallas.simt.intrinsics.threads import thread_index
from jmoe.pallas.simt.launch import cluster_rank
from jmoe.pallas.sm90.ptx.tiles import EXPECT_BYTES

MESSAGE = 4  # The int32 words in a message.
COUNTER = 4  # The int32 words of a counter: its value, and three for `meet_at_reset`.
_READY = 0x9E3779B97F4A7C15  # Any 64 bits will do that no other data is likely to leave in memory.


@with_twin(lambda counter, where: None)
def reset_counter(counter: Ref, where: Array) -> None:
    """Sets the int32 `counter[0]` to zero, from the warpgroup's first thread."""

    def build(counter: ir.Value, where: ir.Value) -> None:
        ptx("@$0 st.relaxed.gpu.global.b32 [$1], 0;", where, base_address(counter))

    emit(build, counter, where & (thread_index() == 0))


@with_twin(lambda counter, resets, where, parties: None)
def meet_at_reset(counter: Ref, resets: Array, where: Array, parties: int) -> None:
    """Like `reset_counter` where `resets` is true, but the first thread then waits for that reset.

    The warpgroups in which `where` is true are the `parties`, and include the one that resets. It
    announces the reset by writing a mark. The last to see the mark erases it for the next launch.
    """

    def build(counter: ir.Value, resets: ir.Value, where: ir.Value) -> None:
        text = f"""{{
            .reg .b64 mark; .reg .b32 before; .reg .pred waits, last;
            @$0 st.relaxed.gpu.global.b64 [$2], 0;
            @$0 st.release.gpu.global.b64 [$2+8], {_READY:#x};
            @!$1 bra done;
            again: ld.acquire.gpu.global.b64 mark, [$2+8];
            setp.ne.b64 waits, mark, {_READY:#x};
            @waits bra again;
            atom.acq_rel.gpu.global.add.u32 before, [$2+4], 1;
            setp.eq.b32 last, before, {parties - 1};
            @last st.relaxed.gpu.global.b64 [$2+8], 0;
            done: bar.warp.sync 0xFFFFFFFF;
        }}"""
        ptx(text, resets, where, base_address(counter))

    first = thread_index() == 0
    emit(build, counter, resets & first, where & first)


@with_twin(lambda counter, where, in_order: in_order)
def draw_ticket(counter: Ref, where: Array, in_order: Array) -> Array:
    """Adds one to `counter[0]` from the warpgroup's first thread, which gets the value before.

    Every other thread gets `in_order`, and so does the interpreter, which runs one cluster after
    another. It must be the ticket that this cluster would draw if all of them kept in step.
    """

    def build(counter: ir.Value, where: ir.Value, other: ir.Value) -> Sequence[ir.Value]:
        # ptxas would gather an `add` over the warp, and wait for its result at once.
        text = "mov.b32 $0, $3; @$1 atom.relaxed.gpu.global.inc.u32 $0, [$2], 0x3FFFFFFF;"
        return ptx(text, where, base_address(counter), other, results=[int_type()])

    first = where & (thread_index() == 0)
    return emit(build, counter, first, in_order, results=[value_type(jnp.int32)])[0]


def _post_twin(
    messages: Sequence[Sequence[Array]], table: Ref, first: Array, barriers: Ref, index: Array
) -> None:
    table[pl.ds(first, MESSAGE)] = jnp.array(messages)[cluster_rank()]
    plgpu.barrier_arrive(barriers.at[index])


@with_twin(_post_twin)
def post_messages(
    messages: Sequence[Sequence[Array]], table: Ref, first: Array, barriers: Ref, index: Array
) -> None:
    """Writes `messages[r]` from `table[first]` on in the cluster's block r.

    Every block of the cluster calls this, but only the first thread of its first block sends.
    A block's `barriers[index]`, which expects one warpgroup, completes once its message is there.
    """

    def build(table: ir.Value, offset: ir.Value, barriers: Any, *operands: ir.Value) -> None:
        index, leads, sends, *words = operands
        address, barrier = arith.addi(base_address(table), offset), barriers[index].get_ptr()
        message = registers(3, MESSAGE)
        if len(messages) == 1:
            ptx(f"@$0 st.shared.v4.b32 [$1], {message};", leads, address, barrier, *words)
            return
        ptx(EXPECT_BYTES, leads, barrier, constant(4 * MESSAGE))
        for rank in range(len(messages)):
            text = (
                f"{{ .reg .b32 to, full; mapa.shared::cluster.u32 to, $1, {rank};"
                f" mapa.shared::cluster.u32 full, $2, {rank}; @$0 st.async.shared::cluster"
                f".mbarrier::complete_tx::bytes.v4.b32 [to], {message}, [full]; }}"
            )
            ptx(text, sends, address, barrier, *words[rank * MESSAGE : (rank + 1) * MESSAGE])

    leads, words = thread_index() == 0, [word for message in messages for word in message]
    emit(build, table, 4 * first, barriers, index, leads, leads & (cluster_rank() == 0), *words)
    plgpu.barrier_arrive(barriers.at[index])


def _receive_twin(table: Ref, first: Array, barriers: Ref, index: Array, _: Array) -> list[Array]:
    plgpu.barrier_wait(barriers.at[index])
    return [*table[pl.ds(first, MESSAGE)]]


@with_twin(_receive_twin)
def receive_message(
    table: Ref, first: Array, barriers: Ref, index: Array, phase: Array
) -> list[Array]:
    """Waits for that phase of `barriers[index]`, and reads the message from `table[first]` on.

    `barrier_wait` would spend a register on counting the phases.
    """

    def build(table: Any, offset: Any, barriers: Any, index: Any, odd: Any) -> Sequence[ir.Value]:
        barriers[index].wait_parity(odd)
        address, text = arith.addi(base_address(table), offset), registers(0, MESSAGE)
        return ptx(f"ld.shared.v4.b32 {text}, [$4];", address, results=[int_type()] * MESSAGE)

    results = [value_type(jnp.int32)] * MESSAGE
    return emit(build, table, 4 * first, barriers, index, (phase & 1) == 1, results=results)
