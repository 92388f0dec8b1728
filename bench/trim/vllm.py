"""vLLM's MoE kernels and CUDA ops as the package `vllm_moe`, and the two peers that it bundles."""

import ast
import re
import zipfile
from pathlib import Path, PurePosixPath

from bench import fatbin

LAYERS = "vllm/model_executor/layers"
CONFIGS = re.compile(rf"{LAYERS}/fused_moe/configs/[^/]*H[12]00[^/]*")
BUNDLED = re.compile(r"vllm/third_party/((deep_gemm|triton_kernels)/.*[^/])")
LIBRARIES = {
    "ops.so": "vllm/_moe_C_stable_libtorch.abi3.so",
    "core_ops.so": "vllm/_C_stable_libtorch.abi3.so",
}
# Each module of the pack, the files that it draws on, and their definitions, or () for all.
MODULES: dict[str, dict[str, tuple[str, ...]]] = {
    "__init__.py": {
        f"{LAYERS}/fused_moe/fused_moe.py": (
            "write_zeros_to_output",
            "fused_moe_kernel",
            "invoke_fused_moe_triton_kernel",
            "get_default_config",
            "fused_moe_kernel_gptq_awq",
            "invoke_fused_moe_wna16_triton_kernel",
            "get_moe_wna16_block_config",
        )
    },
    "lora.py": {
        "vllm/lora/ops/triton_ops/utils.py": ("FUSED_MOE_LORA_TWO_KERNEL_MAX_TOKENS",),
        "vllm/lora/ops/triton_ops/fused_moe_lora_op.py": (),
    },
    "permute.py": {f"{LAYERS}/fused_moe/moe_permute_unpermute.py": ()},
    "around_humming.py": {
        f"{LAYERS}/fused_moe/moe_fused_mul_sum.py": (),
        f"{LAYERS}/quantization/utils/humming/activation.py": ("_EXP_FTZ", "_SILU_IMPL"),
    },
    "around_deep_gemm.py": {
        f"{LAYERS}/fused_moe/deep_gemm_utils.py": (),
        f"{LAYERS}/fused_moe/utils.py": ("_count_expert_num_tokens", "count_expert_num_tokens"),
        f"{LAYERS}/quantization/utils/fp8_utils.py": (
            "_silu_mul_per_token_group_quant_fp8_colmajor",
            "silu_mul_per_token_group_quant_fp8_colmajor",
        ),
    },
}
# vLLM's ids for the types of Marlin's weights, and for bfloat16.
MARLIN_TYPES = {"int4": 1125899907892224, "mxfp4": 562949953487106, "nvfp4": 562949953487106}
BF16 = 1125899906909960
# Its kernels for bf16 rows: fp4 with any scales, and int4 with a scale for 8 * 16 inputs.
MARLIN_KERNELS = (
    rf"MarlinILl{BF16}ELl(?:{MARLIN_TYPES['mxfp4']}|{MARLIN_TYPES['int4']}\w+ELi8ELb0EEEv)"
)
# What the rest of vLLM tells those definitions on Hopper.
PRELUDE = """\
import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
import triton.language as tl
from torch._subclasses.fake_tensor import FakeTensor

class envs:
    VLLM_BATCH_INVARIANT = False

class mk:
    ExpertTokensMetadata = object

class current_platform:
    fp8_dtype = staticmethod(lambda: torch.float8_e4m3fn)
    is_fp8_fnuz = staticmethod(lambda: False)
    is_cuda = staticmethod(lambda: True)
    is_rocm = staticmethod(lambda: False)
    is_xpu = staticmethod(lambda: False)
    is_cuda_alike = staticmethod(lambda: True)
    is_device_capability_family = staticmethod(lambda family: family == 90)
    get_device_capability = staticmethod(lambda index: (9, 0))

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

def is_workspace_manager_initialized():
    return False

def get_mk_alignment_for_contiguous_layout():
    import deep_gemm
    return deep_gemm.get_mk_alignment_for_contiguous_layout(), 128

def round_up(rows, step):
    # The SwiGLU between DeepGEMM's GEMMs wants a multiple of 128 rows, even with lower tiles.
    return triton.cdiv(rows, math.lcm(step, 128)) * math.lcm(step, 128)

def set_triton_allocator(device):
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
"""


def definitions(source: bytes) -> dict[str, str]:
    """The source of a module's functions, classes and constants, by name."""
    found = {}
    for node in ast.parse(source).body:
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
            ):
                found[name] = ast.unparse(node)
    return found


def trim(wheel: zipfile.ZipFile, tree: Path, *, marlin: bool = False) -> None:
    def write(name: str, content: bytes) -> None:
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_bytes(content)

    for module, files in MODULES.items():
        kept = [PRELUDE]
        for path, names in files.items():
            found = definitions(wheel.read(path))
            kept += [found[name] for name in names or found]
        write(f"vllm_moe/{module}", "\n\n".join(kept).encode())
    for name, path in LIBRARIES.items():
        library = wheel.read(path)
        if marlin and name == "ops.so":
            library = fatbin.assemble(library, MARLIN_KERNELS)
        write(f"vllm_moe/{name}", fatbin.only_hopper(library))
    for path in wheel.namelist():
        if CONFIGS.fullmatch(path):
            write(f"vllm_moe/configs/{PurePosixPath(path).name}", wheel.read(path))
        elif bundled := BUNDLED.fullmatch(path):
            write(bundled[1], wheel.read(path))
