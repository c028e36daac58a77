"""A copy of a cache is right and independent, or refused."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch

from jitkv import PagedKVCache
from jitkv.cache import snapshot
from tests.conftest import needs_gpu

from .dense import Twin
from .test_steps import FULL, LATENT, RECURRENT, WINDOW


def saved(value):
    torch.save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "torch.save": lambda value: torch.load(saved(value), weights_only=False),
}


def through_shared_memory(value):
    """As `torch.multiprocessing` sends an object to another process."""
    return pickle.loads(ForkingPickler.dumps(value))


@pytest.mark.parametrize("how", COPIERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn], ids=str)
def test_a_copy_carries_on_by_itself(real_backend, how, dtype):
    twin = Twin([FULL, WINDOW, RECURRENT, LATENT], real_backend.device, dtype, torch.float32)
    twin.step({"a": 6, "b": 21, "away": 9})
    twin.step({"a": 1, "b": 1}, pad_to=4)
    twin.fork("b", "c")
    twin.cache.offload("away")
    with torch.inference_mode():
        other = COPIERS[how](twin)
    assert other.cache.stats().pools == twin.cache.stats().pools
    assert other.step({"a": 1}).positions.tolist() == [7]
    for each in (twin, other):
        each.cache.restore("away")
    for each in (twin, other) * 3:
        each.step({"a": 1, "b": 1, "c": 1, "away": 1}, pad_to=4)


def test_a_cache_sent_to_another_process_shares_no_page_with_the_original():
    twin = Twin([FULL])
    twin.step({"a": 7})
    other = through_shared_memory(twin)
    for each in (twin, other) * 2:
        each.step({"a": 1})


def test_a_shallow_copy_is_refused():
    with pytest.raises(TypeError, match=r"use copy\.deepcopy"):
        copy.copy(PagedKVCache([FULL], 16))


@pytest.mark.parametrize("how", COPIERS)
def test_a_copy_has_no_current_step(how):
    cache = PagedKVCache([FULL], 16)
    step = cache.begin_step({"a": 3})
    other, other_step = COPIERS[how]((cache, step))
    assert other_step.positions.tolist() == [0, 1, 2]
    for each in (step, other_step):
        with pytest.raises(ValueError, match="current step"):
            other.view(each, 0)
    cache.view(step, 0)


def test_a_pickle_holds_only_the_pages_in_use():
    twin = Twin([FULL], max_tokens=2**15, page_size=16)
    twin.step({"a": 7})
    assert len(pickle.dumps(twin.cache)) < twin.cache.stats().bytes / 100


@needs_gpu
def test_a_saved_cache_moves_with_map_location(gpu):
    twin = Twin([FULL, RECURRENT], gpu.device)
    twin.step({"a": 7})
    for device in ("cpu", "cuda"):
        twin.cache = torch.load(saved(twin.cache), map_location=device, weights_only=False)
        assert twin.cache.device.type == device
        twin.step({"a": 1})


def test_a_meta_cache_is_copied():
    cache = PagedKVCache([FULL, RECURRENT], 64, device="meta")
    cache.begin_step({"a": 7})
    other = copy.deepcopy(cache)
    assert (other.device.type, other.length("a")) == ("meta", 7)


def test_a_pickle_of_the_first_release_is_refused():
    with pytest.raises(ValueError, match="another version"):
        pickle.loads(Path(__file__).with_name("first_release.pickle").read_bytes())


def test_a_pickle_of_another_version_is_refused(monkeypatch):
    data = pickle.dumps(PagedKVCache([FULL], 16))
    monkeypatch.setattr(snapshot, "VERSION", snapshot.VERSION + 1)
    with pytest.raises(ValueError, match="another version"):
        pickle.loads(data)
