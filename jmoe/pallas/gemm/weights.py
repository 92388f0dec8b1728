"""A projection's weights, plain or quantised, as a GEMM takes them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jmoe.checks import static
from jmoe.experts import Weight, in_out, layout_of, other_layout, scheme_of
from jmoe.pallas.quant.codecs import stored
from jmoe.pallas.simt.warp import divide
from jmoe.quant.format import Scheme
from jmoe.quant.weight import QuantizedWeight


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Part:
    """The outputs from `offset` on of a matrix, whose `segments` are joined along their inputs.

    A segment is a plain array, or a quantised weight's `Stored` arrays.
    """

    segments: tuple[Any, ...]
    offset: int = static(default=0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """A tile takes the same outputs from each of the `parts`, so that a gate meets its up half.

    Attributes:
        length: The number of inputs in each segment.
        width: The number of outputs in each part.
        offsets: The place of each part among the projection's outputs, as its bias orders them.
        layout: "out_in" if the GEMM sums along the stored rows, and "in_out" if across them.
        scheme: The quantisation, or None for plain arrays.
        shared: Weights that are stored alike, and are a whole number of times as wide or as long.
            Their *slices*, which have the sizes of these matrices, serve the groups that follow.
        start: In a slice, the place of its first input in the stored rows.
    """

    parts: tuple[Part, ...]
    length: int = static()
    width: int = static()
    offsets: tuple[int, ...] = static()
    layout: str = static()
    scheme: Scheme | None = static()
    shared: "Weights | None" = None
    start: Any = None

    @staticmethod
    def of(
        arrays: Sequence[Weight],
        layout: str,
        offsets: tuple[int, ...] = (0,),
        shared: Sequence[Weight] = (),
    ) -> "Weights":
        """Makes a part of each array of a pair, or of each of the `offsets` in one array."""
        first, segments = arrays[0], _segments(arrays)
        if len(arrays) > 1:
            parts = tuple(Part((segment,)) for segment in segments)
        else:
            parts = tuple(Part(segments, offset) for offset in offsets)
        length, outputs = in_out(first, layout)
        width = outputs * len(arrays) // len(parts)
        own = Weights(parts, length, width, offsets, layout_of(first, layout), scheme_of(first))
        if not shared:
            return own
        wider = tuple(offset * in_out(shared[0], layout)[1] // outputs for offset in offsets)
        return dataclasses.replace(own, shared=Weights.of(shared, layout, wider))

    @staticmethod
    def transposed(arrays: Sequence[Weight], layout: str) -> "Weights":
        """The weights that turn the gradient of all the arrays' outputs into that of the inputs."""
        first, parts = arrays[0], (Part(_segments(arrays)),)
        (width, length), layout = in_out(first, layout), other_layout(layout_of(first, layout))
        return Weights(parts, length, width, (0,), layout, scheme_of(first))

    @property
    def count(self) -> int:
        """The number of matrices, without the shared ones."""
        return jax.tree.leaves(self.parts)[0].shape[0]

    def slice_of(self, group: Array) -> tuple[Array, Any, Any]:
        """The shared matrix that a group from `count` on takes, and its first output and input."""
        assert self.shared is not None
        across, along = self.shared.width // self.width, self.shared.length // self.length
        matrix, number = divide(group - self.count, across * along)
        if across > 1:
            return matrix, number * self.width, 0
        return matrix, 0, number * self.length if along > 1 else 0

    def for_group[T](self, group: Array, visit: Callable[[Self, Array], T]) -> T:
        """`visit(weights, index)` for the weights that hold a group's matrix."""
        if (shared := self.shared) is None:
            return visit(self, group)

        def visit_slice() -> T:
            matrix, output, start = self.slice_of(group)
            parts = tuple(Part(part.segments, part.offset + output) for part in shared.parts)
            return visit(dataclasses.replace(self, parts=parts, start=start), matrix)

        return lax.cond(group < self.count, lambda: visit(self, group), visit_slice)

    def steps(self, depth: int) -> int:
        """The number of steps in a main loop. Each segment starts with a new step."""
        return len(self.parts[0].segments) * pl.cdiv(self.length, depth)

    def locate(self, step: Array, depth: int) -> tuple[Array, Array]:
        """A step's segment, and its first input in that segment."""
        if len(self.parts[0].segments) == 1:
            return jnp.int32(0), step * depth if self.start is None else step * depth + self.start
        segment, step = divide(step, pl.cdiv(self.length, depth))
        return segment, step * depth

    def first_column(self, step: Array, depth: int) -> Array:
        """The column of the rows at which a step starts. The segments' columns adjoin."""
        if self.is_aligned(depth):
            return step * depth
        segment, first = self.locate(step, depth)
        return segment * self.length + first

    def is_aligned(self, depth: int) -> bool:
        """Whether every step starts at a multiple of `depth`."""
        return len(self.parts[0].segments) == 1 or self.length % depth == 0


def _segments(arrays: Sequence[Weight]) -> tuple[Any, ...]:
    return tuple(stored(w) if isinstance(w, QuantizedWeight) else w for w in arrays)
