"""The bit operations with which quantised weights are decoded."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jmoe.pallas.simt.intrinsics.conversions import E4M3_LIFT, E4M3_SM, e4m3_to_halves
from jmoe.pallas.simt.intrinsics.primitive import (
    elements,
    emit,
    int_type,
    targets_sm,
    value_type,
    vector_of,
    widen_e4m3,
    with_twin,
)


def _each_word(text: str, *vectors: Array) -> Array:
    """Applies an instruction from `$1`, `$2`, ... to `$0` along some int32 thread vectors."""

    def build(*vectors: ir.Value) -> list[ir.Value]:
        operands = zip(*map(elements, vectors), strict=True)
        done = [mgpu_utils.inline_ptx(text, *each, result_types=int_type()) for each in operands]
        return [vector_of(done)]

    result = value_type(jnp.int32, vectors[0].shape[1])
    return emit(build, *vectors, results=[result], pure=True)[0]


def _pick_bytes_twin(low: Array, high: Array, picks: Array) -> Array:
    def picked(i: int) -> Array:
        pick = picks >> 4 * i
        byte = jnp.where(pick & 4, high, low) >> 8 * (pick & 3) & 0xFF
        return jnp.where(pick & 8, (byte >> 7) * 0xFF, byte) << 8 * i

    return picked(0) | picked(1) | picked(2) | picked(3)


@with_twin(_pick_bytes_twin)
def _pick_bytes(low: Array, high: Array, picks: Array) -> Array:
    return _each_word("prmt.b32 $0, $1, $2, $3;", low, high, picks)


def pick_bytes(low: Array | int, high: Array | int, picks: Array | int) -> Array:
    """Words whose bytes are chosen from the eight of `low` and `high`, by `picks`' low nibbles.

    A nibble's top bit must be clear. At least one operand must be a thread vector.
    """
    return _pick_bytes(*jnp.broadcast_arrays(*map(jnp.int32, (low, high, picks))))


@with_twin(lambda words, mask, flips: words & mask ^ flips)
def mask_and_flip(words: Array, mask: int, flips: int) -> Array:
    """`words & mask ^ flips` for a thread vector, in one instruction where LLVM emits two."""
    return _each_word(f"lop3.b32 $0, $1, {mask}, {flips}, 0x6A;", words)


@with_twin(lambda words: (words << 24 >> 24) & 0xFFFF | (words << 16 >> 24) << 16)
def _spread_bytes(words: Array) -> Array:
    """The two low bytes of each int32, sign-extended into its two halves."""
    return _each_word("prmt.b32 $0, $1, $1, 0x9180;", words)


def _split_twin(words: Array, dtype: Any, factors: Any = None) -> Array:
    if jnp.dtype(dtype).itemsize == 1:
        halves = lax.bitcast_convert_type(words.astype(jnp.uint16), dtype).astype(jnp.float16)
        return halves.reshape(len(words), -1)
    bits = lax.bitcast_convert_type(words, jnp.uint16).reshape(len(words), -1)
    values, info = lax.bitcast_convert_type(bits, dtype), jnp.finfo(dtype)
    if factors is None:
        return values
    # XLA's arithmetic flushes subnormal numbers to zero, so they are scaled from their bits.
    steps = (bits & 0x7FFF).astype(jnp.float32) * 2.0**-info.nmant
    steps *= lax.optimization_barrier(jnp.float32(factors) * 2.0**info.minexp)
    subnormal = jnp.where(bits >> 15, -steps, steps).astype(dtype)
    return jnp.where(bits & 0x7FFF < 1 << info.nmant, subnormal, values * factors)


@with_twin(_split_twin)
def _split(words: Array, dtype: Any, factors: Any = None) -> Array:
    narrow = jnp.dtype(dtype).itemsize == 1
    result = value_type(jnp.float16 if narrow else dtype, 2 * words.shape[1])

    def build(words: ir.Value) -> list[ir.Value]:
        if narrow:
            words = vector_of([widen_e4m3(word) for word in elements(words)])
        element = mgpu_utils.dtype_to_ir_type(result.dtype)
        return [llvm.bitcast(ir.VectorType.get(result.shape[1:], element), words)]

    [values] = emit(build, words, results=[result], pure=True)
    return values if factors is None else values * factors


def split(words: Array, dtype: Any, factors: Any = None) -> Array:
    """The two floats in each int32 of a thread vector, the low one first, times any `factors`.

    A subnormal float may be multiplied only through `factors`, since the interpreter would flush it
    to zero elsewhere. e4m3 floats lie in the two low bytes, and are returned as float16.
    """
    if jnp.dtype(dtype).itemsize > 1 or targets_sm(E4M3_SM):
        return _split(words, dtype, factors)
    values = _split(e4m3_to_halves(_spread_bytes(words)), jnp.float16, E4M3_LIFT)
    return values if factors is None else values * factors


def _split_and_add_twin(words: Array, factors: Array, terms: Array) -> Array:
    steps = lax.bitcast_convert_type(words, jnp.uint16).reshape(len(words), -1).astype(jnp.float32)
    info = jnp.finfo(jnp.bfloat16)
    unit = lax.optimization_barrier(jnp.float32(factors) * 2.0**info.minexp) * 2.0**-info.nmant
    return (steps * unit + jnp.float32(terms)).astype(jnp.bfloat16)


@with_twin(_split_and_add_twin)
def split_and_add(words: Array, factors: Array, terms: Array) -> Array:
    """`split(words, bfloat16, factors) + terms` with one rounding, for halves under 256."""

    def build(values: ir.Value) -> list[ir.Value]:
        return [llvm.bitcast(ir.VectorType.get(words.shape[1:], int_type()), values)]

    result = value_type(jnp.int32, words.shape[1])
    pairs = (emit(build, each, results=[result], pure=True)[0] for each in (factors, terms))
    return split(_each_word("fma.rn.bf16x2 $0, $1, $2, $3;", words, *pairs), jnp.bfloat16)
