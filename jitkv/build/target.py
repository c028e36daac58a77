"""What a library is built for."""

import re
from dataclasses import dataclass

import torch

from .errors import BuildError

_AMD_ARCHS = ("gfx942", "gfx950")
_OLDEST_SM = 80


@dataclass(frozen=True)
class Target:
    platform: str  # "cuda", "hip" or "cpu": the folder under templates/arch
    arch: str  # "sm_90", "gfx942", "cpu"
    runtime_major: int = 0  # of CUDA or HIP

    @property
    def is_gpu(self) -> bool:
        return self.platform != "cpu"

    @property
    def warp_size(self) -> int:
        return {"cuda": 32, "hip": 64, "cpu": 1}[self.platform]


CPU = Target("cpu", "cpu")


def named(name: str) -> Target:
    """The target called `name`, whether or not such a device is present."""
    arch = name.split(":")[0]
    if arch == "cpu":
        return CPU
    if arch in _AMD_ARCHS:
        return Target("hip", arch, _runtime_major("hip"))
    match = re.fullmatch(r"sm_([0-9]{2,3})a?", arch)
    if match and int(match[1]) >= _OLDEST_SM:
        return Target("cuda", f"sm_{int(match[1])}", _runtime_major("cuda"))
    supported = f"cpu, sm_{_OLDEST_SM} or later, {' or '.join(_AMD_ARCHS)}"
    raise ValueError(f"jitkv: the target must be {supported}, got {name!r}")


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def of_device(device: torch.device) -> Target:
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        raise BuildError(f"jitkv has no back end for {device.type} tensors")
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return named(properties.gcnArchName)
    return named(f"sm_{properties.major}{properties.minor}")


def _runtime_major(platform: str) -> int:
    # A kernel shares torch's runtime. A torch without one can only cross-build, for the toolkit's.
    if version := getattr(torch.version, platform):
        return int(version.split(".")[0])
    from . import toolchain

    return toolchain.runtime_major(platform, toolchain.home(platform))
