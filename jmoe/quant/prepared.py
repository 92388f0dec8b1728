"""The order into which `Experts.prepare` puts 4-bit codes, so that few instructions decode them.

A row is reordered in runs of 32 codes, which stay in their 16 bytes. The tensor cores want bytes t,
t + 4, t + 8 and t + 12 of a run in one thread, so those four *pairs* become the run's 32-bit word
t. A pair's even code goes to the word's low half, and its odd code to the same bits of the high
half. One shift and one mask then give both weights of a pair in the halves of a register.

An integer's half has the codes in order. An e2m1 half has their bits where bfloat16 wants them:

    bit     15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
    pair     0  3  3  1  3  3  2  0  0  0  1  1  1  2  2  2
            sign     sign     sign

Shifts by 0, 3 and 6 bring the first three pairs to `E2M1_BITS`. No shift does that for the four
bits that are left, but a product with `SPARE_FACTOR` maps their 16 values onto the 16 codes.
"""

import functools
import operator
from typing import Any

import numpy as np

RUN = 32  # The codes that are reordered among themselves.
PAIRS = 4  # The pairs in a word, and the words in a run.
E2M1_BITS = 0x81C0  # A bfloat16's sign, its exponent's two lowest bits, and its mantissa's highest.
E2M1_SHIFTS = 0, 3, 6
SPARE_SHIFT, SPARE_BITS, SPARE_FACTOR = 10, 0b11011, 2208


@functools.cache
def _halves(format: str) -> np.ndarray:
    """[pair, code]: the bits that a code sets in its half of a word."""
    codes = np.arange(16)
    if format == "int4":
        return np.stack([codes << 4 * pair for pair in range(PAIRS)])
    placed = (codes & 8) << 12 | (codes & 7) << 6
    spare = codes & 3 | (codes & 12) << 1  # Every value of `SPARE_BITS`.
    last = spare[np.argsort(spare * SPARE_FACTOR & E2M1_BITS)] << SPARE_SHIFT
    return np.stack([*(placed >> shift for shift in E2M1_SHIFTS), last])


def word_table(format: str) -> np.ndarray:
    """int32 [pair, byte]: the bits that a checkpoint's byte sets in its word."""
    halves, (odd, even) = _halves(format), np.divmod(np.arange(256), 16)
    return (halves[:, even] | halves[:, odd] << 16).astype(np.int32)


def code_table(format: str) -> np.ndarray:
    """int32 [high byte, low byte]: the codes in such a half of a word, one to a byte."""
    codes = np.indices((16,) * PAIRS, np.uint8).reshape(PAIRS, -1)
    halves = np.take_along_axis(_halves(format), codes, axis=1).sum(axis=0)
    return codes.T[np.argsort(halves)].view(np.int32).reshape(256, 256)


def reordered(values: Any, table: Any) -> Any:
    """Prepares a checkpoint's bytes [..., n] by a `word_table`. Both may be JAX's or torch's."""
    runs = _indices(values, table).reshape(*values.shape[:-1], -1, PAIRS, PAIRS)
    words = functools.reduce(operator.or_, (table[i, runs[..., i, :]] for i in range(PAIRS)))
    return words.reshape(*values.shape[:-1], -1).view(values.dtype)


def restored(values: Any, table: Any) -> Any:
    """The inverse of `reordered`, by a `code_table`."""
    halves = _indices(values, table).reshape(*values.shape[:-1], -1, PAIRS, 2, 2)
    codes = table[halves[..., 1], halves[..., 0]]
    pairs = (codes[..., 0] | codes[..., 1] << 4).view(values.dtype)
    return pairs.reshape(*pairs.shape[:-1], PAIRS, PAIRS).mT.reshape(values.shape)


def _indices(values: Any, table: Any) -> Any:
    """The bytes in the table's dtype. torch would take an index of bytes for a mask."""
    return values + 0 * table[0, :1]
