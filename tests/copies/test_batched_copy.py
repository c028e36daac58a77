import itertools
import re

import pytest
import torch

import jitkv
from tests import simulator
from tests.copies.data import noise
from tests.oracle import MARKER, marked


def check(memory, starts, sizes, places=("device",) * 3, route=("device",) * 2, **options):
    """Task i goes from and to the offsets `starts[i]`. Buffers end with their last task."""
    each = sizes * len(starts) if len(sizes) == 1 else sizes
    columns = list(zip(*starts, strict=True))
    src_bytes, dst_bytes = (max(map(sum, zip(column, each, strict=True))) for column in columns)
    data, expected = noise(src_bytes, dtype=torch.uint8), marked(dst_bytes, dtype=torch.uint8)
    buffers = memory.put(data, route[0]), memory.put(expected, route[1])
    lists = [torch.tensor(c) + b.data_ptr() for c, b in zip(columns, buffers, strict=True)]
    lists = map(memory.indices, (*lists, sizes), places)
    jitkv.batched_copy(*lists, memory.backend.device, **options)
    memory.wait()
    source, target = data.numpy(), expected.numpy()
    for (start, end), size in zip(starts, each, strict=True):
        target[end : end + size] = source[start : start + size]
    assert torch.equal(buffers[1].cpu(), expected)


def packed(sizes):
    """Targets with gaps of a byte, and sources in the other order."""
    targets = list(itertools.accumulate((size + 1 for size in sizes), initial=0))[:-1]
    total = sum(sizes) + len(sizes)
    return [(total - at - size - 1, at) for at, size in zip(targets, sizes, strict=True)]


@pytest.mark.parametrize("size", [0, 1, 15, 16, 17, 31, 32, 47, 48, 63, 530])
def test_every_pair_of_alignments(memory, size):
    skews = itertools.product(range(16), range(16))
    check(memory, [(src, 560 * i + dst) for i, (src, dst) in enumerate(skews)], [size])


@pytest.mark.parametrize("size", [33, 4096, 4099, 70_001])
@pytest.mark.parametrize("starts", [(0, 0), (0, 5), (7, 0), (3, 3)])
def test_one_task_reads_and_writes_nothing_beyond_its_ends(memory, size, starts):
    check(memory, [starts], [size], places=("pageable",) * 3)


@pytest.mark.parametrize("places", list(itertools.product(["device", "pageable"], repeat=3)))
@pytest.mark.parametrize("count", [5, 600])
def test_a_size_per_task_with_each_list_on_either_side(memory, places, count):
    sizes = [*torch.randint(200, (count - 2,)).tolist(), 0, 150_000]
    check(memory, packed(sizes), sizes, places)


@pytest.mark.parametrize("place", ["device", "pageable"])
@pytest.mark.parametrize("count", [23, 24, 219, 220, 519, 520, 65_535, 65_536, 70_000])
def test_task_counts_around_each_limit(memory, place, count):
    if count > 1000 and memory.backend.is_simulated:
        pytest.skip("too slow to simulate")
    check(memory, packed([20] * count), [20], (place,) * 3)


@pytest.mark.parametrize("count", [1, 16, 17, 220, 221, 256, 257])
@pytest.mark.parametrize("size", [16, 4096 + 2048 + 16])
def test_short_host_lists_of_aligned_pieces(memory, count, size):
    starts = [(size * (count - 1 - i), (size + 16) * i) for i in range(count)]
    # A simulated chip takes its own memory for pinned, unless it comes from numpy.
    route = ("pageable" if memory.backend.is_simulated else "device",) * 2
    check(memory, starts, [size], ("pageable",) * 3, route)


@pytest.mark.parametrize("max_blocks", [0, 1, 3, 2**40])
@pytest.mark.parametrize("route", [("pinned", "device"), ("device", "pinned")])
def test_pinned_memory_and_block_limits(memory, route, max_blocks):
    check(memory, packed([40_000] * 9), [40_000], ("pageable",) * 3, route, max_blocks=max_blocks)


