import contextlib
import itertools
import random
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jitkv
from jitkv import reference
from tests.copies.data import noise, same_bytes
from tests.oracle import (
    assert_matches_reference,
    assert_same_storages,
    marked,
    moved,
    storage_bytes,
)

SRC_PAGES, DST_PAGES = torch.tensor([5, 0, -1, 5, 2]), torch.tensor([1, 7, 3, 4, -2])
PLACES = "device", "pinned", "pageable"


def check(backend, src, dst, *layouts, pages=(SRC_PAGES, DST_PAGES), **options):
    assert_matches_reference(backend, "copy_pages", src, dst, *pages, *layouts, **options)


def test_k_v_and_scales_of_all_layers_move_in_one_call(backend):
    def layer(make):
        fp8 = torch.float8_e4m3fn
        return make(8, 16, 2, 64, dtype=fp8), make(8, 16, 2, 32), make(8, 1, 3, dtype=torch.float32)

    check(backend, [*layer(noise), *layer(noise)], [*layer(marked), *layer(marked)])


def test_the_reference_takes_bare_tensors_too():
    src, dst, expected = noise(8, 8, 4), marked(8, 8, 4), marked(8, 8, 4)
    reference.copy_pages(src, dst, torch.tensor([3]), torch.tensor([1]))
    expected[1] = src[3]
    assert same_bytes(dst, expected)


def test_more_pools_than_one_launch_takes(addressing_backend):
    check(addressing_backend, noise(300, 8, 24).unbind(0), marked(8, 300, 24).unbind(1))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("back", [False, True])
