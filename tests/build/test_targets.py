"""Every kernel compiles and links for each GPU target, into the instructions it was written for."""

import os
import re
import subprocess
from dataclasses import replace

import pytest
from torch.utils.hipify import hipify_python

from jitkv.build import render, store, target, toolchain
from jitkv.build.errors import BuildError
from jitkv.build.kernels import HEADERS, header_of
from jitkv.build.render import TEMPLATES, Source
from jitkv.build.target import Target
from jitkv.ops.attention import configs
from tests.build import amd, binaries, matrix

AMD, NVIDIA = Target("hip", "gfx942"), Target("cuda", "sm_90", 13)
SHARED_KIB = {"gfx942": 64, "gfx950": 160}  # NVIDIA's compiler refuses more than its chips have
WIDE_LOAD = {
    "cuda": r"\b((LD|LDG|LDGSTS)\.\S*128|UBLKCP|UTMALDG)",
    "hip": r"(global|flat|buffer)_load_dwordx4",
}
STORE = {"cuda": r"\bSTG?\.\S+", "hip": r"(?:global|flat|buffer)_store_\w+"}
NARROW_KERNELS = ("compute_slots", "decode_plain", "find_prefixes", "gather")
MATRIX_INSTRUCTION = {"cuda": r"\bHG?MMA", "hip": r"v_mfma"}
VENDOR_NAMES = re.compile(
    r"(?i:cuda|nvidia|nvcc|hopper|(?<![a-z])(hip|amd|rocm|wavefront|ptx|sass|mfma|wgmma))"
    r"|gfx\d|sm_?\d\d|JITKV_SM|__syncwarp|warpSize|__shfl|__ballot|\basm\b|__nv|__CUDA|__HIP"
)


def kernels_of(source, scratch):
    library = store.ensure(source)
    if source.target.platform == "cuda":
        return list(binaries.cuda_kernels(library, source.target.arch))
    folder = scratch / library.stem
    folder.mkdir()
    return list(binaries.hip_kernels(library, source.target.arch, folder))


def buildable(arch):
    try:
        chosen = target.named(arch)
        toolchain.require(chosen)
        binaries.require_tools(chosen.platform)
    except BuildError as error:
        if os.environ.get("JITKV_TEST_TOOLCHAINS") == "required":
            raise
        pytest.skip(str(error))
    return chosen


def check_wide_accesses(name, source, code):
    """Aligned rows move 16 bytes at a time, unless they are being narrowed to 8 bits."""
    platform = source.target.platform
    loads_wide = bool(re.search(WIDE_LOAD[platform], code))
    stores_wide = {bool(re.search("128|x4", one)) for one in re.findall(STORE[platform], code)}
    is_plain = name == "plain rows"
    if name == "unaligned":
        assert not loads_wide and False in stores_wide
    elif source.name not in NARROW_KERNELS or (source.name == "gather" and is_plain):
        assert loads_wide, f"{source.name} has no 16-byte load"
    # Any kernel has one wide store, to note a fault, so only the lack of narrow ones tells.
    if is_plain and source.name in ("write", "rotary_write", "gather"):
        assert stores_wide == {True}, f"{source.name} has a store of under 16 bytes"


def check_spills(source, kernel):
    """A few of SM90's warp-specialised kernels keep some words in local memory, as they were timed.

    Three or four consumers leave prefill's producer 32 registers, and a head of 256 takes all of a
    consumer's. The wide kernel's producer also converts 8-bit rows.
    """
    is_sm_90 = source.target.arch == "sm_90"
    is_prefill = is_sm_90 and source.name == "prefill"
    is_crowded = is_prefill and int(amd.constant(source, "config.rows")) > 128
    is_widest = is_prefill and int(amd.constant(source, "value.head_dim")) == 256
    converts = source.name == "decode_wide" and "Bfloat16" not in amd.constant(
        source, "key.cache.format"
    )
    allowed = 64 * (is_crowded or is_widest or converts)
    assert kernel.spilled_bytes <= allowed, f"{source.name}: {kernel.name} spills"
    if kernel.spilled_bytes and not is_widest:
        products = [i for i, line in enumerate(kernel.instructions) if "HGMMA" in line]
        loop = "\n".join(kernel.instructions[products[0] : products[-1]])
        assert not re.search(r"\b(LDL|STL)\b", loop), "the consumers' main loop spills"


def check_waits(kernel):
    """Every kernel is launched while the one before it still runs."""
    early = binaries.accesses_before_the_wait(kernel.instructions)
    assert not early, f"{kernel.name} touches memory before it waits: {early[:3]}"


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "name"), matrix.BUILDS)
def test_the_matrix(arch, name, tmp_path):
    chosen = buildable(arch)
    for source in matrix.sources(name, chosen):
        kernels = kernels_of(source, tmp_path)
        assert kernels
        for kernel in kernels:
            check_spills(source, kernel)
            if chosen.platform == "hip":
                assert kernel.shared_bytes <= SHARED_KIB[arch] * 1024
            elif (name, source.name) == ("prefixes", "prefill"):  # it waits only for the own keys
                assert any("ACQBULK" in line for line in kernel.instructions)
            else:
                check_waits(kernel)
        if chosen.platform == "hip":
            amd.check(source, kernels)
        code = "\n".join(line for kernel in kernels for line in kernel.instructions)
        check_wide_accesses(name, source, code)
        if chosen.platform == "cuda" and source.name == "write":
            # A load that sinks behind the test of the slot costs half a microsecond.
            assert not re.search(r"LDG\S*128", code[code.rindex("PREEXIT") :])
            assert not re.search("^PREEXIT", code, re.MULTILINE), "JITKV_PDL=0 must hold it back"
        if source.name in ("decode", "decode_wide", "prefill"):
            assert re.search(MATRIX_INSTRUCTION[chosen.platform], code)


