from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import jitkv
from jitkv.ops.copies import pinned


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


def test_a_bad_dtype_is_named():
    with pytest.raises(ValueError, match="pinned_empty: dtype: expected a torch"):
        jitkv.pinned_empty(8, dtype="bfloat16")


@pytest.fixture
def cuda(monkeypatch):
    """Stands in for torch.cuda, with one GPU that is not capturing."""
    cuda = mock.Mock()
    cuda.device_count.return_value = 1
    cuda.is_current_stream_capturing.return_value = False
    cuda.cudart().cudaHostRegister.return_value = 0
    stand_in = SimpleNamespace(**vars(torch) | {"cuda": cuda, "_C": mock.Mock()})
    monkeypatch.setattr(pinned, "torch", stand_in)
    monkeypatch.setattr(pinned, "_unused", [])
    return cuda


def test_memory_stays_mapped_until_the_gpus_have_been_waited_for(cuda):
    pool = jitkv.pinned_empty(1024)
    address = pool.data_ptr()
    cuda.synchronize.side_effect = RuntimeError("not permitted when stream is capturing")
    del pool
    assert [held for _, held in pinned._unused] == [address]

    cuda.synchronize.side_effect = None
    jitkv.pinned_empty(1024)
    cuda.cudart().cudaHostUnregister.assert_any_call(address)
    assert not pinned._unused
