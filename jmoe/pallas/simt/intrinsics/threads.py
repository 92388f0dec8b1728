"""Thread scalars and vectors: making them, and exchanging them within a warp."""

from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, nvvm

from jmoe.pallas.simt.intrinsics.primitive import (
    THREADS,
    WARP,
    WARPS,
    Ref,
    constant,
    elements,
    emit,
    int_type,
    ptx,
    value_type,
    vector_of,
    with_twin,
)


def column(value: Any) -> Array:
    """A thread scalar as the interpreter holds it."""
    return jnp.broadcast_to(value, (THREADS, 1))


def _by_warp(value: Array) -> Array:
    return column(value).reshape(WARPS, WARP)


@with_twin(lambda: lax.broadcasted_iota(jnp.int32, (THREADS, 1), 0))
def thread_index() -> Array:
    """Each thread's place in its warpgroup."""

    def build() -> list[ir.Value]:
        return [arith.andi(nvvm.read_ptx_sreg_tid_x(results=[int_type()]), constant(THREADS - 1))]

    return emit(build, results=[value_type(jnp.int32)], pure=True)[0]


@with_twin(column)
def per_thread(value: Any) -> Array:
    """Makes a scalar a thread scalar, as the initial value of a loop that carries one."""
    return jnp.asarray(value)


@with_twin(lambda value: column(value)[0, 0])
def uniform(value: Array) -> Array:
    """A thread scalar that is the same in every thread, as a scalar that may steer control flow."""
    return value


@with_twin(lambda values: jnp.concatenate([column(value) for value in values], axis=1))
def pack(values: Sequence[Array]) -> Array:
    """Thread scalars as one thread vector."""
    result = value_type(values[0].dtype, len(values))
    return emit(lambda *scalars: [vector_of(scalars)], *values, results=[result], pure=True)[0]


def zeros(width: int) -> Array:
    """A float32 thread vector of zeros."""
    return pack([jnp.float32(0)] * width)


@with_twin(lambda values: jnp.split(values, values.shape[1], axis=1))
def unpack(values: Array) -> list[Array]:
    """A thread vector as thread scalars."""
    return emit(elements, values, results=[value_type(values.dtype)] * values.shape[1], pure=True)


def interleave(vectors: Sequence[Array]) -> Array:
    """One thread vector with the first element of each of `vectors`, then the second, and so on."""
    return pack([value for values in zip(*map(unpack, vectors), strict=True) for value in values])


@with_twin(jnp.where)
def select(condition: Array, on_true: Any, on_false: Any) -> Array:
    """`jnp.where` without the fault in its lowering.

    That lowering can lose an integer's sign when only `condition` varies.
    """
    shape = jnp.broadcast_shapes(*map(jnp.shape, (condition, on_true, on_false)))
    dtype = jnp.result_type(on_true, on_false)
    cases = [jnp.broadcast_to(jnp.asarray(case, dtype), shape) for case in (on_true, on_false)]
    result = value_type(dtype, *shape[1:])
    return emit(
        lambda *args: [arith.select(*args)], condition, *cases, results=[result], pure=True
    )[0]


@with_twin(lambda op, values: 1 / values if op == "rcp" else 2.0**values)
def approximate(op: Literal["rcp", "ex2"], values: Array) -> Array:
    """1 / x or 2^x for a float32 thread vector, within two units in the last place."""

    def build(values: ir.Value) -> list[ir.Value]:
        text = f"{op}.approx.ftz.f32 $0, $1;"
        done = [mgpu_utils.inline_ptx(text, x, result_types=x.type) for x in elements(values)]
        return [vector_of(done)]

    return emit(build, values, results=[value_type(jnp.float32, values.shape[1])], pure=True)[0]


def _quotient_twin(values: Array, divisor: Array) -> Array:
    # The barrier keeps XLA from multiplying by the reciprocal instead.
    return lax.div(*lax.optimization_barrier(jnp.broadcast_arrays(values, divisor)))


