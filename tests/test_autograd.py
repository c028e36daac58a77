"""The ops have no gradients, but autograd must see that they change tensors."""

import pytest
import torch

import jitkv

PAGES = torch.tensor([0]), torch.tensor([1])


def rotate(query):
    key, caches = torch.ones(2, 1, 8), torch.zeros(2, 1, 4, 1, 8)
    jitkv.rotary_write(query, key, key, *caches, torch.arange(2), torch.arange(2), torch.ones(2, 8))


def copy_into(pool):
    jitkv.copy_pages(torch.zeros_like(pool), pool, *PAGES)


@pytest.mark.parametrize("change", [rotate, copy_into])
def test_a_backward_pass_that_saved_a_written_tensor_raises(change):
    for _ in ("planned", "warm"):
        weight, tensor = torch.ones(8, requires_grad=True), torch.ones(2, 1, 8)
        loss = (weight * tensor).sum()
        change(tensor)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_tensor_that_is_only_read_keeps_its_version():
    weight, source = torch.ones(8, requires_grad=True), torch.ones(2, 8)
    loss = (weight * source).sum()
    jitkv.copy_pages(source, torch.zeros(2, 8), *PAGES)
    loss.backward()
    assert weight.grad.tolist() == [2] * 8


def test_inference_tensors_can_be_written_outside_inference_mode():
    with torch.inference_mode():
        pool = torch.ones(2, 8)
    copy_into(pool)
    assert pool.sum(1).tolist() == [8, 0]
