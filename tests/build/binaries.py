"""Reads the kernels out of a built GPU library."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from jitkv.build import toolchain
from jitkv.build.errors import BuildError


@dataclass(frozen=True)
class Kernel:
    name: str
    spilled_bytes: int  # to scratch, the stack or local memory
    shared_bytes: int  # the static part
    instructions: list[str]


@dataclass(frozen=True)
class AmdKernel(Kernel):
    addresses: list[int]  # of the instructions
    registers: int  # vector ones, the accumulators included
    scalar_spills: int  # registers, which go to the lanes of a vector register


def _search_path():
    wheels = [str(folder) for root in sys.path for folder in Path(root).glob("nvidia/cu1?/bin")]
    return os.pathsep.join([*wheels, os.environ["PATH"], *map(str, _toolkit_folders())])


def _toolkit_folders():
    for platform, folder in (("cuda", "bin"), ("hip", "llvm/bin")):
        try:
            yield toolchain.home(platform) / folder
        except BuildError:
            continue


def _tool(name):
    if path := shutil.which(f"{name}-22") or shutil.which(name, path=_search_path()):
        return path
    raise BuildError(f"{name} is missing: install jitkv's ci extra and run ci/install-rocm.sh")


def require_tools(platform):
    for name in {"cuda": ("cuobjdump", "nvdisasm"), "hip": ("llvm-objdump", "llvm-readelf")}[
        platform
    ]:
        _tool(name)


def _run(name, *arguments):
    environment = os.environ | {"PATH": _search_path()}
    command = [_tool(name), *map(str, arguments)]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


def _sections(pattern, text):
    parts = re.split(pattern, text, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def cuda_kernels(library, arch):
    text = _run("cuobjdump", "--dump-resource-usage", "--dump-sass", library)
    assert set(re.findall(r"arch = (sm_\d+)", text)) == {arch}
    code = _sections(r"^\s*Function : (\S+)$", text)
    for name, line in re.findall(r"Function (\S+):\n(.*)", text):
        usage = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", line)}
        instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", code[name])
        yield Kernel(name, usage["STACK"] + usage["LOCAL"], usage["SHARED"], instructions)


def hip_kernels(library, arch, scratch):
    _run("llvm-objdump", "--offloading", shutil.copy(library, scratch / "library.so"))
    [code_object] = scratch.glob("library.so.*amdgcn*")
    assert code_object.name.endswith(arch)
    code = _sections(r"^[0-9a-f]+ <(\w+)>:$", _run("llvm-objdump", "-d", code_object))
    for note in _run("llvm-readelf", "--notes", code_object).split("- .agpr_count")[1:]:
        fields = dict(re.findall(r"^    \.(\w+):\s+(\S+)$", note, re.MULTILINE))
        assert fields["wavefront_size"] == "64"
        spilled = int(fields["private_segment_fixed_size"]) + 4 * int(fields["vgpr_spill_count"])
        lines = re.findall(r"^\t(.*?)\s*// (\w+):", code[fields["name"]], re.MULTILINE)
        yield AmdKernel(
            fields["name"], spilled, int(fields["group_segment_fixed_size"]),
            [line for line, _ in lines], [int(address, 16) for _, address in lines],
            int(fields["vgpr_count"]), int(fields["sgpr_spill_count"]),
        )  # fmt: skip


def accesses_before_the_wait(instructions):
    """The global accesses that SASS can reach from its start without passing ACQBULK.

    A condition on the wait alone counts as true: kernels use one to pin the wait's position.
    """
    found, seen, starts = [], set(), [0]
    while starts:
        for index in range(starts.pop(), len(instructions)):
            line = instructions[index]
            guard, opcode = re.match(r"(@\S+ )?([\w.]+)", line).groups()
            if index in seen or opcode == "ACQBULK":
                break
            seen.add(index)
            if re.match(r"(LDG|STG|LD|ST|ATOMG?|REDG?|LDGSTS|UBLKCP|UTMALDG)\b", opcode):
                found.append(line)
            if opcode.startswith(("BRA", "CALL")) and (address := re.search(r"0x(\w+)$", line)):
                destination = int(address[1], 16) // 16
                if not (guard and instructions[index + 1 : destination] == ["ACQBULK"]):
                    starts.append(destination)
            if not guard and "," not in line and opcode.startswith(("BRA", "EXIT", "RET")):
                break
    return found
