"""A kernel's description as one word, so that an error can name the command that builds it."""

import base64
import json
import zlib
from typing import Any

from . import target
from .kernels import HEADERS
from .render import Source, kernel_source
from .spec import KernelSpec, Member

_VERSION = 2
_MAX_BYTES = 1 << 16


def encode(source: Source) -> str:
    def flatten(member: Member) -> list[Any]:
        inner = [flatten(one) for one in member.members]
        return [member.name, member.type, member.constant, member.word, inner]

    fields = [_VERSION, source.name, source.target.arch, [flatten(one) for one in source.members]]
    packed = zlib.compress(json.dumps(fields, separators=(",", ":")).encode(), 9)
    return base64.urlsafe_b64encode(packed).decode()


def decode(ticket: str) -> Source:
    def member(fields: list[Any]) -> Member:
        name, kind, constant, word, inner = fields
        return Member(name, kind, constant, word, tuple(map(member, inner)))

    try:
        text = zlib.decompressobj().decompress(base64.urlsafe_b64decode(ticket), _MAX_BYTES)
        version, name, arch, members = json.loads(text)
        spec = KernelSpec(name, target.named(str(arch)), tuple(map(member, members)))
    except (ValueError, TypeError, zlib.error, RecursionError) as error:
        raise ValueError(f"not a kernel's description; copy all of it ({error})") from None
    if version != _VERSION or name not in HEADERS:
        raise ValueError(f"this description of kernel {name} is from another version of jitkv")
    return kernel_source(spec)
