"""wgmma on e4m3 operands."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from jmoe.pallas.intrinsics.memory import registers
from jmoe.pallas.intrinsics.primitive import (
    THREADS,
    WARPS,
    Ref,
    base_address,
    constant,
    elements,
    emit,
    ptx,
    unswizzled,
    value_type,
    vector_of,
    with_twin,
)


def _multiply_twin(left: Ref, right: Ref, slot: Array, first: Any, height: int) -> Array:
    rows = lax.dynamic_slice_in_dim(left[slot], first, 64).astype(jnp.float32)
    product = rows @ right[slot][:height, : left.shape[2]].astype(jnp.float32).T
    return product.reshape(WARPS, 2, 8, -1, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(THREADS, -1)


@with_twin(_multiply_twin)
def multiply_fp8(left: Ref, right: Ref, slot: Array, first: Any, height: int) -> Array:
    """Starts `left[slot, first : first + 64] @ right[slot, :height].T` for `byte_stages` of e4m3.

    The result is a float32 thread vector, in the order of `fragment_offsets(height)`. Pallas's own
    wgmma would need tiled stages, and would spend an instruction on zeroing each accumulator.
    """
    count, depth = height // 2, left.shape[2]
    instruction = f"wgmma.mma_async.sync.aligned.m64n{height}k32.f32.e4m3.e4m3"

    def describe(name: str, start: int, stages: Ref, k: int) -> str:
        pitch = stages.shape[2]
        swizzle_and_stride = {128: 1, 64: 2}[pitch] << 30 | 8 * pitch // 16
        return f"add.s32 low, ${start}, {k // 16}; mov.b64 {name}, {{low, {swizzle_and_stride}}};"

    text = "wgmma.fence.sync.aligned; "
    for k in range(0, depth, 32):
        text += f"{describe('a', count, left, k)} {describe('b', count + 1, right, k)}"
        text += f" {instruction} {registers(0, count)}, a, b, {int(k > 0)}, 1, 1; "
    text = f"{{ .reg .b64 a, b; .reg .b32 low; {text} wgmma.commit_group.sync.aligned; }}"

    def build(a: ir.Value, b: ir.Value, a_row: ir.Value, b_row: ir.Value) -> list[ir.Value]:
        starts = _start(a, a_row), _start(b, b_row)
        return [vector_of(ptx(text, *starts, results=[ir.F32Type.get()] * count))]

    rows = slot * left.shape[1] + first, slot * right.shape[1]
    results = [value_type(jnp.float32, count)]
    return emit(build, unswizzled(left), unswizzled(right), *rows, results=results)[0]


@with_twin(lambda product: product)
def finished(product: Array) -> Array:
    """The result of `multiply_fp8`, once it may be read."""
    count = product.shape[1]
    moves = " ".join(f"mov.b32 ${i}, ${count + i};" for i in range(count))

    def build(product: ir.Value) -> list[ir.Value]:
        text = f"wgmma.wait_group.sync.aligned 0; {moves}"
        return [vector_of(ptx(text, *elements(product), results=[ir.F32Type.get()] * count))]

    return emit(build, product, results=[value_type(jnp.float32, count)])[0]


def _start(stages: ir.Value, row: ir.Value) -> ir.Value:
    """The low word of wgmma's description of the matrix from `row` of all the stages."""
    base = arith.shrui(arith.andi(base_address(stages), constant(0x3FFFF)), constant(4))
    offset = arith.muli(row, constant(stages.type.shape[-1] // 16))
    return arith.addi(arith.ori(base, constant(1 << 16)), offset)
