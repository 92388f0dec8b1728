"""The intrinsics on fragments and stages that every generation uses.

They are built as those of `simt.intrinsics` are, and each has a twin for the interpreter.
"""

from jmoe.pallas.mma.ptx.codes import byte_stages, load_codes, load_words
from jmoe.pallas.mma.ptx.fragments import fragment, fragment_offsets, fragment_origin, from_quad
from jmoe.pallas.mma.ptx.products import load_staged, store_transposed

__all__ = [
    "byte_stages",
    "fragment",
    "fragment_offsets",
    "fragment_origin",
    "from_quad",
    "load_codes",
    "load_staged",
    "load_words",
    "store_transposed",
]
