import os
import random
import sys
import zipfile
from pathlib import Path

import pytest

from bench import fatbin, pack
from bench.trim import flashinfer, vllm


def build(peer, folder, **wheels):
    for name, files in wheels.items():
        with zipfile.ZipFile(folder / f"{name}-1.whl", "w") as wheel:
            for path, content in files.items():
                wheel.writestr(path, content)
    archive = folder / f"{peer}.tar.xz"
    pack.build(peer, [folder / f"{name}-1.whl" for name in wheels], archive)
    return archive


def unpacked(archives, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [])
        pack.activate(archives, folder)
        return list(map(Path, sys.path))


def test_a_pack_keeps_only_what_the_benchmark_calls(tmp_path):
    files = dict.fromkeys(vllm.LIBRARIES.values(), "machine code")
    for sources in vllm.MODULES.values():
        for path, names in sources.items():
            kept = "".join(f"def {name}(): return 7\n" for name in names)
            kept = kept + "unused = absent()" if kept else "N: int = 3\nclass Kept: n = N"
            files[path] = f"import absent\n{kept}\nabsent.register()"
    files |= {f"{vllm.LAYERS}/fused_moe/configs/{card}.json": "{}" for card in ("H200", "A100")}
    files |= {f"vllm/third_party/{name}/{name}.py": "" for name in ("deep_gemm", "flashmla")}
    [tree] = unpacked([build("vllm", tmp_path, vllm=files)], tmp_path)

    names = {path.name for path in tree.rglob("*.*")}
    assert names == {*vllm.MODULES, *vllm.LIBRARIES, "H200.json", "deep_gemm.py"}
    exec((tree / "vllm_moe/permute.py").read_text(), module := {})
    assert module["Kept"].n == 3
    exec((tree / "vllm_moe/__init__.py").read_text(), module := {})
    assert module["get_default_config"]() == 7


def test_a_program_in_a_wheel_stays_executable(tmp_path):
    program = zipfile.ZipInfo("humming/compile")
    program.external_attr = 0o755 << 16
    archive = build("humming", tmp_path, humming={program: "", "humming/__init__.py": ""})
    [tree] = unpacked([archive], tmp_path)
    assert [path.name for path in tree.rglob("*/*") if os.access(path, os.X_OK)] == ["compile"]


def test_packs_may_share_a_package_only_at_one_version(tmp_path):
    def holding(peer, version):
        metadata = {f"dsl-{version}.dist-info/METADATA": f"Name: dsl\nVersion: {version}\n"}
        return build(peer, tmp_path, dsl=metadata)

    old, same, new = (
        holding("sonic", "4.4"),
        holding("tokamax", "4.4"),
        holding("flashinfer", "4.8"),
    )
    assert len(unpacked([old, same], tmp_path)) == 2
    with pytest.raises(ValueError, match=r"sonic.tar.xz holds dsl 4.4 and .* holds 4.8"):
        unpacked([old, new], tmp_path)


def test_half_a_pack_is_refused(tmp_path):
    archive = build("sonic", tmp_path, noise={"noise": random.Random(0).randbytes(2**18)})
    archive.write_bytes(archive.read_bytes()[: 2**17])
    with pytest.raises(ValueError, match=r"sonic\.tar\.xz is cut short"):
        unpacked([archive], tmp_path)


def test_packing_flashinfer_explains_what_it_lacks(tmp_path, monkeypatch):
    files = {
        f"flashinfer/{package}/module.py".replace("//", "/"): "" for package in flashinfer.EMPTIED
    }
    files[f"flashinfer/data/{flashinfer.POLICIES}"] = "// Another version's."
    monkeypatch.setattr("shutil.which", lambda name: None)
    with pytest.raises(ValueError, match="no nvcc"):
        build("flashinfer", tmp_path, flashinfer_python=files)
    monkeypatch.setattr("shutil.which", lambda name: name)
    with pytest.raises(ValueError, match=r"RoutingCustomPolicy\.cuh has nothing like"):
        build("flashinfer", tmp_path, flashinfer_python=files)


def test_a_module_with_code_for_hopper_keeps_only_that():
    def module(*entries):
        headers = (fatbin.Header(k, 257, 64, 8, 8, 0, 0, sm, bytes(24), 0) for k, sm in entries)
        body = b"".join(fatbin.LAYOUT.pack(*h) + b"sm_%-5d" % h.architecture for h in headers)
        return fatbin.MAGIC + fatbin.LENGTH.pack(len(body)) + body

    portable = module((fatbin.CUBIN, 80), (fatbin.PTX, 80))
    library = module((fatbin.CUBIN, 80), (fatbin.CUBIN, 90), (fatbin.PTX, 90)) + portable
    assert fatbin.only_hopper(library) == module((fatbin.CUBIN, 90)) + bytes(2 * 72) + portable
