"""Pack a peer from its wheels, so that it runs beside this project's torch on an offline host.

Give the archive to `python -m bench --pack`. It holds other projects' code: keep it out of git.
"""

import argparse
import ast
import site
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from bench import fatbin

REQUIREMENTS = {
    "vllm": ("vllm==0.35.0",),
    "sonic": (
        "sonic-moe==0.1.2.post1",
        "quack-kernels==0.3.11",
        "nvidia-cutlass-dsl==4.4.2",
        "nvidia-cutlass-dsl-libs-base==4.4.2",
        "apache-tvm-ffi==0.1.9",
        "torch-c-dlpack-ext==0.1.5",
        "cuda-python==13.0.3",
    ),
}
PLATFORMS = ("manylinux_2_17_x86_64", "manylinux_2_24_x86_64", "manylinux_2_28_x86_64")

VLLM_FOLDER = PurePosixPath("vllm/model_executor/layers/fused_moe")
VLLM_OPS = "vllm/_moe_C_stable_libtorch.abi3.so"
VLLM_LORA = PurePosixPath("vllm/lora/ops/triton_ops")
VLLM_FUNCTIONS = (
    "write_zeros_to_output",
    "fused_moe_kernel",
    "invoke_fused_moe_triton_kernel",
    "get_default_config",
    "fused_moe_kernel_gptq_awq",
    "invoke_fused_moe_wna16_triton_kernel",
    "get_moe_wna16_block_config",
)
# vLLM's ids for the types of Marlin's weights, and for bfloat16.
MARLIN_TYPES = {"int4": 1125899907892224, "mxfp4": 562949953487106, "nvfp4": 562949953487106}
BF16 = 1125899906909960
# Its kernels for bf16 rows: fp4 with any scales, and int4 with a scale for 8 * 16 inputs.
MARLIN_KERNELS = (
    rf"MarlinILl{BF16}ELl(?:{MARLIN_TYPES['mxfp4']}|{MARLIN_TYPES['int4']}\w+ELi8ELb0EEEv)"
)
# What the rest of vLLM tells those functions on Hopper, where only Triton kernels are wanted.
VLLM_STAND_INS = """\
from typing import Any

import torch
import triton
import triton.language as tl

class envs:
    VLLM_BATCH_INVARIANT = False

class current_platform:
    is_cuda = staticmethod(lambda: True)
    is_rocm = staticmethod(lambda: False)
    is_xpu = staticmethod(lambda: False)
    is_cuda_alike = staticmethod(lambda: True)
    is_device_capability_family = staticmethod(lambda family: family == 90)

    def num_compute_units(index):
        return torch.cuda.get_device_properties(index).multi_processor_count

def get_max_shared_memory_bytes(index):
    return torch.cuda.get_device_properties(index).shared_memory_per_block_optin

def supports_pdl(device):
    return True

def supports_tma(device):
    return True

def async_tensor_h2d(data, device, dtype):
    return torch.tensor(data, dtype=dtype, device=device)

def resolve_moe_use_td():
    return False

def warn_if_moe_use_td_ineffective(*args, **kwargs):
    pass

def should_moe_wna16_use_cuda(*args, **kwargs):
    return False

def enable_swap_ab(block_m, block_n):
    return block_m < 64 <= block_n

def set_triton_allocator(device):
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
"""


def download(peer: str, folder: Path) -> list[Path]:
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
    options += [f"--platform={platform}" for platform in PLATFORMS]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, *REQUIREMENTS[peer]], check=True
    )
    return sorted(folder.glob("*.whl"))


def definitions(wheel: zipfile.ZipFile, path: PurePosixPath) -> dict[str, str]:
    """The source of a module's functions and constants, by name."""
    found = {}
    for node in ast.parse(wheel.read(str(path))).body:
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
            ):
                found[name] = ast.unparse(node)
    return found


def trim_vllm(wheel: zipfile.ZipFile, tree: Path, marlin: bool) -> None:
    """Keep the Triton kernels, the CUDA routing ops and Hopper's configs, as package `vllm_moe`."""
    configs = tree / "vllm_moe" / "configs"
    configs.mkdir(parents=True)
    functions = definitions(wheel, VLLM_FOLDER / "fused_moe.py")
    modules = {
        "__init__.py": [functions[name] for name in VLLM_FUNCTIONS],
        "lora.py": [
            definitions(wheel, VLLM_LORA / "utils.py")["FUSED_MOE_LORA_TWO_KERNEL_MAX_TOKENS"],
            *definitions(wheel, VLLM_LORA / "fused_moe_lora_op.py").values(),
        ],
    }
    for name, kept in modules.items():
        configs.with_name(name).write_text("\n\n".join([VLLM_STAND_INS, *kept]) + "\n")
    ops = wheel.read(VLLM_OPS)
    configs.with_name("ops.so").write_bytes(fatbin.assemble(ops, MARLIN_KERNELS) if marlin else ops)
    for path in map(PurePosixPath, wheel.namelist()):
        if path.parent == VLLM_FOLDER / "configs" and ("H100" in path.name or "H200" in path.name):
            (configs / path.name).write_bytes(wheel.read(str(path)))


def build(peer: str, wheels: Sequence[Path], archive: Path, *, marlin: bool = False) -> None:
    with tempfile.TemporaryDirectory() as tree:
        for path in wheels:
            with zipfile.ZipFile(path) as wheel:
                if peer == "vllm":
                    trim_vllm(wheel, Path(tree), marlin)
                else:
                    wheel.extractall(tree)
        with tarfile.open(archive, "w:xz") as tar:
            tar.add(tree, arcname=".")


def activate(archive: Path, scratch: Path) -> None:
    """Unpack an archive under `scratch`, and make its packages importable."""
    if not archive.is_file() or not tarfile.is_tarfile(archive):
        raise ValueError(f"expected an archive from `python -m bench.pack`, got {archive}")
    folder = tempfile.mkdtemp(dir=scratch)
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    site.addsitedir(folder)  # Unlike sys.path, this follows the CuTe DSL's .pth file.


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
