"""The compiler and linker flags of a source. They are part of its key, so they hold no paths."""

from typing import NamedTuple

from . import settings
from .render import Source

# Statics in templates would merge across libraries if their symbols were visible.
_HOST = ("-fvisibility=hidden", "-fno-strict-aliasing")
# Products are rounded on their own, as torch rounds them; masked selects may vectorise.
_CPU_MATH = ("-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno")
# Both make attention spill: floats copied into aligned pairs, and constants kept across loops.
_HIP = ("-std=c++20", "-O3", "-fno-slp-vectorize", "-mllvm", "-disable-machine-licm")
# Parsing torch's headers is most of a first call. It is 15% shorter with no garbage collection
# in GCC, and in torch's own standard. That is C++17 for torch 2.11, so the dispatcher keeps to it.
_DISPATCHER = ("-O2", "-DNDEBUG", "--param=ggc-min-heapsize=1000000")


class Flags(NamedTuple):
    host: tuple[str, ...]
    device: tuple[str, ...]
    link: tuple[str, ...]


def flags_for(source: Source) -> Flags:
    target = source.target
    if source.uses_torch:
        return Flags((*_DISPATCHER, *_HOST), (), ("-ldl",))
    link = ("-Wl,--as-needed", "-Wl,--no-undefined")
    if target.platform == "cpu":
        return Flags(("-std=c++20", "-O3", *_HOST, *_CPU_MATH), (), link)
    if target.platform == "hip":
        # Among the host flags an architecture replaces torch's list; among the others it adds.
        lines = ("-gline-tables-only",) if settings.debug() else ()
        return Flags((f"--offload-arch={target.arch}",), (*_HIP, *_HOST, *lines), link)
    number = target.arch.removeprefix("sm_") + ("a" if target.arch == "sm_90" else "")
    device = (
        "-std=c++20",
        "-O3",
        f"-gencode=arch=compute_{number},code=sm_{number}",
        f"-DJITKV_SM={target.arch.removeprefix('sm_')}",
        f"-Xcompiler={','.join(_HOST)}",
        *(("-lineinfo",) if settings.debug() else ()),
    )
    return Flags((), device, link)
