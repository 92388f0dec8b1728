"""Ampere's intrinsics: cp.async, ldmatrix and mma.sync, on `swizzled` stages.

They are built as those of `simt.intrinsics` are, and each has a twin for the interpreter.
"""

from jmoe.pallas.sm80.ptx.copies import (
    Box,
    commit_copies,
    copy_box,
    forbid_unrolling,
    gather_rows,
    wait_for_copies,
)
from jmoe.pallas.sm80.ptx.products import SIDE, Sums, add_products, load_left, settled

__all__ = [
    "SIDE",
    "Box",
    "Sums",
    "add_products",
    "commit_copies",
    "copy_box",
    "forbid_unrolling",
    "gather_rows",
    "load_left",
    "settled",
    "wait_for_copies",
]
