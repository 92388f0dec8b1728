"""What a weight format provides, and the steps that the formats share."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


@dataclasses.dataclass(frozen=True)
class Scheme:
    """Everything static about a quantised weight but its sizes."""

    format: str
    _: dataclasses.KW_ONLY
    group: int = 0  # How many inputs share a scale, or 0 for all.
    scale_dtype: str = "float32"
    signed: bool = False  # Whether the values are int8, with no zero point.
    zeros: bool = False  # Whether zero points are stored, and not implied.
    # Whether each half of the outputs has its own scale, global scale or blocks.
    halves: bool = False
    static: bool = False  # Whether activations are quantised by a fixed `input_scale`.
    prepared: bool = False  # Whether the codes are in the order of `prepared.py`.
    w4a8: bool = False  # Whether these 4-bit weights may multiply fp8 activations.

    @property
    def fp8(self) -> bool:
        """Whether the weights are e4m3."""
        return self.format.startswith("fp8")

    @property
    def rows(self) -> "Scheme | None":
        """The format to which the rows that meet this weight may be rounded, or None."""
        if not self.fp8:
            return Scheme("fp8_channel") if self.w4a8 else None
        format = "fp8_block" if self.group else "fp8_channel"
        return Scheme(format, group=self.group, static=self.static)

    def __str__(self) -> str:
        """The scheme's name. Saved tuning tables hold it, so it must not change.

        It leaves out the order of the codes, so that one entry serves both.
        """
        names = "signed", "zeros", "halves", "static", "w4a8"
        flags = [name for name in names if getattr(self, name)]
        group = [f"g{self.group}"] if self.group else []
        return "/".join([self.format, *group, self.scale_dtype, *flags])


class Parts(NamedTuple):
    """The arrays that have an entry for each expert, or one expert's entries."""

    values: Array
    scales: Array
    zeros: Array | None = None
    global_scale: Array | None = None


class Format(Protocol):
    """How one weight format is checked, encoded and decoded in plain JAX."""

    @property
    def name(self) -> str: ...

    @property
    def packing(self) -> int:
        """How many weights one element of `values` holds."""

    @property
    def extras(self) -> tuple[str, ...]:
        """The names of the optional arrays that the format takes."""

    def scheme(self, parts: Parts, halves: bool | None) -> Scheme:
        """Checks the arrays of all the experts, and returns their scheme.

        `halves` decides where the shapes fit both with and without halves.
        """

    def plan(
        self, shape: tuple[int, int], dtype: DTypeLike, group: int | None, halves: bool
    ) -> Scheme:
        """The scheme in which to quantise matrices [out, in]."""

    def encode(self, matrix: Array, scheme: Scheme) -> Parts:
        """Rounds one expert's float32 [out, in] to the nearest values."""

    def decode(self, parts: Parts, scheme: Scheme) -> Array:
        """Decodes one expert's arrays to float32 [out, in]."""


def check_part(
    format: str,
    name: str,
    array: Any,
    dtypes: Sequence[str],
    shapes: Sequence[tuple[int, ...]] | None = None,
) -> None:
    """Raises unless `array` is given, and has one of the `dtypes` and one of any `shapes`."""
    expected = " or ".join(dtypes)
    if shapes is not None:
        expected += " of shape " + " or ".join(map(str, dict.fromkeys(shapes)))
    if array is None:
        raise ValueError(f'"{format}" needs {name}: {expected}.')
    came = f"{jnp.dtype(array.dtype).name} of shape {tuple(array.shape)}"
    message = f'For "{format}", {name} must be {expected}, got {came}.'
    if jnp.dtype(array.dtype).name not in dtypes:
        raise TypeError(message)
    if shapes is not None and tuple(array.shape) not in shapes:
        raise ValueError(message)


def check_fixed_group(format: str, group: int | None, fixed: int) -> None:
    if group is not None and group != fixed:
        has = f"groups of {fixed}" if fixed else "no groups"
        raise ValueError(f'"{format}" has {has}, got group={group}. Leave group out.')


def whole_halves(count: int, outputs: int) -> list[tuple[int, ...]]:
    """The shapes of a scale for each expert, or for each half of its outputs."""
    return [(count,)] if outputs % 2 else [(count,), (count, 2)]


def group_count(length: int, group: int) -> int:
    """The number of groups that cover `length` elements. A `group` of 0 covers them all."""
    return -(-length // group) if group else 1


def largest(array: Array, group: int, axis: int = -1) -> Array:
    """The largest float32 magnitude in each run of `group` along `axis`. The last may be short."""
    # As integers, magnitudes keep their order and NaN is largest. XLA's float maximum may drop a
    # NaN.
    runs = jnp.moveaxis(lax.bitcast_convert_type(jnp.abs(array), jnp.int32), axis, -1)
    *others, length = runs.shape
    count, group = group_count(length, group), group or length
    runs = jnp.pad(runs, [(0, 0)] * len(others) + [(0, count * group - length)])
    found = jnp.moveaxis(runs.reshape(*others, count, group).max(axis=-1), -1, axis)
    return lax.bitcast_convert_type(found, jnp.float32)


def largest_overall(array: Array, halves: bool) -> Array:
    """The largest magnitude in a matrix, [], or in each half of its rows, [2]."""
    return largest(array.reshape((2, -1) if halves else -1), 0)[..., 0]


def spread(scales: Array, group: int, length: int, axis: int = -1) -> Array:
    """Repeats each entry along `axis` for the run that it stands for."""
    return lax.slice_in_dim(jnp.repeat(scales, group or length, axis), 0, length, axis=axis)


def by_output(scales: Array, outputs: int) -> Array:
    """Each output's scale, [out, 1], from one scale, one for each half or one for each output."""
    return jnp.repeat(scales.reshape(-1, 1), outputs // scales.size, axis=0)


def divide(array: Array, scales: Array) -> Array:
    """`array / scales`, with zeros where a scale is zero."""
    # The test for NaN changes no quotient. It keeps the divisor from being a mere broadcast, by
    # whose reciprocal XLA would multiply on a CPU, so that shapes would decide how ties fall.
    return jnp.where(scales == 0, 0, array / jnp.where((scales == 0) | jnp.isnan(array), 1, scales))


def narrow(array: Array, dtype: DTypeLike) -> Array:
    """A cast that saturates, and that XLA cannot skip when the result is widened again."""
    limit = float(jnp.finfo(dtype).max)
    return lax.optimization_barrier(jnp.clip(array, -limit, limit).astype(dtype))


def as_bytes(array: Array) -> Array:
    """Views an fp8 array as uint8, and leaves others alone.

    Slicing needs this, because XLA on a CPU widens all of an fp8 array to reach a part of it.
    """
    is_fp8 = array.dtype == jnp.float8_e4m3fn
    return lax.bitcast_convert_type(array, jnp.uint8) if is_fp8 else array


def pack_nibbles(codes: Array) -> Array:
    """Packs two codes into each byte along the last axis, with the even one in the low bits."""
    codes = codes.astype(jnp.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(packed: Array) -> Array:
    return jnp.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)
