"""Filling a GEMM's stages in shared memory, and saying when they are full or free."""

import re
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, nvvm

from jmoe.pallas.simt.intrinsics.primitive import (
    Ref,
    base_address,
    constant,
    emit,
    int_type,
    launch_context,
    ptx,
    unswizzled,
    with_twin,
)
from jmoe.pallas.simt.intrinsics.threads import column, thread_index
from jmoe.pallas.simt.slab import ROW_THREADS, SLAB_COLS

# wgmma's swizzle permutes the 16-byte pieces within the 128 bytes of a slab's row.
SWIZZLED = plgpu.TilingTransform((8, SLAB_COLS)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
BOX_ROWS = 32  # The rows that one TMA instruction copies.
EXPECT_BYTES = "@$0 mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$1], $2;"


def _gather_rows_twin(
    source: Ref,
    rows: Sequence[Array],
    col: Array,
    stages: Ref,
    slot: Array,
    *,
    zero_fill: bool,
    first: Any = 0,
    aligned: bool = True,
) -> None:
    picked = jnp.concatenate([column(row)[::ROW_THREADS] for row in rows])
    cols = col + jnp.arange(stages.shape[2])
    # NaN stands for the stale bits that the GPU leaves, and for a read past the last row.
    tile = source[...].at[picked, cols].get(mode="fill", fill_value=jnp.nan).astype(jnp.float32)
    if zero_fill or source.shape[1] % len(cols) or not aligned:
        tile = jnp.where(cols >= source.shape[1], 0, tile)
    tile = jnp.where(picked < 0, 0 if zero_fill else jnp.nan, tile).astype(stages.dtype)
    stages[slot] = stages[slot].at[first + jnp.arange(len(tile))].set(tile, mode="drop")


@with_twin(_gather_rows_twin)
def gather_rows(
    source: Ref,
    rows: Sequence[Array],
    col: Array,
    stages: Ref,
    slot: Array,
    *,
    zero_fill: bool,
    first: Any = 0,
    aligned: bool = True,
) -> None:
    """Starts to copy rows of `source`, from column `col`, into the swizzled tile `stages[slot]`.

    `rows` has a thread scalar for each slab from the tile's row `first` on. A negative row is not
    read: its place keeps stale bits, or with `zero_fill` gets zeros. Columns past the end of
    `source` get zeros. `aligned` promises that `col` is a multiple of the tile's depth, or with
    `zero_fill` of a cache line.

    Hopper's TMA can neither gather nor stop at a row count that is known only at run time, so this
    uses cp.async.
    """
    (_, height, depth), size, width = stages.shape, source.dtype.itemsize, source.shape[1]
    thread, lines, length = thread_index(), depth * size // 128, 128 // size
    row, piece = thread >> 3, thread & 7
    # Shared memory holds [height / 8, lines, 8, 128 bytes], with each row's pieces permuted.
    target = (slot * height + first) * (size * depth) + (row >> 3) * (1024 * lines)
    target += (row & 7) * 128 + (piece ^ (row & 7)) * 16
    own_col = col + length // ROW_THREADS * piece
    # If rows are whole cache lines, one bounds test serves the whole warp.
    probe = own_col if width % length or not aligned else col
    sized = zero_fill or width % depth > 0 or not aligned
    inside = [probe + line * length < width if sized else True for line in range(lines)]

    def build(memory: Any, shared: Any, col: Any, target: Any, *flags_and_rows: Any) -> None:
        start = arith.muli(arith.extui(int_type(64), col), constant(size, 64))
        start = arith.addi(base_address(memory), start)
        target = arith.addi(base_address(shared), target)
        for slab, row in enumerate(flags_and_rows[lines:]):
            live = arith.cmpi(arith.CmpIPredicate.sge, row, constant(0))
            for line, flag in enumerate(flags_and_rows[:lines]):
                copy = (
                    f"cp.async.cg.shared.global [$3 + {1024 * (2 * slab * lines + line)}],"
                    f" [from + {128 * line}], 16"
                )
                copy = f"{'' if zero_fill else '@$0'} {copy}{', size' if sized else ''};"
                locate = f"mad.wide.u32 from, $1, {size * width}, $2; selp.u32 size, 16, 0, $4;"
                text = f"{{ .reg .b64 from; .reg .b32 size; {locate} {copy} }}"
                ptx(text, live, row, start, target, arith.andi(live, flag) if zero_fill else flag)

    emit(build, source, unswizzled(stages), own_col, target, *inside, *rows)


def _copy_rows_twin(
    source: Ref, corner: tuple[Any, Any], count: Any, stages: Ref, slot: Array, *_: Any
) -> None:
    places = jnp.arange(stages.shape[1])[:, None]
    index = corner[0] + places, corner[1] + jnp.arange(stages.shape[2])
    tile = source[...].at[index].get(mode="fill", fill_value=0)
    stages[slot] = jnp.where(places < count, tile, stages[slot])


@with_twin(_copy_rows_twin)
def copy_rows(
    source: Ref,
    corner: tuple[Any, Any],
    count: Any,
    stages: Ref,
    slot: Array,
    barriers: Ref,
    index: Array,
) -> None:
    """Starts to copy `count` consecutive rows by TMA, from the row and column in `corner`.

    `count` must be a multiple of `BOX_ROWS`, and `arrive_when_gathered` on `barriers[index]` must
    follow. Unlike cp.async, TMA takes none of the shared memory bandwidth that wgmma needs.
    Pallas's own copy would want an aligned first row.
    """
    (slots, height, depth), length = stages.shape, 128 // source.dtype.itemsize
    rows, box, transforms = BOX_ROWS, [BOX_ROWS, length], []
    if depth > length:  # Shared memory keeps the same 128 bytes of eight rows together.
        rows, box = 8, [depth // length, 8, length]
        transforms = [mgpu.TileTransform((length,)), mgpu.TransposeTransform((1, 0, 2))]

    def build(memory: Any, shared: Any, barriers: Any, index: Any, *scalars: Any) -> None:
        (context, leader), (first, col, count, slot) = launch_context(), scalars
        boxes = mgpu.memref_reshape(shared, (slots, height // rows, *box))
        with mgpu.when(leader):  # Under a predicate, all four warps would set up every box.
            size = arith.muli(count, constant(depth * source.dtype.itemsize))
            ptx(EXPECT_BYTES, leader, barriers[index].get_ptr(), size)
            for place in range(0, height, rows):
                row = as_index(arith.addi(first, constant(place)))
                context.async_copy(
                    src_ref=memory,
                    dst_ref=mgpu.memref_slice(boxes, (as_index(slot), place // rows)),
                    gmem_slice=(mgpu.ds(row, rows), mgpu.ds(as_index(col), depth)),
                    gmem_transform=tuple(transforms),
                    swizzle=128,
                    barrier=barriers[index],
                    arrive=False,
                    predicate=arith.cmpi(arith.CmpIPredicate.slt, constant(place), count),
                )

    emit(build, source, unswizzled(stages), barriers, index, *corner, jnp.int32(count), slot)


def _copy_strip_twin(
    source: Ref,
    corner: tuple[Any, Any, Any],
    stages: Ref,
    place: tuple[Any, int, int],
    *_: Any,
    **__: Any,
) -> None:
    (matrix, row, col), (slot, first, height) = corner, place
    index = row + jnp.arange(height)[:, None], col + jnp.arange(SLAB_COLS)
    stages[slot, first : first + height] = source[matrix].at[index].get(mode="fill", fill_value=0)


@with_twin(_copy_strip_twin)
def copy_strip(
    source: Ref,
    corner: tuple[Any, Any, Any],
    stages: Ref,
    place: tuple[Any, int, int],
    barriers: Ref,
    index: Array,
    *,
    multicast: bool,
) -> None:
    """Starts to copy 64 columns of a matrix by TMA, from `source[corner]`, with zeros outside it.

    `place` is the slot, the first row in it and the number of rows. As after `copy_rows`,
    `arrive_when_gathered` must follow. Pallas's own copy would want whole tiles in `source`.
    """
    (slots, rows, _), (slot, first, height) = stages.shape, place
    size = height * SLAB_COLS * source.dtype.itemsize

    def build(memory: Any, shared: Any, barriers: Any, index: Any, *scalars: Any) -> None:
        (context, leader), (matrix, row, col, slot) = launch_context(), map(as_index, scalars)
        ptx(EXPECT_BYTES, leader, barriers[index].get_ptr(), constant(size))
        strips = mgpu.memref_reshape(shared, (slots, rows // height, height, SLAB_COLS))
        context.async_copy(
            src_ref=memory,
            dst_ref=mgpu.memref_slice(strips, (slot, first // height)),
            gmem_slice=(matrix, mgpu.ds(row, height), mgpu.ds(col, SLAB_COLS)),
            swizzle=128,
            barrier=barriers[index],
            arrive=False,
            predicate=leader,
            collective=gpu.Dimension.x if multicast else None,
        )

    emit(build, source, unswizzled(stages), barriers, index, *corner, slot)


def as_index(value: ir.Value) -> ir.Value:
    return arith.index_cast(ir.IndexType.get(), value)


def _arrive_once_twin(barriers: Ref, index: Array, where: Any = True) -> None:
    plgpu.commit_smem()  # This stands for the wgmma that has consumed what the threads read.
    plgpu.barrier_arrive(barriers.at[index], predicate=jnp.asarray(where))


@with_twin(_arrive_once_twin)
def arrive_once(barriers: Ref, index: Array, where: Any = True) -> None:
    """Arrives once on a cluster's barrier. `barrier_arrive` would elect a thread at every call."""

    def build(barriers: Any, index: ir.Value, where: ir.Value, first: ir.Value) -> None:
        barrier = barriers[index]
        if barrier.cluster_mask is None:
            barrier.barrier.arrive(predicate=arith.andi(where, first))
        else:
            barrier.arrive(predicate=where)

    emit(build, barriers, index, where, thread_index() == 0)


def _arrive_twin(barriers: Ref, index: Array) -> None:
    plgpu.commit_smem()
    plgpu.barrier_arrive(barriers.at[index])


@with_twin(_arrive_twin)
def arrive_when_gathered(barriers: Ref, index: Array) -> None:
    """Arrives on `barriers[index]` once every earlier `gather_rows` has landed."""

    def build(barriers: Any, index: ir.Value) -> None:
        ptx("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", barriers[index].get_ptr())

    emit(build, barriers, index)


@with_twin(lambda: None)
def fence_async() -> None:
    """Lets wgmma and TMA read the shared memory that this thread has written or waited for.

    They read through the async proxy, while stores and cp.async write through the generic one, so
    the PTX manual asks for this fence. After cp.async the readers issue it, since the writers never
    wait for their copies. The interpreter knows only a writer's fence, from `_arrive_twin`.
    """

    def build() -> None:
        ptx("fence.proxy.async.shared::cta;")

    emit(build)


@with_twin(lambda where: None)
def mark_last_copy_streamed(where: Any) -> None:
    """If `where` is true, lets L2 evict first what the TMA copy just before this call reads."""

    def build(where: ir.Value) -> None:
        block = ir.InsertionPoint.current.block
        copy: Any = [*filter(_is_tensor_load, block.operations)][-1]
        policies = [
            ptx(f"createpolicy.fractional.L2::evict_{order}.b64 $0, 1.0;", results=[int_type(64)])
            for order in ("first", "normal")
        ]
        policy = arith.select(where, policies[0][0], policies[1][0])
        if isinstance(copy, llvm.InlineAsmOp):
            instruction, operands = copy.asm_string.value.removesuffix(";").split(" [", 1)
            text = f"{instruction}.L2::cache_hint [{operands}, ${len(copy.operands)};"
            ptx(text, *copy.operands, policy)
        else:
            nvvm.cp_async_bulk_tensor_shared_cluster_global(
                copy.dstMem,
                copy.tmaDescriptor,
                list(copy.coordinates),
                copy.mbar,
                [],
                multicast_mask=copy.multicastMask,
                l2_cache_hint=policy,
                predicate=copy.predicate,
            )
        copy.erase()

    emit(build, where)


def _is_tensor_load(op: Any) -> bool:
    """Whether `op` is a TMA load: an NVVM operation in JAX 0.11, and inline PTX in JAX 0.12."""
    if isinstance(op, llvm.InlineAsmOp):
        return bool(re.search(r"cp\.async\.bulk\.tensor\.\dd\.shared", op.asm_string.value))
    return isinstance(op, nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp)