@pytest.mark.slow
def test_a_decode_kernel_without_its_wait_is_caught(tmp_path):
    (source,) = matrix.sources("decode", buildable("sm_90"))
    faulty = replace(source, code=source.code.replace("wait_for_previous_kernel(state, p);", ""))
    with pytest.raises(AssertionError, match="before it waits"):
        for kernel in kernels_of(faulty, tmp_path):
            check_waits(kernel)


def test_an_entry_that_falls_back_to_the_plain_kernel_is_caught(monkeypatch):
    monkeypatch.setattr(configs, "dim_warps", lambda problem: None)
    with pytest.raises(AssertionError, match="does not launch decode"):
        matrix.sources.__wrapped__("decode", NVIDIA)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "name"),
    [("sm_80", "e4m3 by page"), ("sm_80", "decode, int4"), ("sm_100", "decode")],
)
def test_other_nvidia_chips_build(arch, name, tmp_path):
    for source in matrix.sources(name, buildable(arch)):
        assert kernels_of(source, tmp_path)


def all_sources(chosen):
    names = {name for arch, name in matrix.BUILDS if (arch in SHARED_KIB) == (chosen == AMD)}
    return [source for name in sorted(names) for source in matrix.sources(name, chosen)]


@pytest.mark.parametrize("chosen", [AMD, NVIDIA], ids=["hip", "cuda"])
def test_every_kernel_is_in_the_matrix(chosen):
    kernels = {name for name in HEADERS if header_of(name, chosen.platform)}
    assert {source.name for source in all_sources(chosen)} == kernels


def test_hipify_changes_and_writes_nothing(tmp_path):
    by_name = {source.name: source for source in all_sources(AMD)}
    files = {tmp_path / f"{name}.hip": source.render() for name, source in by_name.items()}
    for path, text in files.items():
        path.write_text(text)
    hipify_python.hipify(
        str(tmp_path),
        output_directory=str(tmp_path),
        extra_files=list(map(str, files)),
        is_pytorch_extension=True,
    )
    assert {path: path.read_text() for path in tmp_path.iterdir()} == files


def platforms_named_by(path):
    name = str(path.relative_to(TEMPLATES))
    marks = {"cuda": r"/cuda/|/sm\d", "hip": r"/hip/|/gfx\d", "cpu": r"\bcpu\b"}
    return [platform for platform, mark in marks.items() if re.search(mark, name)]


def test_bare_instructions_lie_in_one_layer():
    paths = [p for p in TEMPLATES.glob("*/**/*.h") if "arch" not in p.relative_to(TEMPLATES).parts]
    assert not [p.name for p in paths if re.search(r"\basm\b|__builtin_amdgcn", p.read_text())]


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90", "gfx942", "cpu"])
def test_each_header_stands_alone(arch, tmp_path):
    chosen = target.CPU if arch == "cpu" else buildable(arch)
    platform = chosen.platform
    command = {
        "cpu": lambda: [toolchain.cxx(), "-fsyntax-only"],
        "cuda": lambda: [
            toolchain.home("cuda") / "bin/nvcc",
            "-ptx",
            "-arch=sm_90",
            "-DJITKV_SM=90",
        ],
        "hip": lambda: [
            toolchain.home("hip") / "bin/hipcc",
            *("-c", "-fsyntax-only", "--cuda-device-only", "--offload-arch=gfx942"),
        ],
    }[platform]()
    for path in TEMPLATES.glob("*/**/*.h"):
        # Headers for any platform are checked with the compiler that starts fastest.
        if "dispatcher" not in path.parts and platform in (platforms_named_by(path) or ["hip"]):
            source = Source(
                "alone", chosen, render._with_includes(str(path.relative_to(TEMPLATES)), platform)
            )
            file = tmp_path / f"alone.{source.suffix}"
            file.write_text(source.code)
            done = subprocess.run([*command, "-std=c++20", file], cwd=tmp_path, capture_output=True)
            assert done.returncode == 0, done.stderr.decode()


def test_a_compiler_error_cites_the_real_file_and_line():
    (source,) = matrix.sources("unaligned", target.CPU)
    line = "const int64_t slot = load_index(p.slots, token);"
    path = TEMPLATES / "write" / "write.cpu.h"
    number = [one.strip() for one in path.read_text().splitlines()].index(line) + 1
    with pytest.raises(BuildError, match=f"{re.escape(str(path))}:{number}:.*planted"):
        store.ensure(replace(source, code=source.code.replace(line, "planted;")))


def test_only_the_platform_headers_name_a_vendor():
    # The dispatcher is no kernel, and has to spell torch's names.
    paths = [
        p
        for p in TEMPLATES.glob("*/**/*.h")
        if not {"arch", "dispatcher"} & set(p.relative_to(TEMPLATES).parts)
        and not platforms_named_by(p)
    ]
    assert TEMPLATES / "write" / "write.gpu.h" in paths
    assert VENDOR_NAMES.search((TEMPLATES / "arch" / "hip" / "base.h").read_text())
    lines = [
        (path.name, line.partition("//")[0])
        for path in [*paths, TEMPLATES / "module.j2"]
        for line in path.read_text().splitlines()
    ]
    assert not [found for found in lines if VENDOR_NAMES.search(found[1])]


def test_the_scan_finds_a_load_that_slips_past_the_wait():
    load = "LDG.E R0, [R2]"
    assert binaries.accesses_before_the_wait(["@P0 BRA 0x20", "ACQBULK", load]) == []
    assert binaries.accesses_before_the_wait(["@P0 EXIT", load, "ACQBULK"]) == [load]
    assert binaries.accesses_before_the_wait(["@P0 BRA 0x30", "NOP", "ACQBULK", load]) == [load]
