"""Pack a peer from its wheels, so that it runs beside this project's torch on an offline host.

Give the archive to `python -m bench --pack`. It holds other projects' code: keep it out of git.
"""

import argparse
import importlib.metadata
import lzma
import site
import stat
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from bench.trim import flashinfer, vllm

REQUIREMENTS = {
    "vllm": ("vllm==0.35.0",),
    "humming": ("humming-kernels==0.1.20",),
    "sonic": (
        "sonic-moe==0.1.2.post1",
        "quack-kernels==0.3.11",
        "nvidia-cutlass-dsl==4.4.2",
        "nvidia-cutlass-dsl-libs-base==4.4.2",
        "apache-tvm-ffi==0.1.9",
        "torch-c-dlpack-ext==0.1.5",
        "cuda-python==13.0.3",
    ),
    "flashinfer": (
        "flashinfer-python==0.7.6.post1",
        "apache-tvm-ffi==0.1.11",
        "nvidia-ml-py==13.620.70",
        "nvidia-cutlass-dsl==4.8.0",
        *(f"nvidia-cutlass-dsl-libs-{part}==4.8.0" for part in ("base", "core", "cu13")),
    ),
    "tokamax": (
        "tokamax==0.0.17",  # The last that takes JAX 0.11.
        "qwix==0.1.10",
        "einshape==1.0",
        "immutabledict==4.3.1",
        "tensorboardx==2.6.5",
        "jaxtyping==0.3.11",
        "wadler-lindig==0.1.8",
        "pydantic==2.14.4",
        "pydantic-core==2.50.5",
        "annotated-types==0.8.0",
        "typing-inspection==0.4.5",
    ),
}
PLATFORMS = tuple(f"manylinux_2_{glibc}_x86_64" for glibc in (17, 24, 28))
# tokamax imports its profiler, which is large and which no kernel needs.
PROFILER = "xprof/cli/tools/get_kernel_stats_tool.py"


def download(peer: str, folder: Path) -> list[Path]:
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
    options += [f"--platform={platform}" for platform in PLATFORMS]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, *REQUIREMENTS[peer]], check=True
    )
    return sorted(folder.glob("*.whl"))


def build(peer: str, wheels: Sequence[Path], archive: Path, *, marlin: bool = False) -> None:
    trimmers: dict[str, Callable[[zipfile.ZipFile, Path], None]] = {
        "vllm": partial(vllm.trim, marlin=marlin),
        "flashinfer_python": flashinfer.trim,
    }
    named = {path.name.partition("-")[0]: path for path in wheels}
    with tempfile.TemporaryDirectory() as tree:
        for name in sorted(named, key=trimmers.__contains__):  # A trimmer may need the others.
            with zipfile.ZipFile(named[name]) as wheel:
                trimmers.get(name, _extract)(wheel, Path(tree))
        if peer == "tokamax":
            Path(tree, PROFILER).parent.mkdir(parents=True)
            Path(tree, PROFILER).touch()
        with tarfile.open(archive, "w:xz") as tar:
            tar.add(tree, arcname=".")


def _extract(wheel: zipfile.ZipFile, tree: Path) -> None:
    """`extractall` would drop the permissions, and Humming runs a program from its wheel."""
    for member in wheel.infolist():
        path = Path(wheel.extract(member, tree))
        if member.external_attr >> 16 & stat.S_IXUSR:
            path.chmod(0o755)


def activate(archives: Sequence[Path], scratch: Path) -> None:
    """Unpack archives under `scratch`, and make their packages importable."""
    for archive in archives:
        if not archive.is_file() or not tarfile.is_tarfile(archive):
            raise ValueError(f"expected an archive from `python -m bench.pack`, got {archive}")
    with ThreadPoolExecutor() as pool:
        folders = list(pool.map(partial(_unpack, scratch=scratch), archives))
    held: dict[str, tuple[str, Path]] = {}
    for archive, folder in zip(archives, folders, strict=True):
        for package in importlib.metadata.distributions(path=[folder]):
            version, other = held.setdefault(package.name, (package.version, archive))
            if version != package.version:
                raise ValueError(
                    f"{other} holds {package.name} {version} and {archive} holds "
                    f"{package.version}: give them to separate runs"
                )
    for folder in folders:
        site.addsitedir(folder)  # Unlike sys.path, this follows the CuTe DSL's .pth file.


def _unpack(archive: Path, scratch: Path) -> str:
    folder = tempfile.mkdtemp(dir=scratch)
    try:
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
    except (EOFError, lzma.LZMAError) as error:
        raise ValueError(f"{archive} is cut short or damaged ({error}): pack it again") from None
    return folder


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.pack", description=__doc__)
    parser.add_argument("peer", choices=REQUIREMENTS)
    parser.add_argument("folder", type=Path, nargs="?", default=".packs", help="default: .packs")
    parser.add_argument(
        "--marlin",
        action="store_true",
        help="assemble vLLM's Marlin kernels now, for a driver older than CUDA 13.2",
    )
    args = parser.parse_args(argv)
    if args.marlin and args.peer != "vllm":
        parser.error("--marlin goes with vllm")
    archive = args.folder / f"{args.peer}.tar.xz"
    try:
        args.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as wheels:
            build(args.peer, download(args.peer, Path(wheels)), archive, marlin=args.marlin)
    except (ValueError, OSError, subprocess.CalledProcessError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    print(archive)


if __name__ == "__main__":
    main()
