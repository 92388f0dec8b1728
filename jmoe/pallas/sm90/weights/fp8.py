"""Weights times fp8 rows, which the tensor cores read straight from the stages."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array

from jmoe.pallas.gemm.tile import MMA_M, Tile
from jmoe.pallas.mma.coefficients import ByToken, own_places
from jmoe.pallas.mma.decoded import DecodedWeights
from jmoe.pallas.mma.ptx import fragment, fragment_offsets, fragment_origin
from jmoe.pallas.mma.staged import TileRun
from jmoe.pallas.mma.stored import StoredWeights
from jmoe.pallas.quant.codecs import NIBBLE_CODECS
from jmoe.pallas.simt import intrinsics
from jmoe.pallas.sm90 import ptx
from jmoe.pallas.sm90.gather import promotions, scale_steps
from jmoe.pallas.sm90.ptx import FP8_DEPTH
from jmoe.pallas.sm90.swapped import Side, sum_blocks
from jmoe.quant.format import Scheme

# For each block, its products of 128 inputs that are in flight, each with the weights' scales.
Products = Iterator[list[tuple[Array, list[Array]]]]


class Fp8Weights(StoredWeights):
    """Weights that the tensor cores multiply in fp8.

    The product of each 128 inputs is added in float32 outside the tensor cores, whose own fp8 sums
    keep only about 14 bits. Block scales are applied at that addition, and other scales at the end.
    """

    @classmethod
    def stage_bytes(cls, tile: Tile, scheme: Scheme | None) -> int:
        # Each product has one float32 block scale for every 32 outputs.
        return tile.span * tile.depth + promotions(tile) * tile.span // 8

    def multiply(self, run: TileRun) -> list[Array]:
        if run.tile.swapped:
            return self._multiply_swapped(run)
        places, by_output = own_places(run.tile, len(self.parts)), self._outer_scales(run)
        by_token = None
        if run.row_scales_smem is None:
            load = functools.partial(run.rows.whole_scale, run.work)
            by_token = ByToken(run.height, run.work, load)

        products = functools.partial(self._products, run, places=places)
        blocks = by_output(_sum_scaled(run, products))
        return by_token.times(blocks) if by_token else blocks

    def _products(self, run: TileRun, k: Array, slot: Array, places: list[Array]) -> Products:
        """Starts a step's products for one block after another."""
        downs = [(down, 0) for down, _ in fragment_offsets(run.height)]
        stages, runs = (run.weights_smem[0], run.rows_smem), range(promotions(run.tile))
        scales = [
            [self._entries(run, k, slot, (place, i * FP8_DEPTH), downs) for i in runs]
            for place in places
        ]
        for block, own in enumerate(scales):
            firsts = run.tile.first_output(block, run.tile.roles()[1]), 0
            yield [(ptx.multiply_fp8(*stages, slot, firsts, run.height, i), own[i]) for i in runs]

    def _multiply_swapped(self, run: TileRun) -> list[Array]:
        def token_scales(k: Array, slot: Array, row: Array, _: int) -> list[Array]:
            joint, within = run.steps.joint_slot(k, scale_steps(run.tile))
            return [intrinsics.load(run.row_scales_smem, joint, row, within)]

        def weight_scales(k: Array, slot: Array, first: Any, count: int) -> list[Array]:
            offsets = [(down, 0) for down in range(0, count, MMA_M)]
            return intrinsics.unpack(*self._entries(run, k, slot, (jnp.int32(first), 0), offsets))

        sides = Side(run.rows_smem, token_scales), Side(run.weights_smem[0], weight_scales)
        return sum_blocks(run.tile, run.steps, *sides, run.work.live_rows, not run.tile.turns)


class NibbleWeights(Fp8Weights):
    """4-bit weights that are converted to e4m3 in registers, and multiplied as fp8 ones are."""

    @classmethod
    def stage_bytes(cls, tile: Tile, scheme: Scheme | None) -> int:
        return DecodedWeights.stage_bytes(tile, scheme)

    def _products(self, run: TileRun, k: Array, slot: Array, places: list[Array]) -> Products:
        codec, col = NIBBLE_CODECS[self.scheme.format], 2 * fragment_origin()[1]
        in_run = ptx.word_offsets(min(run.tile.depth, FP8_DEPTH))

        def start(place: Array, i: int) -> tuple[Array, list[Array]]:
            offsets = [(down, i * FP8_DEPTH + across) for down, across in in_run]
            fours = self._codes(run, slot, (place, col), offsets, 2)
            words, by_row = codec.to_e4m3(fours, self._entries(run, k, slot, (place, 0), offsets))
            product = ptx.multiply_words(words, run.rows_smem, slot, run.height, i)
            if not by_row:
                return product, []
            scales = [by_row[down // 8] for down, _ in fragment_offsets(run.height)]
            return product, [intrinsics.pack(scales)]

        return ([start(place, i) for i in range(promotions(run.tile))] for place in places)


def _sum_scaled(run: TileRun, products: Callable[[Array, Array], Products]) -> list[Array]:
    """Sums the scaled `products(k, slot)` of all the steps into [64, height] blocks."""
    blocks = run.tile.cols // MMA_M

    def step(k: Array, slot: Array, totals: list[Array]) -> list[Array]:
        shared: list[Array] = []
        for block, started in enumerate(products(k, slot)):
            # The rows' scales are loaded while the tensor cores work.
            if block == 0 and run.row_scales_smem is not None:
                # Without this barrier, the compiler would hold up the wgmmas.
                intrinsics.sync_threads("warp")
                shared = ptx.load_columns(run.row_scales_smem, slot, run.height)
                if blocks == 1:  # No later wgmma proves that every warp has finished these loads.
                    intrinsics.sync_threads()
            for i, (product, own) in enumerate(started):
                scales = own + shared[i : i + 1]
                scale = functools.reduce(jnp.multiply, scales) if scales else 1
                totals[block] += ptx.finished(product) * scale
        return totals

    return [*map(fragment, run.steps.fold(step, [intrinsics.zeros(run.height // 2)] * blocks))]
