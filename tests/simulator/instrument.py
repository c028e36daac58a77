"""Puts a bounds and alignment check before each memory access in optimised LLVM IR.

The sanitizers cannot serve: none checks the alignment of a struct copy, and that is how a kernel
spells a 16-byte access.
"""

import re

_ACCESS = re.compile(
    r"\s+(?:%\S+ = )?(?P<kind>load|store) (?:atomic )?(?:volatile )?"
    r"(?:<(?P<count>\d+) x )?(?P<type>\w+).*, ptr (?P<pointer>%[\w.]+)[^,]*, align (?P<align>\d+)"
)
_BULK = re.compile(r"\s+.*call void @llvm\.mem(?:cpy|move|set)\.[\w.]+\((.*), i64 (\S+), i1 ")
_BULK_POINTER = re.compile(r"ptr [^,%@]*?(?:align (\d+) [^,%@]*)?(%[\w.]+|@)")
_LOCAL = re.compile(r"\s+(%[\w.]+) = (?:alloca |getelementptr .*?, ptr (%[\w.]+))")
_LOCATION = re.compile(r", !dbg !\d+|$")
_BYTES = {"half": 2, "bfloat": 2, "float": 4, "double": 8, "ptr": 8}


def _accesses(line):
    """Yields (kind, pointer, bytes, alignment)."""
    if found := _ACCESS.match(line):
        size = _BYTES.get(found["type"]) or (int(found["type"][1:]) + 7) // 8
        yield found["kind"], found["pointer"], size * int(found["count"] or 1), found["align"]
    elif found := _BULK.match(line):
        pointers = _BULK_POINTER.findall(found[1])
        for kind, (align, pointer) in zip(("store", "load"), pointers, strict=False):
            yield kind, pointer, found[2], align or 1


def instrument(ir):
    lines, safe = [], set()
    for line in ir.splitlines():
        if line.startswith("define"):
            safe = {"@"}
        elif (local := _LOCAL.match(line)) and (local[2] is None or local[2] in safe):
            safe.add(local[1])
        lines += [
            f"  call void @simulator_{kind}(ptr {pointer}, i64 {size}, i64 {align})"
            + _LOCATION.search(line)[0]
            for kind, pointer, size, align in _accesses(line)
            if pointer not in safe
        ]
        lines.append(line)
    lines += [f"declare void @simulator_{kind}(ptr, i64, i64)" for kind in ("load", "store")]
    return "\n".join(lines)