@with_twin(_quotient_twin)
def quotient(values: Array, divisor: Array) -> Array:
    """A float32 thread scalar or vector over a thread scalar, with the bits of XLA's division.

    On a GPU that is within two units in the last place, and on a CPU it is rounded correctly.
    """

    def build(values: ir.Value, divisor: ir.Value) -> list[ir.Value]:
        def one(x: ir.Value) -> ir.Value:
            return mgpu_utils.inline_ptx(
                "div.full.f32 $0, $1, $2;", x, divisor, result_types=x.type
            )

        is_vector = isinstance(values.type, ir.VectorType)
        return [vector_of([*map(one, elements(values))]) if is_vector else one(values)]

    result = value_type(jnp.float32, *values.shape[1:])
    return emit(build, values, divisor, results=[result], pure=True)[0]


def _shuffle_twin(value: Array, lane: Any) -> Array:
    return jnp.take_along_axis(_by_warp(value), _by_warp(lane) % WARP, axis=1).reshape(THREADS, 1)


@with_twin(_shuffle_twin)
def shuffle(value: Array, lane: Any) -> Array:
    """The 32-bit `value` that thread `lane` % 32 of the same warp holds."""

    def build(value: ir.Value, lane: ir.Value) -> Sequence[ir.Value]:
        return ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", value, lane, results=[value.type])

    return emit(build, value, lane, results=[value_type(value.dtype)])[0]


def _warp_reduce_twin(op: str, value: Array) -> Array:
    return jnp.repeat(getattr(jnp, op)(_by_warp(value), axis=1), WARP)[:, None]


@with_twin(_warp_reduce_twin)
def warp_reduce(op: Literal["min", "max"], value: Array) -> Array:
    """The least or greatest int32 in each warp."""

    def build(value: ir.Value) -> Sequence[ir.Value]:
        return ptx(f"redux.sync.{op}.s32 $0, $1, -1;", value, results=[int_type()])

    return emit(build, value, results=[value_type(jnp.int32)])[0]


@with_twin(jnp.all)
def everywhere(condition: Array) -> Array:
    """Whether a condition holds in the whole warp, and in the interpreter the whole warpgroup."""

    def build(condition: ir.Value) -> Sequence[ir.Value]:
        return ptx("vote.sync.all.pred $0, $1, -1;", condition, results=[int_type(1)])

    return emit(build, condition, results=[value_type(jnp.bool_)])[0]


def _match_twin(value: Array) -> tuple[Array, Array]:
    equal = _by_warp(value)[:, :, None] == _by_warp(value)[:, None, :]
    before, total = (mask.sum(2, dtype=jnp.int32) for mask in (jnp.tril(equal, -1), equal))
    return before.reshape(THREADS, 1), total.reshape(THREADS, 1)


@with_twin(_match_twin)
def match(value: Array) -> tuple[Array, Array]:
    """The number of lower lanes that hold the same int32 as this one, and the warp's total."""

    def build(value: ir.Value) -> Sequence[ir.Value]:
        return ptx(
            "{ .reg .b32 same, lower; match.any.sync.b32 same, $2, -1; popc.b32 $1, same;"
            " mov.b32 lower, %lanemask_lt; and.b32 lower, lower, same; popc.b32 $0, lower; }",
            value,
            results=[int_type()] * 2,
        )

    before, total = emit(build, value, results=[value_type(jnp.int32)] * 2)
    return before, total


@with_twin(lambda scope="warpgroup": None)
def sync_threads(scope: Literal["warp", "warpgroup"] = "warpgroup") -> None:
    """Orders the threads' loads and stores before this point with those after it."""
    emit(mgpu_utils.warp_barrier if scope == "warp" else mgpu_utils.warpgroup_barrier)


def _meet_twin(barrier: Ref, warpgroups: int) -> None:
    if warpgroups > 1:
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)


@with_twin(_meet_twin)
def meet(barrier: Ref | None, warpgroups: int) -> None:
    """`sync_threads` for any warpgroups. Only the interpreter needs a `barrier`, for several."""

    def build() -> None:
        # Barrier 15 is free, since each warpgroup's own barrier is its index plus one.
        ptx(f"bar.sync 15, {warpgroups * THREADS};")

    emit(build)
