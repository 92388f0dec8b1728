"""Assemble a CUDA library's PTX for Hopper ahead of time, as the driver would when loading it.

A driver refuses PTX from a newer toolkit than its own, but runs that toolkit's machine code.
"""

import importlib.util
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # Then the bytes of all its entries.
LENGTH = struct.Struct("<Q")
LAYOUT = struct.Struct("<HHIQIIII24sQ")
PTX, CUBIN, HOPPER = 1, 2, 90


class Header(NamedTuple):
    """Of one entry of a fatbin: a module as PTX or for one architecture, compressed by zstd."""

    kind: int
    version: int
    header_bytes: int
    padded_bytes: int
    compressed_bytes: int
    options: int
    code_version: int
    architecture: int
    flags: bytes
    plain_bytes: int


def entries(library: bytes, start: int, end: int) -> Iterator[tuple[Header, bytes]]:
    while start < end:
        header = Header(*LAYOUT.unpack_from(library, start))
        start += header.header_bytes
        yield header, library[start : start + header.compressed_bytes]
        start += header.padded_bytes


def assemble(library: bytes, kernels: str) -> bytes:
    """Each module with kernels whose names match is replaced by machine code for just those."""
    try:
        import zstandard
    except ImportError:
        raise ValueError("assembling a library's PTX needs zstd: pip install zstandard") from None
    result = bytearray(library)
    for fatbin in re.finditer(re.escape(MAGIC), library):
        [length], start = LENGTH.unpack_from(library, fatbin.end()), fatbin.end() + LENGTH.size
        found = {h.kind: (h, code) for h, code in entries(library, start, start + length)}
        ptx = zstandard.decompress(found[PTX][1]).decode().rstrip("\0") if PTX in found else ""
        if names := re.findall(rf"\.entry (\w*{kernels}\w*)", ptx):
            cubin = _ptxas(ptx, names)
            code = zstandard.compress(cubin)
            padded = code + bytes(-len(code) % 8)
            header = found[CUBIN][0]._replace(
                header_bytes=LAYOUT.size,
                padded_bytes=len(padded),
                compressed_bytes=len(code),
                architecture=HOPPER,
                plain_bytes=len(cubin),
            )
            entry = LAYOUT.pack(*header) + padded
            if len(entry) > length:
                raise ValueError(f"the machine code of {names[0]} does not fit in its PTX's place")
            replacement = LENGTH.pack(len(entry)) + entry.ljust(length, b"\0")
            result[fatbin.end() : start + length] = replacement
    if result == library:
        raise ValueError(f"the library has no PTX for a kernel named like {kernels}")
    return bytes(result)


def _ptxas(ptx: str, names: list[str]) -> bytes:
    wheels = importlib.util.find_spec("nvidia")
    folders = (wheels and wheels.submodule_search_locations) or ()
    paths = [*(f"{folder}/cu13/bin/ptxas" for folder in folders), "ptxas"]
    if not (program := next(filter(None, map(shutil.which, paths)), None)):
        raise ValueError("assembling a library's PTX needs ptxas: pip install '.[cuda]'")
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "module.ptx"), Path(folder, "module.cubin")
        source.write_text(ptx)
        options = [f"--gpu-name=sm_{HOPPER}", f"--entry={','.join(names)}", f"-o={cubin}"]
        subprocess.run([program, *options, source], check=True)
        return cubin.read_bytes()
