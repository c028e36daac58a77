"""The environment variables: blank ones are unset, and an error names a bad one."""

import functools
import os
from pathlib import Path

import pytest

from jitkv.build import settings, toolchain
from jitkv.build.errors import BuildError
from jitkv.build.target import CPU
from tests.build.processes import write_and_check

PATHS = {
    "JITKV_CACHE_DIR": settings.cache_dir,
    "JITKV_PREBUILT_DIRS": settings.prebuilt_dirs,
    "CXX": toolchain.cxx,
    **dict.fromkeys(("CUDA_HOME", "CUDA_PATH"), functools.partial(toolchain.home, "cuda")),
    **dict.fromkeys(("ROCM_HOME", "ROCM_PATH"), functools.partial(toolchain.home, "hip")),
}
READERS = PATHS | {
    "JITKV_DISABLE_JIT": settings.jit_disabled,
    "JITKV_DEBUG": settings.debug,
    "JITKV_PDL": settings.dependent_launch,
    "MAX_JOBS": settings.max_jobs,
    **dict.fromkeys(("CC", "PYTORCH_NVCC"), functools.partial(toolchain.environment, CPU)),
}


@pytest.fixture
def unset(monkeypatch):
    for name in READERS:
        monkeypatch.delenv(name, raising=False)


def outcome(read):
    try:
        return read()
    except BuildError as error:  # this machine lacks the toolkit
        return str(error)


@pytest.mark.parametrize("blank", ["", " "])
@pytest.mark.parametrize("name", READERS)
def test_a_blank_variable_is_unset(unset, monkeypatch, name, blank):
    expected = outcome(READERS[name])
    monkeypatch.setenv(name, blank)
    assert outcome(READERS[name]) == expected


@pytest.mark.parametrize("name", [name for name in READERS if name not in ("CC", "PYTORCH_NVCC")])
def test_a_bad_value_is_named(unset, monkeypatch, name):
    monkeypatch.setenv(name, "~nobody-here/x")
    with pytest.raises(ValueError, match=f"{name} .*'~nobody-here/x'"):
        READERS[name]()


@pytest.mark.parametrize("start", ["~", "."])
@pytest.mark.parametrize("name", PATHS)
def test_a_path_may_start_at_home_or_here(unset, monkeypatch, tmp_path, name, start):
    for file in (
        "bin/nvcc",
        "bin/hipcc",
        "include/cuda_runtime_api.h",
        "include/hip/hip_version.h",
    ):
        path = tmp_path / "kit" / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("#define CUDART_VERSION 13000\n#define HIP_VERSION_MAJOR 7\n")
        path.chmod(0o755)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    rest = "kit/bin/nvcc" if name == "CXX" else "kit"
    monkeypatch.setenv(name, f"{start}/{rest}")
    assert PATHS[name]() in (tmp_path / rest, [tmp_path / rest], str(tmp_path / rest))


def test_a_build_with_every_variable_blank(sandbox):
    blanks = dict.fromkeys(READERS.keys() - {"JITKV_CACHE_DIR", "JITKV_PREBUILT_DIRS"}, "")
    assert "compiled write-cpu" in sandbox.run(**blanks)


def write_from(folder):
    os.chdir(folder)
    write_and_check()


def test_a_build_with_a_compiler_at_a_relative_path(sandbox):
    sandbox.run(write_from, sandbox.root, CXX=f"./{Path(sandbox.environment['CXX']).name}")
    assert sandbox.compiles() == 1
