"""Runs an op and its reference on copies of the same storages, and compares every byte."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from jitkv import reference

MARKER = 0x3A  # as a byte of any format, a finite value that no test writes by chance


def marked(*shape, dtype=torch.bfloat16):
    """A tensor whose bytes are all MARKER."""
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.full((size,), MARKER, dtype=torch.uint8).view(dtype).view(shape)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def storage_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def moved(tree, device):
    """Copies of the tensors, with their strides, offsets and shared storages."""
    storages = {}

    def move(tensor):
        identity = tensor.untyped_storage()._cdata
        if identity not in storages:
            storages[identity] = storage_bytes(tensor).to(device, copy=True).untyped_storage()
        view = torch.empty(0, dtype=tensor.dtype, device=device)
        return view.set_(storages[identity], tensor.storage_offset(), tensor.shape, tensor.stride())

    return tree_map_only(torch.Tensor, move, tree)


def assert_same_storages(got, expected):
    for index, (left, right) in enumerate(
        zip(tree_leaves(got), tree_leaves(expected), strict=True)
    ):
        if isinstance(left, torch.Tensor):
            wrong = (storage_bytes(left).cpu() != storage_bytes(right).cpu()).nonzero().flatten()
            assert not len(wrong), f"argument {index}: {len(wrong)} bytes differ, from {wrong[:8]}"


def run_both(backend, op, *args, **kwargs):
    """The arguments, on the CPU, after the op and after its reference."""
    got, expected = moved((args, kwargs), backend.device), moved((args, kwargs), "cpu")
    getattr(torch.ops.jitkv, op)(*got[0], **got[1])
    getattr(reference, op)(*expected[0], **expected[1])
    return moved(got, "cpu"), expected


def assert_matches_reference(backend, op, *args, **kwargs):
    """Returns the positional arguments as the op left them."""
    got, expected = run_both(backend, op, *args, **kwargs)
    assert_same_storages(got, expected)
    return got[0]