def test_nhd_to_aiters_layouts_and_back(addressing_backend, dtype, back):
    x = 16 // dtype.itemsize
    shapes = {"BHDNd": (2, 64 // x, 16, x), "BHDN": (2, 64, 16), "BHNDn": (2, 16 // x, 64, x)}
    plain = [noise(8, 16, 2, 64, dtype=dtype) for _ in shapes], ["NHD"]
    packed = [noise(8, *shape, dtype=dtype) for shape in shapes.values()], list(shapes)
    (src, src_layouts), (dst, dst_layouts) = (packed, plain) if back else (plain, packed)
    check(addressing_backend, src, dst, src_layouts, dst_layouts)


@pytest.mark.parametrize(
    ("src_layout", "src_shape", "dst_layout", "dst_shape"),
    [
        ("BHN(2D)", (8, 2, 4, 32), "2BNHD", (2, 8, 4, 2, 16)),
        ("BL2HND", (8, 3, 2, 2, 4, 8), "LBNH(2D)", (3, 8, 4, 2, 16)),
        ("BN(2D)", (8, 4, 576), "BND", (8, 4, 576)),
        ("BDNd", (8, 6, 5, 2), "BDNd", (8, 4, 5, 3)),
    ],
)
def test_layouts(addressing_backend, src_layout, src_shape, dst_layout, dst_shape):
    check(addressing_backend, [noise(*src_shape)], [marked(*dst_shape)], [src_layout], [dst_layout])


def test_pages_of_many_axes(addressing_backend):
    src = noise(8, *[2] * 10).permute(0, *range(10, 0, -1))
    check(addressing_backend, [src], [marked(8, *[2] * 10)])


@st.composite
def pool_pairs(draw):
    dtype = draw(st.sampled_from([torch.uint8, torch.float16, torch.float32]))
    sizes = {"B": 8, "H": draw(st.integers(1, 3))}
    sizes |= {axis: draw(st.sampled_from([1, 6, 8, 16, 24])) for axis in "ND"}

    def pool():
        own = dict(sizes)
        for axis in "ND":
            if draw(st.booleans()):
                inner = draw(st.sampled_from([n for n in (1, 2, 3, 8) if own[axis] % n == 0]))
                own |= {axis: own[axis] // inner, axis.lower(): inner}
        layout = draw(st.permutations(list(own)))
        strides, extent = {}, 1
        for axis in draw(st.permutations(layout)):
            strides[axis] = extent
            extent = extent * own[axis] + draw(st.sampled_from([0, 0, 0, 1, 16]))
        offset = draw(st.sampled_from([0, 0, 1, 16]))
        shape, steps = ([table[axis] for axis in layout] for table in (own, strides))
        return noise(extent + offset, dtype=dtype).as_strided(shape, steps, offset), "".join(layout)

    return pool(), pool()


@settings(max_examples=120)
@given(pair=pool_pairs(), max_blocks=st.sampled_from([0, 0, 0, 1]))
def test_any_layouts_strides_and_offsets(addressing_backend, pair, max_blocks):
    (src, src_layout), (dst, dst_layout) = pair
    check(addressing_backend, [src], [dst], [src_layout], [dst_layout], max_blocks=max_blocks)


@settings(max_examples=40)
@given(pair=pool_pairs(), route=st.permutations(PLACES))
def test_any_layouts_over_any_route(memory, pair, route):
    pools, layouts = zip(*pair, strict=True)
    src, dst = (
        memory.put(storage_bytes(pool), place)
        .view(pool.dtype)
        .as_strided(pool.shape, pool.stride(), pool.storage_offset())
        for pool, place in zip(pools, route, strict=False)
    )
    jitkv.copy_pages(src, dst, SRC_PAGES, DST_PAGES, *layouts)
    memory.wait()
    reference.copy_pages([pools[0]], [pools[1]], SRC_PAGES, DST_PAGES, *layouts)
    expected = storage_bytes(pools[1])
    assert same_bytes(storage_bytes(dst)[: len(expected)], expected)


def test_a_warm_plan_does_not_serve_a_worse_alignment(addressing_backend):
    for offset in (0, 1, 4):
        check(addressing_backend, [noise(520)[offset:][:512].view(8, 64)], [marked(8, 64)])


def test_strided_lists_of_either_type(addressing_backend):
    pages = (
        torch.arange(8, dtype=torch.int32)[::2],
        torch.tensor([[3, 9], [1, 9], [0, 9], [6, 9]])[:, 0],
    )
    check(addressing_backend, [noise(8, 46)], [marked(8, 46)], pages=pages)


@pytest.mark.parametrize("lists", ["device", "pageable"])
@pytest.mark.parametrize(("src_place", "dst_place"), list(itertools.product(PLACES, PLACES)))
def test_every_route_with_a_change_of_layout(memory, src_place, dst_place, lists):
    layers, pool = noise(2, 8, 16, 2, 32), marked(8, 3, 2, 32, 16)
    src, dst = memory.put(layers, src_place), memory.put(pool, dst_place)
    pages = memory.indices(SRC_PAGES, lists), memory.indices(DST_PAGES, lists)
    jitkv.copy_pages(src.unbind(0), dst.unbind(1)[1:], *pages, "NHD", "BHDN")
    memory.wait()
    reference.copy_pages(layers.unbind(0), pool.unbind(1)[1:], SRC_PAGES, DST_PAGES, "NHD", "BHDN")
    assert same_bytes(dst, pool)


def test_pools_in_different_places_share_a_call(memory):
    originals = [noise(8, 40) for _ in range(6)]
    pools = [memory.put(*item) for item in zip(originals, PLACES + PLACES[::-1], strict=True)]
    pages = memory.indices(SRC_PAGES, "pinned"), memory.indices(DST_PAGES, "device")
    jitkv.copy_pages(pools[:3], pools[3:], *pages)
    memory.wait()
    reference.copy_pages(originals[:3], originals[3:], SRC_PAGES, DST_PAGES)
    assert all(map(same_bytes, pools, originals))


@pytest.mark.parametrize("lists", ["device", "pageable"])
@pytest.mark.parametrize("count", [22, 23, 110, 111, 300, 520, 70_000])
def test_list_lengths_around_each_limit(memory, lists, count):
    if count > 1000 and memory.backend.is_simulated:
        count = 3000
    pool, order = noise(count, 3), torch.randperm(count)
    src, dst = memory.put(pool, "device"), memory.put(marked(count, 3), "device")
    jitkv.copy_pages(src, dst, memory.indices(order, lists), memory.indices(range(count), lists))
    assert same_bytes(dst, pool[order])


@pytest.mark.parametrize("lists", ["device", "pageable"])
@pytest.mark.parametrize("count", [1, 5, 6, 73, 85, 86])
def test_dense_pages_of_three_pools(memory, lists, count):
    pools, order = noise(3, count, 2056), torch.randperm(count)
    src, dst = memory.put(pools, "device"), memory.put(marked(3, count, 2064), "device")
    pages = memory.indices([*order, -1], lists), memory.indices([*range(count), 0], lists)
    jitkv.copy_pages(src.unbind(0), dst[..., :2056].unbind(0), *pages)
    assert same_bytes(dst, torch.cat([pools[:, order], marked(3, count, 8)], dim=2))


def test_pages_beyond_4_gib(real_backend):
    pool = torch.empty(4097, 1 << 20, dtype=torch.uint8, device=real_backend.device)[:, :64]
    pool[0], pool[1], pool[4096] = 1, 2, 3
    jitkv.copy_pages(pool, pool, torch.tensor([1]), torch.tensor([4096]))
    assert [pool[page].unique().tolist() for page in (0, 4096)] == [[1], [2]]


def test_nothing_to_copy(addressing_backend):
    none = torch.empty(0, dtype=torch.int64)
    check(addressing_backend, [noise(8, 4)], [marked(8, 4)], pages=(none, none))
    check(addressing_backend, [torch.empty(8, 0)], [torch.empty(8, 0)])
    check(addressing_backend, [], [])


@pytest.mark.parametrize("lists", ["device", "pageable"])
@pytest.mark.parametrize(
    ("source", "target", "bad"), [(8, 1, 8), (1, 6, 6), (2**32 + 1, 1, 2**32 + 1)]
)
def test_a_page_past_the_end_of_any_pool_is_not_followed(memory, lists, source, target, bad):
    pool, before = noise(8, 32), marked(2, 8, 32)
    src, dst = memory.put(pool, "device"), memory.put(before, "device")
    pages = memory.indices([0, source], lists), memory.indices([2, target], lists)
    with memory.backend.faulting(f"copy_pages: page {bad} "):
        jitkv.copy_pages([src, src], [dst[0], dst[1, :6]], *pages)
    if memory.backend.name != "cpu":
        before[:, 2] = pool[0]
    assert same_bytes(dst, before)


def test_a_list_that_the_copy_overwrites_leads_nowhere_else(memory):
    storage = memory.indices([1, 2, *[0] * 62], "pageable")
    src, pages = memory.indices([40, 7]), memory.indices([0, 1], "pageable")
    jitkv.copy_pages(src, storage[:4], pages, storage[:2])
    assert storage.tolist() == [1, 40, 7, *[0] * 61]


CLASHES = {
    "chain": (lambda p: ([p], [p]), [0, 1, 2], [1, 2, 3], "both a source and a target, got page 1"),
    "repeat": (lambda p: ([p], [p]), [0, 1, 2], [4, 5, 4], "target page once, got page 4"),
    "onto a kept page": (lambda p: ([p], [p]), [0, 1, 2], [0, 0, 4], "target page once"),
    "shifted view": (lambda p: ([p[2:]], [p]), [0, 1, 4], [3, 7, 0], "got page 1"),
    "every other page": (lambda p: ([p[::2]], [p]), [0, 1, 3], [7, 6, 5], "got page 3"),
    "crossed": (lambda p: (p.unbind(1), p.unbind(1)[::-1]), [0, 1, 2], [0, 4, 5], "got page 0"),
    "K and V overlap": (lambda p: ([p[:-1], p[1:]],) * 2, [0, 0, 0], [1, 3, 5], "got page 0"),
    "another tensor's target, shifted": (
        lambda p: ([p[:, 0], p[1:, 1]], [p[:, 1], p[:, 0].clone()]),
        [0, 1, 2],
        [3, 6, 7],
        "both a source and a target, got page 2",
    ),
    "shifted targets": (
        lambda p: ([p.clone(), p.clone()], [p, p[1:]]),
        [0, 1, 2],
        [0, 3, 4],
        "no page to be a target of two tensors",
    ),
    "transposed in place": (lambda p: ([p], [p.mT]), [0, 1, 2], [0, 4, 5], "got page 0"),
}


@pytest.mark.parametrize(("views", "sources", "targets", "message"), CLASHES.values(), ids=CLASHES)
def test_clashing_host_lists_raise_also_on_a_warm_plan(memory, views, sources, targets, message):
    pool = memory.put(noise(8, 2, 4, 4), "device")
    pages = memory.indices([0, -1, -1], "pageable"), memory.indices([5, -1, -1], "pageable")
    jitkv.copy_pages(*views(pool), *pages)
    before = pool.clone()
    pages[0][:], pages[1][:] = torch.tensor(sources), torch.tensor(targets)
    with pytest.raises(ValueError, match=message):
        jitkv.copy_pages(*views(pool), *pages)
    assert same_bytes(pool, before)


def test_what_only_looks_like_a_clash(memory):
    pool = memory.put(noise(8, 2, 16), "device")
    expected = pool.to("cpu", copy=True)
    for views, sources, targets in [
        (lambda p: ([p], [p]), [0, 0, 3], [0, 1, 3]),
        (lambda p: ([p[:, 0]], [p[:, 1]]), [0, 1, 2], [1, 2, 0]),
        (lambda p: ([p[:4]], [p[4:]]), [0, 1, 2], [1, 2, 0]),
        (lambda p: ([p, p], [p, p]), [0, 1, 2], [0, 5, 4]),
        (lambda p: ([p[:-1], p[1:]],) * 2, [0, 2, 0], [4, 2, 6]),
    ]:
        pages = memory.indices(sources, "pageable"), memory.indices(targets, "pageable")
        jitkv.copy_pages(*views(pool), *pages)
        reference.copy_pages(*views(expected), *pages)
        assert same_bytes(pool, expected)


def test_clashes_between_any_views_of_one_pool(memory):
    draw = random.Random(0)
    pool, rows = memory.put(noise(64, 8), "device"), range(64)
    pages = memory.indices([0, 0], "pageable"), memory.indices([0, 0], "pageable")
    for _ in range(300):
        cuts = [slice(draw.randrange(30), None, draw.choice([1, 2, 2, 4])) for _ in range(4)]
        src, dst = cuts[:2], [draw.choice([cuts[i], cuts[i + 2]]) for i in range(2)]
        sources, targets = draw.choices(range(8), k=2), draw.sample(range(8), 2)
        pages[0][:], pages[1][:] = torch.tensor(sources), torch.tensor(targets)
        pairs = {(rows[a], rows[b]) for a, b in zip(src, dst, strict=True)}
        moves = [(a[i], b[j]) for a, b in pairs for i, j in zip(sources, targets, strict=True)]
        touched = [row for move in moves for row in move]
        clashes = any(a != b and touched.count(b) > 1 for a, b in moves)
        expected = pool.clone()
        with pytest.raises(ValueError, match="no page") if clashes else contextlib.nullcontext():
            jitkv.copy_pages([pool[cut] for cut in src], [pool[cut] for cut in dst], *pages)
        for a, b in () if clashes else moves:
            expected[b] = expected[a]
        assert same_bytes(pool, expected)


def test_debug_mode_checks_device_lists(addressing_backend, monkeypatch):
    monkeypatch.setenv("JITKV_DEBUG", "1")
    jitkv.build.dispatcher.forget_plans()
    pool, pages = moved((noise(8, 16), torch.arange(4)), addressing_backend.device)
    with pytest.raises(ValueError, match="both a source and a target"):
        jitkv.copy_pages(pool, pool, pages[:3], pages[1:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dst": []}, "dst: expected as many tensors as src has, 1, got 0"),
        ({"dst": [marked(8, 4, 2, 8).half()]}, "dst[0]: expected src[0]'s dtype torch.bfloat16"),
        ({"dst": [marked(8, 2, 4, 8)]}, "dst[0]: expected pages of shape [4, 2, 8], as in src[0]"),
        ({"dst": [marked(1, 4, 2, 8).expand(8, 4, 2, 8)]}, "whose elements are distinct"),
        ({"src": [marked()]}, "src[0]: expected a tensor whose first axis is the page"),
        ({"dst_pages": DST_PAGES[:2]}, "dst_pages: expected shape [5], got shape [2]"),
        ({"src_pages": SRC_PAGES.float()}, "src_pages: expected int32 or int64"),
        ({"src_layouts": ["NHD"] * 2}, "src_layouts: expected one layout, or one for each"),
        ({"src_layouts": "BHD"}, "src[0]: expected 3 axes for layout BHD"),
        ({"src_layouts": "NHD,HND"}, "the layout of src[0]: expected one layout for each tensor"),
        ({"src_layouts": "B2ND"}, "src[0]: expected size 2 on the K-or-V axis"),
        ({"src_layouts": "NHD", "dst_layouts": "HND"}, "got [1, 1, 2, 4, 8]"),
        ({"max_blocks": -1}, "max_blocks: expected a number of thread blocks"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"src": [noise(8, 4, 2, 8)], "dst": [marked(8, 4, 2, 8)]}
    arguments = good | {"src_pages": SRC_PAGES, "dst_pages": DST_PAGES} | change
    before = moved(arguments, "cpu")
    with pytest.raises(ValueError, match=f"jitkv.copy_pages: .*{re.escape(message)}"):
        jitkv.copy_pages(**arguments)
    assert_same_storages(arguments, before)
