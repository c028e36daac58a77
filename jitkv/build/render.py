"""Makes one self-contained source file from a shell template and the headers it includes."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .kernels import header_of
from .spec import KernelSpec, Member
from .target import CPU, Target

if TYPE_CHECKING:
    import jinja2

TEMPLATES = Path(__file__).parent.parent / "templates"
_SUFFIXES = {"cuda": "cu", "hip": "hip", "cpu": "cpp"}
_INCLUDE = re.compile(r'^#include "([\w./]+)".*$', re.MULTILINE)
_ROOT = '"@/'  # how a #line names the templates' folder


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
        return [self.code, repr(self.members), "" if self.uses_torch else _read("module.j2")]

    def render(self) -> str:
        # The key leaves out where the package lies.
        code = self.code.replace(_ROOT, json.dumps(f"{TEMPLATES}/", ensure_ascii=False)[:-1])
        if self.uses_torch:
            return code
        shell = _environment().get_template("module.j2")
        return shell.render(name=self.name, code=code, members=self.members)


def kernel_source(spec: KernelSpec) -> Source:
    platform = spec.target.platform
    if not (path := header_of(spec.name, platform)):
        raise ValueError(f"this version of jitkv has no kernel {spec.name} for {spec.target.arch}")
    return Source(spec.name, spec.target, _with_includes(path, platform), spec.members)


def dispatcher_source() -> Source:
    code = _with_includes("dispatcher/dispatcher.cpp", CPU.platform)
    return Source("dispatcher", CPU, code, uses_torch=True)


@functools.cache
def _with_includes(path: str, platform: str) -> str:
    """Inlines quoted includes, each once. "arch/x.h" is the target platform's x.h.

    The compiler so gets the very text that was hashed, and #line makes it cite the real files.
    """
    seen = set()

    def expand(name: str) -> str:
        if re.fullmatch(r"arch/[^/]+", name):
            name = name.replace("/", f"/{platform}/")
        if name in seen:
            return ""
        seen.add(name)

        def include(match: re.Match[str]) -> str:
            next_line = match.string.count("\n", 0, match.start()) + 2
            return f'{expand(match[1])}#line {next_line} {_ROOT}{name}"'

        return f'#line 1 {_ROOT}{name}"\n' + _INCLUDE.sub(include, _read(name))

    return expand(path)


@functools.cache
def _read(name: str) -> str:
    return (TEMPLATES / name).read_text(encoding="utf-8").replace("#pragma once", "")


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
