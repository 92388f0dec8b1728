"""Loads and stores in global or shared memory, where each thread has its own index.

References are whole, unswizzled arrays. Global offsets are 64 bits wide.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from jmoe.pallas.simt.intrinsics.codes import split
from jmoe.pallas.simt.intrinsics.conversions import E4M3_SM, round_to_e4m3
from jmoe.pallas.simt.intrinsics.primitive import (
    Ref,
    base_address,
    constant,
    elements,
    emit,
    int_type,
    ptx,
    targets_sm,
    value_type,
    vector_of,
    widen_e4m3,
    with_twin,
)
from jmoe.pallas.simt.intrinsics.threads import column, pack, select, unpack, warp_reduce
from jmoe.quant import fp8

_INT32 = jnp.iinfo(jnp.int32)
_WIDEST = 16  # The most bytes that one instruction moves.
_LINE = 128  # The bytes in a cache line.


def _working_type(dtype: Any) -> Any:
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32


def widened(values: Array) -> Array:
    """The array in float32 or saturated int32, as `load` would return its elements."""
    if jnp.issubdtype(values.dtype, jnp.integer) and values.dtype.itemsize >= 4:
        values = jnp.clip(values, max(_INT32.min, jnp.iinfo(values.dtype).min), _INT32.max)
    return values.astype(_working_type(values.dtype))


def positions(ref: Ref, index: Sequence[Any], width: int, where: Any) -> tuple[Array, ...]:
    """Array indices [128, width] of the accessed elements. Idle threads point past the end."""
    *rows, cols = map(column, index)
    places = jnp.broadcast_arrays(*rows, cols + jnp.arange(width))
    outside = jnp.stack([(p < 0) | (p >= n) for p, n in zip(places, ref.shape, strict=True)])

    def fail() -> None:
        raise IndexError(f"A thread indexed outside its array of shape {ref.shape}.")

    pl.when(jnp.any(outside & column(where)))(lambda: jax.debug.callback(fail))
    return tuple(jnp.where(where, p, n) for p, n in zip(places, ref.shape, strict=True))


def _load_twin(ref: Ref, *index: Any, where: Any = True, width: int | None = None) -> Array:
    places = positions(ref, index, width or 1, where)
    if len(index) > 1 and not jnp.ndim(index[0]):  # Other warpgroups may own the other slices.
        ref, places = ref.at[jnp.clip(index[0], 0, ref.shape[0] - 1)], places[1:]
    return widened(ref[...].at[places].get(mode="fill", fill_value=0))


@with_twin(_load_twin)
def load(ref: Ref, *index: Any, where: Any = True, width: int | None = None) -> Array:
    """`ref[index]`, or the aligned run of `width` floats, uint16s or int32s from there.

    Floats come as float32. Integers and booleans come as int32, saturated rather than wrapped. A
    thread whose `where` is false reads nothing, and gets zero.
    """
    if ref.dtype == fp8.E4M3 and width and width > 2:
        pairs = _load_as("uint16", ref, index, where, width // 2)
        return split(pairs, fp8.E4M3).astype(jnp.float32)
    if ref.dtype != fp8.E4M3 or targets_sm(E4M3_SM):
        return _load_as(ref.dtype, ref, index, where, width)
    codes = _load_as(f"uint{8 * (width or 1)}", ref, index, where, None)
    values = split(pack([codes]), fp8.E4M3).astype(jnp.float32)
    return values if width else unpack(values)[0]


def _load_as(dtype: Any, ref: Ref, index: Sequence[Any], where: Any, width: int | None) -> Array:
    dtype, stored = jnp.dtype(dtype), jnp.dtype(ref.dtype)
    size = dtype.itemsize * (width or 1)

    def build(memory: ir.Value, where: ir.Value, *index: ir.Value) -> list[ir.Value]:
        space, address = locate(memory, stored, index)
        words: list[ir.Value] = []
        for offset in range(0, size, _WIDEST):
            suffix, count = _access(min(size, _WIDEST))
            zero = "".join(f"mov.b32 ${i}, 0; " for i in range(count))
            source = f"[${count + 1} + {offset}]"
            text = f"{zero}@${count} ld.{space}.{suffix} {registers(0, count)}, {source};"
            words += ptx(text, where, address, results=[int_type()] * count)
        return [_widen(words, dtype, width)]

    return emit(build, ref, where, *index, results=[value_type(_working_type(dtype), width)])[0]


def _store_twin(ref: Ref, *index: Any, value: Any, where: Any = True, run: int = 1) -> None:
    values = value if jnp.ndim(value) else column(value)
    places = positions(ref, index, values.shape[1], where)
    if ref.dtype == fp8.E4M3:
        values = jnp.clip(values, -fp8.LARGEST, fp8.LARGEST)
    active = column(where)[::run, 0]
    leaders = run * jnp.argsort(~active)

    @pl.loop(0, active.sum())
    def _(i: Array) -> None:
        *row, col = (p[leaders[i], 0] for p in places)
        piece = lax.dynamic_slice_in_dim(values, leaders[i], run).reshape(-1)
        ref[(*row, pl.ds(col, piece.size))] = piece.astype(ref.dtype)


@with_twin(_store_twin)
def store(ref: Ref, *index: Any, value: Any, where: Any = True, run: int = 1) -> None:
    """Rounds `value`, a thread scalar or vector, to the dtype of `ref` and writes it at `index`.

    e4m3 saturates, and is stored alone or in vectors of four or more. Integers wrap.

    `run` only saves the interpreter time. It promises that each `run` neighbouring threads either
    all write, to contiguous memory, or are all idle.
    """
    dtype = jnp.dtype(ref.dtype)
    value = jnp.asarray(value, _working_type(dtype))
    if dtype == fp8.E4M3 and not targets_sm(E4M3_SM):
        dtype, value = jnp.dtype(jnp.uint8), round_to_e4m3(value)

    def build(memory: ir.Value, where: ir.Value, value: ir.Value, *index: ir.Value) -> None:
        space, address = locate(memory, dtype, index)
        words, size = _narrow(value, dtype)
        suffix, count = _access(min(size, _WIDEST))
        for first in range(0, len(words), count):
            text = f"@$0 st.{space}.{suffix} [$1 + {4 * first}], {registers(2, count)};"
            ptx(text, where, address, *words[first : first + count])

    emit(build, ref, where, value, *index)


def _assign_twin(ref: Ref, *index: Any, value: Any, where: Any) -> None:
    values = value if jnp.ndim(value) else column(value)
    ref[...] = ref[...].at[positions(ref, index, values.shape[1], where)].set(values, mode="drop")


@with_twin(_assign_twin)
def assign(ref: Ref, *index: Any, value: Any, where: Any) -> None:
    """`store` to a table that no other warpgroup is using. The interpreter does it in one step."""
    store(ref, *index, value=value, where=where)


def _increment_twin(ref: Ref, *index: Any, where: Any) -> None:
    ref[...] = ref[...].at[positions(ref, index, 1, where)].add(1, mode="drop")


@with_twin(_increment_twin)
def increment(ref: Ref, *index: Any, where: Any) -> None:
    """Adds one to the int32 `ref[index]`, atomically."""

    def build(memory: ir.Value, where: ir.Value, *index: ir.Value) -> None:
        space, address = locate(memory, jnp.dtype(jnp.int32), index)
        ptx(f"@$0 red.{space}.add.s32 [$1], 1;", where, address)

    emit(build, ref, where, *index)


def _prefetch_twin(ref: Ref, *index: Any, where: Any) -> None:
    positions(ref, index, 1, where)


@with_twin(_prefetch_twin)
def prefetch(ref: Ref, *index: Any, where: Any) -> None:
    """Asks for the cache line that holds `ref[index]` to be brought into L2."""
    dtype = jnp.dtype(ref.dtype)

    def build(memory: ir.Value, where: ir.Value, *index: ir.Value) -> None:
        ptx("@$0 prefetch.global.L2 [$1];", where, locate(memory, dtype, index)[1])

    emit(build, ref, where, *index)


def _prefetch_run_twin(ref: Ref, *index: Any, count: Array, where: Any) -> None:
    positions(ref, index, 1, where)
    first = sum(i * math.prod(ref.shape[axis + 1 :]) for axis, i in enumerate(index))
    last = first + count - 1
    positions(ref, (last // math.prod(ref.shape[1:]), *[0] * (len(index) - 1)), 1, where)


@with_twin(_prefetch_run_twin)
def prefetch_run(ref: Ref, *index: Any, count: Array, where: Any) -> None:
    """`prefetch` for `count` elements from `ref[index]` on. Both ends must be 16-byte aligned."""
    dtype = jnp.dtype(ref.dtype)

    if not targets_sm(90):  # No bulk prefetch, so each thread asks for its lines one by one.
        *row, col = index
        longest = warp_reduce("max", select(where, count, 0))

        @pl.loop(0, longest, step=_LINE // dtype.itemsize)
        def _(done: Array) -> None:
            prefetch(ref, *row, col + done, where=where & (done < count))

        return

    def build(memory: ir.Value, where: ir.Value, size: ir.Value, *index: ir.Value) -> None:
        address = locate(memory, dtype, index)[1]
        ptx("@$0 cp.async.bulk.prefetch.L2.global [$1], $2;", where, address, size)

    emit(build, ref, where, count * dtype.itemsize, *index)


def locate(memory: ir.Value, dtype: Any, index: Sequence[ir.Value]) -> tuple[str, ir.Value]:
    """The PTX state space and the address of `memory[index]`."""
    base = base_address(memory)
    bits = base.type.width
    offset = constant(0, bits)
    for position, size in zip(index, memory.type.shape, strict=True):
        wide = position if bits == 32 else arith.extui(base.type, position)
        offset = arith.addi(arith.muli(offset, constant(size, bits)), wide)
    address = arith.addi(base, arith.muli(offset, constant(dtype.itemsize, bits)))
    return "shared" if bits == 32 else "global", address


def _access(size: int) -> tuple[str, int]:
    """The type suffix of an access to `size` bytes, and how many 32-bit registers it fills."""
    return (f"v{size // 4}.b32", size // 4) if size > 4 else (f"u{8 * size}", 1)


def registers(first: int, count: int) -> str:
    """The PTX operand for `count` registers, numbered from `first`."""
    names = ", ".join(f"${first + i}" for i in range(count))
    return f"{{{names}}}" if count > 1 else names


def _widen(words: Sequence[ir.Value], dtype: Any, width: int | None) -> ir.Value:
    """Converts loaded words that hold `dtype` to float32 or int32."""
    if dtype == fp8.E4M3:
        return _widen([widen_e4m3(words[0])], jnp.dtype(jnp.float16), width)
    bits = 8 * dtype.itemsize
    raw = vector_of(words) if len(words) > 1 else words[0]
    if bits * (width or 1) < 32:
        raw = arith.trunci(int_type(bits), raw)
    if jnp.issubdtype(dtype, jnp.floating):
        stored, wanted = map(mgpu_utils.dtype_to_ir_type, (dtype, jnp.float32))
        if width:
            stored, wanted = (ir.VectorType.get((width,), t) for t in (stored, wanted))
        value = llvm.bitcast(stored, raw)
        return value if bits == 32 else (arith.extf if bits < 32 else arith.truncf)(wanted, value)
    if width:
        value = llvm.bitcast(ir.VectorType.get((width,), int_type(bits)), raw)
        return value if bits == 32 else arith.extui(ir.VectorType.get((width,), int_type()), value)
    value, signed = llvm.bitcast(int_type(bits), raw), jnp.issubdtype(dtype, jnp.signedinteger)
    if bits < 32:
        return (arith.extsi if signed else arith.extui)(int_type(), value)
    value = (arith.minsi if signed else arith.minui)(value, constant(_INT32.max, bits))
    if bits == 32:
        return value
    return arith.trunci(int_type(), arith.maxsi(value, constant(_INT32.min, bits)))


def _narrow(value: ir.Value, dtype: Any) -> tuple[list[ir.Value], int]:
    """A float32 or int32 value as `dtype`: its 32-bit words, and its size in bytes."""
    if dtype == fp8.E4M3 and not isinstance(value.type, ir.VectorType):
        return _narrow(vector_of([value] * 4), dtype)[0], 1
    if dtype == fp8.E4M3:
        text = (
            "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;"
            " cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }"
        )
        fours = itertools.batched(elements(value), 4)
        words = [mgpu_utils.inline_ptx(text, *four, result_types=int_type()) for four in fours]
        return words, 4 * len(words)
    stored, size = mgpu_utils.dtype_to_ir_type(dtype), dtype.itemsize
    if isinstance(value.type, ir.VectorType):
        [width] = value.type.shape
        stored, size = ir.VectorType.get((width,), stored), size * width
    if jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 4:
        value = arith.trunci(stored, value)
    elif dtype.itemsize != 4:
        value = (arith.truncf if dtype.itemsize < 4 else arith.extf)(stored, value)
    if size < 4:
        return [arith.extui(int_type(), llvm.bitcast(int_type(8 * size), value))], size
    return elements(llvm.bitcast(ir.VectorType.get((size // 4,), int_type()), value)), size
