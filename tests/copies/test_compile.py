import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import jitkv
from tests.oracle import assert_same_storages, moved, randn

ops = torch.ops.jitkv
MAPPING = torch.tensor([[5, 1], [0, 7], [5, 4]])


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (ops.copy_pages.default, lambda a, b, pairs: ([a], [b], pairs[:, 0], pairs[:, 1], ["BND"])),
        (ops.swap_blocks.default, lambda a, b, pairs: (a, b, a[0].nbytes, pairs)),
        (ops.swap_blocks.aiter, lambda a, b, pairs: (a, b, pairs)),
        (ops.copy_blocks.default, lambda a, b, pairs: ([a], [b], pairs)),
    ],
    ids=["copy_pages", "swap_blocks", "swap_blocks.aiter", "copy_blocks"],
)
def test_opcheck(real_backend, op, arguments):
    tensors = moved((randn(8, 4, 16), randn(8, 4, 16), MAPPING), real_backend.device)
    assert set(torch.library.opcheck(op, arguments(*tensors)).values()) == {"SUCCESS"}


def test_compiled_copies_stay_in_place_and_in_order(real_backend):
    def step(keys, values, spare, pairs):
        jitkv.copy_pages([keys, values], [keys, values], pairs[:, 0], pairs[:, 1])
        jitkv.copy_pages(keys, spare, pairs[:, 1], pairs[:, 0] + pairs[:, 1] % 3 // 2, "BND")
        ops.copy_blocks([keys], [spare], pairs[:2].flip(1))

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for call, pairs in enumerate([[[5, 1], [0, 7], [2, 4]], [[2, 3], [1, 0], [6, 7], [4, -1]], []]):
        tensors = (*(randn(8, 4, 16) for _ in range(3)), torch.tensor(pairs).long().view(-1, 2))
        got, expected = (moved(tensors, real_backend.device) for _ in range(2))
        if call == 0:
            code = "".join(run_and_get_code(compiled, *got)[1])
            allocated = re.findall(r"empty_strided_\w+\(.*torch\.(\w+)\)", code)
            assert set(allocated) == {"int64"}  # page lists, and no copy of a pool
        else:
            compiled(*got)
        step(*expected)
        assert_same_storages(got, expected)


def test_pages_are_permuted_through_an_empty_buffer(real_backend):
    def step(pool, order, in_order):
        buffer = torch.empty_like(pool)
        jitkv.copy_pages(pool, buffer, order, in_order)
        jitkv.copy_pages(buffer, pool, in_order, in_order)

    before, order = randn(8, 16), torch.randperm(8)
    got = moved((before, order, torch.arange(8)), real_backend.device)
    torch.compile(step, fullgraph=True)(*got)
    assert torch.equal(got[0].cpu(), before[order])
