"""wgmma on e4m3 operands."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from jmoe.pallas.mma.ptx.fragments import by_thread
from jmoe.pallas.simt.intrinsics.memory import registers
from jmoe.pallas.simt.intrinsics.primitive import (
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

FP8_DEPTH = 128  # The inputs in one product, unless an operand's rows are shorter.


def _multiply_twin(
    left: Ref, right: Ref, slot: Array, firsts: tuple[Any, Any], width: int, run: int
) -> Array:
    cols = slice(run * FP8_DEPTH, min((run + 1) * FP8_DEPTH, left.shape[2], right.shape[2]))
    a, b = (
        lax.dynamic_slice_in_dim(stages[slot], first, count)[:, cols].astype(jnp.float32)
        for stages, first, count in zip((left, right), firsts, (64, width), strict=True)
    )
    return by_thread(a @ b.T)


@with_twin(_multiply_twin)
def multiply_fp8(
    left: Ref, right: Ref, slot: Array, firsts: tuple[Any, Any], width: int, run: int
) -> Array:
    """Starts `a @ b.T` over the `run`-th 128 inputs of a slot.

    `left` and `right` are `byte_stages` of e4m3. `a` is 64 rows of `left` and `b` is `width` rows
    of `right`, from their `firsts`. The result is a float32 thread vector, in the order of
    `fragment_offsets(width)`. Pallas's own wgmma would need tiled stages, and would spend an
    instruction on zeroing each accumulator.
    """
    count, pitches = width // 2, (left.shape[2], right.shape[2])

    def operands(k: int) -> tuple[str, str]:
        setups = (_describe(n, count + i, pitches[i], run, k) for i, n in enumerate("ab"))
        return " ".join(setups), "a"

    text = _product(width, min(*pitches, FP8_DEPTH), operands)

    def build(a: ir.Value, b: ir.Value, *rows: ir.Value) -> list[ir.Value]:
        starts = map(_start, (a, b), rows, pitches)
        return [vector_of(ptx(text, *starts, results=[ir.F32Type.get()] * count))]

    rows = slot * left.shape[1] + firsts[0], slot * right.shape[1] + firsts[1]
    results = [value_type(jnp.float32, count)]
    return emit(build, unswizzled(left), unswizzled(right), *rows, results=results)[0]


def word_offsets(depth: int) -> list[tuple[int, int]]:
    """The row and column of each word of a left operand in registers.

    They count from the row of `fragment_origin`, and from twice its column.
    """
    return [(row, col) for col in range(0, depth, 16) for row in (0, 8)]


def _multiply_words_twin(words: Array, right: Ref, slot: Array, width: int, run: int) -> Array:
    values = lax.bitcast_convert_type(words, right.dtype).astype(jnp.float32)
    a = values.reshape(WARPS, 8, 4, -1, 2, 4).transpose(0, 4, 1, 3, 2, 5).reshape(64, -1)
    b = right[slot][:width, run * FP8_DEPTH :][:, : a.shape[1]].astype(jnp.float32)
    return by_thread(a @ b.T)


@with_twin(_multiply_words_twin)
def multiply_words(words: Array, right: Ref, slot: Array, width: int, run: int) -> Array:
    """`multiply_fp8` for an `a` in registers, as int32s in the order of `word_offsets`.

    `words` must not be a loop's carry that is updated before `finished`. ptxas would then reuse
    their registers while the tensor cores still read them, and give no warning.
    """
    count, pitch = width // 2, right.shape[2]

    def operands(k: int) -> tuple[str, str]:
        return _describe("b", count, pitch, run, k), registers(count + 1 + k // 8, 4)

    def build(words: ir.Value, b: ir.Value, row: ir.Value) -> list[ir.Value]:
        inputs = _start(b, row, pitch), *elements(words)
        return [vector_of(ptx(text, *inputs, results=[ir.F32Type.get()] * count))]

    text, results = _product(width, 8 * words.shape[1], operands), [value_type(jnp.float32, count)]
    return emit(build, words, unswizzled(right), slot * right.shape[1], results=results)[0]


@with_twin(lambda product: product)
def finished(product: Array) -> Array:
    """Waits for the result of `multiply_fp8`, and returns it ready to be read."""
    count = product.shape[1]
    moves = " ".join(f"mov.b32 ${i}, ${count + i};" for i in range(count))

    def build(product: ir.Value) -> list[ir.Value]:
        text = f"wgmma.wait_group.sync.aligned 0; {moves}"
        return [vector_of(ptx(text, *elements(product), results=[ir.F32Type.get()] * count))]

    return emit(build, product, results=[value_type(jnp.float32, count)])[0]


def _product(width: int, depth: int, operands: Callable[[int], tuple[str, str]]) -> str:
    """The PTX of one product. `operands(k)` gives the code that sets up a wgmma, and its `a`."""
    instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k32.f32.e4m3.e4m3"
    text = "wgmma.fence.sync.aligned; "
    for k in range(0, depth, 32):
        setup, left = operands(k)
        text += f"{setup} {instruction} {registers(0, width // 2)}, {left}, b, {int(k > 0)}, 1, 1; "
    return f"{{ .reg .b64 a, b; .reg .b32 low; {text} wgmma.commit_group.sync.aligned; }}"


def _describe(name: str, operand: int, pitch: int, run: int, k: int) -> str:
    """The PTX that makes the descriptor for input `k` of a run, from an operand's `_start`."""
    swizzle_and_stride = (2 if pitch < FP8_DEPTH else 1) << 30 | 8 * pitch // 16
    start = f"add.s32 low, ${operand}, {(8 * FP8_DEPTH * run + k) // 16};"
    return f"{start} mov.b64 {name}, {{low, {swizzle_and_stride}}};"


def _start(stages: ir.Value, row: ir.Value, pitch: int) -> ir.Value:
    """The low word of wgmma's descriptor for the matrix at `row`, counted over all the stages."""
    base = arith.shrui(arith.andi(base_address(stages), constant(0x3FFFF)), constant(4))
    offset = arith.muli(row, constant(pitch // 16))
    return arith.addi(arith.ori(base, constant(1 << 16)), offset)
