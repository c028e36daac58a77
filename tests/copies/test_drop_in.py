import pytest
import torch

from tests.copies.data import noise, same_bytes
from tests.oracle import marked

ops = torch.ops.jitkv
MAPPING = torch.tensor([[5, 1], [0, 7], [5, 4]])
SOURCES, TARGETS = MAPPING.T


@pytest.mark.parametrize(
    "route", [("device", "device"), ("device", "pinned"), ("pageable", "device")]
)
@pytest.mark.parametrize("size", [(), (128,), (256,)], ids=["aiter", "page size", "page stride"])
def test_swap_blocks_honours_strides(memory, route, size):
    pool, expected = noise(8, 2, 4, 16), marked(8, 2, 4, 16)
    src, dst = memory.put(pool, route[0]), memory.put(expected, route[1])
    ops.swap_blocks(src[:, 1], dst[:, 0], *size, memory.indices(MAPPING, "pageable"))
    memory.wait()
    expected[TARGETS, 0] = pool[SOURCES, 1]
    assert same_bytes(dst, expected)


def test_swap_blocks_cuts_contiguous_tensors_at_the_given_size(memory):
    pool, expected = noise(2, 4, 23), marked(8 * 46, dtype=torch.int8)
    dst = memory.put(expected, "device")
    ops.swap_blocks(memory.put(pool, "device"), dst, 46, memory.indices(MAPPING, "pageable"))
    expected.view(8, 46)[TARGETS] = pool.view(8, 23).view(torch.int8)[SOURCES]
    assert same_bytes(dst, expected)


def test_copy_blocks_on_views_of_one_pool(memory):
    expected = noise(8, 3, 2, 256)
    pool = memory.put(expected, "device")
    keys = [layer.view(8, 2, 2, 8, 8) for layer in pool[:, :, 0].unbind(1)]
    values = [layer.view(8, 2, 16, 8) for layer in pool[:, :, 1].unbind(1)]
    ops.copy_blocks(keys, values, torch.tensor([]))
    ops.copy_blocks(keys, values, memory.indices(MAPPING))
    expected[TARGETS] = expected[SOURCES]
    assert same_bytes(pool, expected)


def test_bad_arguments_are_named():
    src, dst = noise(2, 8, 2, 16)[:, :, 0]
    with pytest.raises(ValueError, match="block_size_in_bytes: expected the size or stride"):
        ops.swap_blocks(src, dst, 16, MAPPING)
    with pytest.raises(ValueError, match="block_size_in_bytes: expected a positive number"):
        ops.swap_blocks(src, dst, 0, MAPPING)
    with pytest.raises(ValueError, match=r"block_mapping: expected shape \[pairs, 2\]"):
        ops.swap_blocks(src, dst, MAPPING.T)
    with pytest.raises(ValueError, match="value_caches: expected as many tensors"):
        ops.copy_blocks([src], [], MAPPING)