@pytest.mark.parametrize("sizes_place", ["device", "pageable"])
@pytest.mark.parametrize("count", [4, 600])
def test_one_list_may_mix_pinned_pools_and_the_device(memory, count, sizes_place):
    data = noise(4, count, 48, dtype=torch.uint8)
    places = ("device", "pinned", "pinned", "device")
    sources = [memory.put(rows, place) for rows, place in zip(data, places, strict=True)]
    targets = [memory.put(marked(count, 48, dtype=torch.uint8), place) for place in places[1:]]
    src = [sources[i % 4][i].data_ptr() for i in range(count)]
    dst = [targets[i % 3][i].data_ptr() for i in range(count)]
    lists = map(memory.indices, (src, dst, [48]), ("pageable", "pageable", sizes_place))
    jitkv.batched_copy(*lists, memory.backend.device)
    memory.wait()
    expected, tasks = marked(3, count, 48, dtype=torch.uint8), torch.arange(count)
    expected[tasks % 3, tasks] = data[tasks % 4, tasks]
    assert torch.equal(torch.stack([target.cpu() for target in targets]), expected)


@pytest.fixture
def registered(memory):
    """A source in host memory that has another address on the device, and a target."""
    if memory.backend.name not in simulator.AMD_ARCHS:
        pytest.skip("only a simulated AMD chip is known to move registered memory")
    source = torch.arange(64, dtype=torch.uint8)
    return memory.put(source, "pinned"), torch.zeros_like(source)


@pytest.mark.parametrize("place", ["device", "pageable"])
def test_a_list_on_either_side_may_hold_the_devices_addresses(memory, registered, place):
    source, target = registered
    assert simulator.device_address(source) != source.data_ptr()
    lists = [simulator.device_address(source)], [target.data_ptr()], [64]
    jitkv.batched_copy(*(memory.indices(one, place) for one in lists), "cpu")
    assert torch.equal(target, source)


def test_debug_mode_refuses_a_hosts_address_in_a_device_list(memory, registered, debug_mode):
    source, target = registered
    lists = map(memory.indices, ([source.data_ptr()], [target.data_ptr()], [64]))
    with pytest.raises(ValueError, match=r"src_addresses: .* pass the list on the host"):
        jitkv.batched_copy(*lists, "cpu")
    assert not target.any()


def test_a_task_that_leaves_its_registered_range_is_refused(memory, registered):
    source, target = registered
    lists = [source.data_ptr() + 1], [target.data_ptr()], [64]
    with pytest.raises(ValueError, match="src_addresses: expected a task within one registered"):
        jitkv.batched_copy(*(memory.indices(one, "pageable") for one in lists), "cpu")
    assert not target.any()


def test_int32_sizes_a_scalar_size_and_no_tasks(backend):
    data = torch.full((8,), MARKER, dtype=torch.uint8, device=backend.device)
    data[0] = 7
    addresses = data.data_ptr() + torch.tensor([[0, 0], [3, 5]], device=backend.device)
    one = torch.tensor(1, dtype=torch.int32, device=backend.device)
    jitkv.batched_copy(*addresses[:, :0], one, backend.device)
    jitkv.batched_copy(*addresses, one, backend.device.type)
    assert (data == 7).nonzero().flatten().tolist() == [0, 3, 5]


def test_a_negative_size_on_the_host_raises_before_any_copy(memory):
    data = memory.put(torch.arange(8, dtype=torch.uint8), "device")
    lists = [data.data_ptr()] * 2, [data.data_ptr() + 4] * 2, [2, -1]
    with pytest.raises(ValueError, match=r"batched_copy: sizes: expected byte counts .* got -1"):
        jitkv.batched_copy(*(memory.indices(x, "pageable") for x in lists), memory.backend.device)
    assert data.tolist() == list(range(8))


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (0, torch.zeros(3, dtype=torch.int32), "src_addresses: expected int64, got torch.int32"),
        (1, torch.zeros(2, dtype=torch.int64), "dst_addresses: expected shape [3]"),
        (2, torch.zeros(2, dtype=torch.int64), "sizes: expected shape [1] or [3], got shape [2]"),
        (2, torch.zeros(3), "sizes: expected int32 or int64"),
        (3, "meta", "device: expected a CPU or a CUDA or ROCm GPU"),
        (3, "cuda:99", "device: expected a device that this machine has, got cuda:99"),
    ],
)
def test_bad_arguments_are_named(index, value, message):
    arguments = [*torch.zeros(3, 3, dtype=torch.int64), "cpu"]
    arguments[index] = value
    with pytest.raises(ValueError, match=re.escape(message)):
        jitkv.batched_copy(*arguments)


def test_tracing_raises_and_names_copy_pages():
    lists = torch.zeros(3, 1, dtype=torch.int64)
    with pytest.raises(RuntimeError, match=r"use jitkv\.copy_pages"):
        torch.compile(lambda: jitkv.batched_copy(*lists, "cpu"), backend="eager")()
