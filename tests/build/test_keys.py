"""What a library's key depends on, and what may reach its source."""

import base64
import json
import zlib
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from jitkv.build import entry, render, target, ticket
from jitkv.build.spec import KernelSpec, Member
from jitkv.build.target import Target

SM_90 = Target("cuda", "sm_90", 13)
SPEC = KernelSpec("write", SM_90, (Member("heads", "int64_t", "8"), Member("at", "char*", word=0)))


def key(spec=SPEC):
    return entry.entry_name(render.kernel_source(spec))


def test_each_input_changes_the_key(monkeypatch):
    others = [replace(SM_90, arch="sm_80"), replace(SM_90, runtime_major=12), target.CPU]
    keys = [key(), *(key(replace(SPEC, target=other)) for other in others)]
    keys.append(key(replace(SPEC, members=(Member("heads", "int64_t", "4"), SPEC.members[1]))))
    with monkeypatch.context() as patch:
        patch.setenv("JITKV_DEBUG", "1")
        keys.append(key())
    monkeypatch.setattr("platform.machine", lambda: "riscv64")
    keys.append(key())
    assert len({name[-32:] for name in keys}) == len(keys)


@pytest.mark.parametrize("header", ["common/pack.h", "arch/cuda/base.h", "module.j2"])
def test_an_included_file_changes_the_key(monkeypatch, header):
    before, read = key(), render._read
    monkeypatch.setattr(render, "_read", lambda name: read(name) + "\n" * (name == header))
    monkeypatch.setattr(render, "_with_includes", render._with_includes.__wrapped__)
    assert key() != before


def test_only_the_dispatcher_depends_on_torch(monkeypatch):
    kernel, dispatcher = key(), entry.entry_name(render.dispatcher_source())
    monkeypatch.setattr(torch, "__version__", "9.9.9")
    assert key() == kernel
    assert entry.entry_name(render.dispatcher_source()) != dispatcher


@pytest.mark.parametrize("arch_list", [None, "", "8.0"])
@pytest.mark.parametrize(
    ("versions", "properties", "name"),
    [
        (("13.0", None), {"major": 9, "minor": 0}, "sm_90"),
        ((None, "7.1.2"), {"gcnArchName": "gfx942:sramecc+:xnack-"}, "gfx942"),
    ],
)
def test_a_device_has_the_key_of_its_prebuild(monkeypatch, arch_list, versions, properties, name):
    monkeypatch.setattr(torch.version, "cuda", versions[0])
    monkeypatch.setattr(torch.version, "hip", versions[1])
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**properties)
    )
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    prebuilt = key(replace(SPEC, target=target.named(name)))
    if arch_list is not None:
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
    assert key(replace(SPEC, target=target.of_device(torch.device("cuda", 0)))) == prebuilt
    assert prebuilt.startswith(f"write-{name}-")


@pytest.mark.parametrize("name", ["", "sm_75", "gfx90a", "sm_90; ls", "../cpu", "sm_90\n"])
def test_unknown_targets_are_refused(name):
    with pytest.raises(ValueError, match="the target must be"):
        target.named(name)


def test_a_ticket_gives_the_same_source_back():
    source = render.kernel_source(replace(SPEC, target=target.CPU))
    assert ticket.decode(ticket.encode(source)) == source
    with pytest.raises(ValueError, match="copy all of it"):
        ticket.decode(ticket.encode(source)[:-12])


@pytest.mark.parametrize(
    "fields",
    [
        [2, "../write", "cpu", []],
        [2, "absent", "cpu", []],
        [3, "write", "cpu", []],
        [2, "write", "cpu -o x", []],
        [2, "write", "cpu", [["a;b", "int", "1", None, []]]],
        [2, "write", "cpu", [["a", "int x; int", "1", None, []]]],
        [2, "write", "cpu", [["a", "int", "1; int b", None, []]]],
        [2, "write", "cpu", [["a", "int", None, "0], x", []]]],
        [2, "write", "cpu", [[]]],
        None,
    ],
    ids=str,
)
def test_nothing_reaches_a_source_unchecked(fields):
    text = base64.urlsafe_b64encode(zlib.compress(json.dumps(fields).encode())).decode()
    with pytest.raises(ValueError, match="description"):
        ticket.decode(text)
