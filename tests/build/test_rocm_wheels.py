"""ROCm as pip installs it, on a mock of its layout around this machine's toolchain."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from jitkv import cli
from jitkv.build import entry, render, store, target, toolchain
from jitkv.build.errors import BuildError

UNSET = ("ROCM_HOME", "ROCM_PATH", "HIP_DEVICE_LIB_PATH", "JITKV_PREBUILT_DIRS")
KERNEL = """
#include <hip/hip_runtime.h>
__global__ void fill(float* out) { out[threadIdx.x] = 1; }
extern "C" void start(float* out) { hipLaunchKernelGGL(fill, 1, 64, 0, nullptr, out); }
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def add_package(site, name, major=7):
    write(site / name / "bin/hipcc", "#!/bin/sh\necho HIP version: mock\n")
    write(site / name / "include/hip/hip_version.h", f"#define HIP_VERSION_MAJOR {major}\n")
    return site / name


@pytest.fixture
def installed():
    try:
        return toolchain.home("hip")
    except BuildError as error:
        if os.environ.get("JITKV_TEST_TOOLCHAINS") == "required":
            raise
        pytest.skip(str(error))


@pytest.fixture
def site(monkeypatch, tmp_path):
    """The packages' folder of an active venv, whose bin/hipcc is only a launcher."""
    write(tmp_path / "venv/bin/hipcc", "#!/bin/sh\nexit 1\n")
    for name in UNSET:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "venv/bin"), prepend=os.pathsep)
    monkeypatch.setitem(toolchain._USUAL_HOMES, "hip", str(tmp_path / "opt/rocm"))
    site = tmp_path / "venv/lib/site-packages"
    others = [folder for folder in sys.path if not Path(folder, "_rocm_sdk_core").exists()]
    monkeypatch.setattr(sys, "path", [str(site), *others])
    return site


def test_the_order_of_the_search(site, monkeypatch, tmp_path):
    with pytest.raises(BuildError, match=r"one in .*venv without its runtime header.*ROCM_HOME"):
        toolchain.home("hip", 7)
    system = add_package(tmp_path / "opt", "rocm")
    assert toolchain.home("hip", 7) == system
    core = add_package(site, "_rocm_sdk_core")
    write(site / "_rocm_sdk_devel/__init__.py", "")  # installed, and not yet unpacked
    assert toolchain.home("hip", 7) == core
    devel = add_package(site, "_rocm_sdk_devel")
    assert toolchain.home("hip", 7) == devel
    monkeypatch.setenv("ROCM_PATH", str(system))
    assert toolchain.home("hip", 7) == system


def test_wheels_of_another_version_than_torchs_are_passed_over(site, tmp_path):
    add_package(site, "_rocm_sdk_core", major=6)
    system = add_package(tmp_path / "opt", "rocm")
    assert toolchain.home("hip", 7) == system


def test_doctor_finds_the_wheels(site, capsys):
    core = add_package(site, "_rocm_sdk_core", int((torch.version.hip or "7").split(".")[0]))
    assert cli.main(["doctor", "--target", "gfx942"]) == 0
    assert f"{core}/bin/hipcc: HIP version: mock" in capsys.readouterr().out


def test_the_core_package_alone_compiles_and_links(installed, site, monkeypatch, tmp_path):
    """It has no libamdhip64.so, and its device libraries lie where clang does not look."""
    core, major = site / "_rocm_sdk_core", toolchain.runtime_major("hip", installed)
    clang = shutil.which("clang++", path=f"{installed}/bin:{installed}/lib/llvm/bin")
    flags = f"-x hip --rocm-path={core} -D__AMDGCN_WAVEFRONT_SIZE=64"
    write(core / "bin/hipcc", f'#!/bin/sh\nexec {clang} {flags} "$@"\n')
    (core / "lib/llvm").mkdir(parents=True)
    for name in ("include", "share", f"lib/libamdhip64.so.{major}"):
        (core / name).symlink_to(installed / name)
    (core / "lib/llvm/amdgcn").symlink_to(next(installed.glob("lib/**/amdgcn")))
    monkeypatch.setenv("JITKV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(render.Source, "render", lambda source: source.code)

    library = store.ensure(render.Source("fill", target.named("gfx942"), KERNEL))
    assert entry.is_whole(library)
    assert f"libamdhip64.so.{major}".encode() in library.read_bytes()
    assert b"amdgcn-amd-amdhsa--gfx942" in library.read_bytes()
