"""The order of the packages' layers, and the contract on importing."""

import ast
import collections
import functools
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# In each package, a module or folder may import only from its own line and from those above it.
ORDER = {
    "jmoe": [
        "version",
        "checks jaxprs ids",
        "quant",
        "scores activations gates routing experts masters lora device problem operands",
        "arguments",
        "reference",
        "xla",
        "pallas",
        "backends",
        "tuning",
        "transforms",
        "api",
        "losses parallel",
        "layer",
        "checkpoint",
        "__init__",
        "nnx cli __main__",
    ],
    "jmoe.pallas": [
        "__init__ simt",
        "quant",
        "gemm",
        "masters routing",
        "gemv",
        "block",
        "generation",
        "lora",
        "projection",
        "forward",
        "backward",
        "mma",
        "sm80 sm90",
        "backend",
    ],
    "torch_bridge": [
        "forks",
        "launcher",
        "dlpack",
        "runtime",
        "ops",
        "vllm triton_ref hf",
        "ahead",
        "__init__",
    ],
}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


FILES = {
    module_name(path): path
    for package in ("jmoe", "torch_bridge", "jmoe_vllm")
    for path in sorted((ROOT / package).rglob("*.py"))
}


@functools.cache
def imports():
    """Each (module, dotted name) that the packages import, inside functions too."""
    found = []
    for module, path in FILES.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                found += [(module, prefix + alias.name) for alias in node.names]
    return found


def own_imports():
    """Each pair of a module and another of ours that it imports."""
    for module, name in imports():
        parent = name.rpartition(".")[0]
        options = name, f"{name}.__init__", parent, f"{parent}.__init__"
        if imported := next((option for option in options if option in FILES), None):
            yield module, imported


def users_of(*prefixes):
    return {module for module, name in imports() if f"{name}.".startswith(prefixes)}


@pytest.mark.parametrize("package", ORDER)
def test_imports_point_upwards(package):
    depths = {name: depth for depth, line in enumerate(ORDER[package]) for name in line.split()}

    def depth(module):
        return depths[module.removeprefix(f"{package}.").partition(".")[0]]

    inside = [pair for pair in own_imports() if all(m.startswith(f"{package}.") for m in pair)]
    assert not [(user, used) for user, used in inside if depth(used) > depth(user)]


def test_no_modules_import_each_other_in_a_cycle():
    graph = collections.defaultdict(set)
    for module, imported in own_imports():
        graph[module].add(imported)
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) > len(FILES) // 2


def test_jmoe_does_not_import_the_bridge():
    assert not [module for module in users_of("torch_bridge.") if module.startswith("jmoe.")]


@pytest.mark.parametrize("folder", ["jmoe.pallas.sm80.", "jmoe.pallas.sm90."])
def test_only_the_backend_names_a_generation(folder):
    outside = {module for module in users_of(folder) if not module.startswith(folder)}
    assert outside == {"jmoe.pallas.backend"}


def test_no_folder_of_kernels_or_of_the_bridge_has_more_than_14_modules():
    folders = collections.Counter(module.rpartition(".")[0] for module in FILES)
    counts = [n for name, n in folders.items() if name.startswith(("jmoe.pallas", "torch_bridge"))]
    assert max(counts) <= 14, folders


def test_the_oracle_and_the_backends_share_no_maths():
    used = {name for module, name in imports() if module == "jmoe.reference"}
    assert {name for name in used if name.startswith("jmoe")} == {
        "jmoe.activations.SwiGLU",
        "jmoe.experts.Experts",
        "jmoe.lora.LoRA",
        "jmoe.quant.weight.QuantizedWeight",
        "jmoe.routing.Router",
        "jmoe.routing.Routing",
    }
    assert not [m for m in users_of("jmoe.reference.") if m.startswith(("jmoe.xla", "jmoe.pallas"))]


def test_private_jax_imports_stay_in_the_intrinsics_and_the_launcher():
    users = users_of("jax._src.", "jaxlib.", "jax.experimental.mosaic.")
    assert not [m for m in users if not {"intrinsics", "ptx", "launcher"} & {*m.split(".")}]


@pytest.mark.parametrize("x64", ["0", "1"])
def test_importing_starts_no_backend_and_needs_no_extra(x64, monkeypatch):
    monkeypatch.setenv("JAX_ENABLE_X64", x64)
    script = """
import sys
import jmoe
from jax._src import xla_bridge

assert not xla_bridge.backends_are_initialized()
extras = {"torch", "triton", "flax", "safetensors", "huggingface_hub", "torch_bridge"}
assert not extras & sys.modules.keys(), extras & sys.modules.keys()
assert all(hasattr(jmoe, name) for name in jmoe.__all__)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
