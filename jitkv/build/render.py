"""Makes one self-contained source file from a shell template and the headers it includes."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .spec import KernelSpec, Member
from .target import CPU, Target

if TYPE_CHECKING:
    import jinja2

TEMPLATES = Path(__file__).parent.parent / "templates"
_SUFFIXES = {"cuda": "cu", "hip": "hip", "cpu": "cpp"}
_INCLUDE = re.compile(r'^#include "([\w./]+)".*\n', re.MULTILINE)


@dataclass(frozen=True)
class Source:
    """All that a library's text depends on. A cache hit hashes this and never imports Jinja2."""

    name: str
    target: Target
    code: str
    members: tuple[Member, ...] = ()
    uses_torch: bool = False

    @property
    def suffix(self) -> str:
        return _SUFFIXES[self.target.platform]

    def ingredients(self) -> list[str]:
        shells = [] if self.uses_torch else [f"module.{self.suffix}.j2", "module.j2"]
        return [self.code, repr(self.members), *map(_read, shells)]

    def render(self) -> str:
        if self.uses_torch:
            return self.code
        shell = _environment().get_template(f"module.{self.suffix}.j2")
        return shell.render(name=self.name, code=self.code, members=self.members)


def kernel_source(spec: KernelSpec) -> Source:
    platform = spec.target.platform
    path = f"kernels/{spec.name}.{'gpu' if spec.target.is_gpu else 'cpu'}.h"
    return Source(spec.name, spec.target, _with_includes(path, platform), spec.members)


def dispatcher_source() -> Source:
    code = _with_includes("dispatcher/dispatcher.cpp", CPU.platform)
    return Source("dispatcher", CPU, code, uses_torch=True)


@functools.cache
def _with_includes(path: str, platform: str) -> str:
    """Inlines quoted includes, each once. "platform/x.h" is the target platform's x.h."""
    seen = set()

    def expand(name: str) -> str:
        if re.fullmatch(r"platform/[^/]+", name):
            name = name.replace("/", f"/{platform}/")
        if name in seen:
            return ""
        seen.add(name)
        return _INCLUDE.sub(lambda match: expand(match[1]), _read(name))

    return expand(path)


@functools.cache
def _read(name: str) -> str:
    return (TEMPLATES / name).read_text(encoding="utf-8").replace("#pragma once\n", "")


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2

    return jinja2.Environment(
        loader=jinja2.FunctionLoader(_read),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
