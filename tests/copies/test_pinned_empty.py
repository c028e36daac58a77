import pytest
import torch

import jitkv


@pytest.mark.parametrize("size", [(3, 5), ((3, 5),), (torch.Size([3, 5]),)])
def test_sizes_are_given_as_to_torch_empty(size):
    pool = jitkv.pinned_empty(*size, dtype=torch.bfloat16)
    assert (pool.shape, pool.dtype, pool.device.type) == ((3, 5), torch.bfloat16, "cpu")
    assert pool.is_pinned() == torch.cuda.is_available()
    assert pool.fill_(2).sum() == 30


def test_an_empty_pool():
    assert jitkv.pinned_empty(0, 4).shape == (0, 4)


@pytest.mark.parametrize("size", [(-1,), (2.5,), ("8",)])
def test_a_bad_size_is_named(size):
    with pytest.raises(ValueError, match="pinned_empty: size: expected integers"):
        jitkv.pinned_empty(*size)
