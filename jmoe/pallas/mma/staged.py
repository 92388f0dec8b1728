"""What a main loop and a kind of weights need of each other."""

import abc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from jax import Array

from jmoe.pallas.gemm.rows import Rows
from jmoe.pallas.gemm.schedule import Work
from jmoe.pallas.gemm.tile import Tile
from jmoe.pallas.gemm.weights import Weights
from jmoe.pallas.simt.intrinsics import Ref
from jmoe.quant.format import Scheme

# Given a step and its slot, yields the thread's share of the left operands: for each run of inputs
# in turn, one for each block of outputs.
Operands = Callable[[Array, Array], Iterator[Array]]


class Copier(Protocol):
    """How a generation starts the copies that fill one slot."""

    def copy_box(
        self, source: Ref, corner: tuple[Any, Any, Any], stages: Ref, first: int, height: int
    ) -> None:
        """Fills `height` rows of the slot, from row `first`, with the box at `source[corner]`.

        What lies outside that matrix of `source` becomes zeros.
        """

    def once(self, copy: Callable[[], None]) -> None:
        """Calls `copy` in one of the block's warpgroups."""


class Steps(Protocol):
    """The steps of one tile, as a generation runs them."""

    @property
    def asynchronous(self) -> bool:
        """Whether a product runs on by itself. If not, a branch in the decoding would stall it."""

    def sum_products(self, run: "TileRun", operands: Operands) -> list[Array]:
        """Multiplies the operands by the staged rows, into [64 outputs, height] float32 blocks."""


class TileRun[S: Steps](NamedTuple):
    """A consumer's run through the inputs of one tile, of which it multiplies `height` rows."""

    tile: Tile
    work: Work
    height: int
    steps: S
    rows: Rows
    weights_smem: Any
    rows_smem: Ref
    row_scales_smem: Ref | None = None  # [stages, rows, promotions], for rows with block scales.


class StagedWeights(Weights, abc.ABC):
    """Weights that know how to pass through shared memory to the tensor cores."""

    @abc.abstractmethod
    def stages_type(self, tile: Tile, stages: int) -> Any:
        """The shared memory to allocate, as a pytree."""

    @classmethod
    @abc.abstractmethod
    def stage_bytes(cls, tile: Tile, scheme: Scheme | None) -> int:
        """The most bytes that one stage of `stages_type` takes."""

    @abc.abstractmethod
    def copy(self, tile: Tile, work: Work, k: Array, stages: Any, slot: Array, copier: Any) -> None:
        """Starts to fill a slot with the weights of step `k`, by the generation's `Copier`."""

    @abc.abstractmethod
    def multiply(self, run: TileRun) -> list[Array]:
        """The product in float32, as [64 outputs, height] blocks."""
