"""Arguments that share memory give what separate copies would, or are refused."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jitkv
from jitkv import reference
from tests.attention.batches import Model
from tests.oracle import assert_same_storages, marked, moved, randn
from tests.writes.test_errors import good

ops = torch.ops.jitkv
ROTATION = torch.tensor([1, 2, 3, 0])


def assert_as_with_copies(backend, op, arguments, inputs):
    """The reference gets a copy of each of `inputs`. The second call runs on a warm plan."""
    for _ in range(2):
        got, expected = moved(arguments, backend.device), moved(arguments, "cpu")
        getattr(jitkv, op)(**got)
        getattr(reference, op)(**expected | {name: expected[name].clone() for name in inputs})
        for name, tensor in got.items():
            torch.testing.assert_close(tensor.cpu(), expected[name], rtol=0.02, atol=0.02)


def assert_refused(backend, op, arguments, written, other):
    got = moved(arguments, backend.device)
    with pytest.raises(ValueError, match=f"{op}: {written}: expected other memory than {other}'s"):
        getattr(ops, op)(**got)
    assert_same_storages(got, arguments)


@pytest.mark.parametrize(
    "roles",
    [("key", "value", "key_out"), ("key", "query"), ("value", "query"), ("value", "key_out")],
    ids="=".join,
)
def test_one_tensor_in_two_roles_of_rotary_write(addressing_backend, roles):
    arguments = good("rotary_write") | dict.fromkeys(roles, randn(5, 2, 64))
    assert_as_with_copies(addressing_backend, "rotary_write", arguments, ["key", "value"])


def test_key_out_one_row_past_key(addressing_backend):
    rows = randn(6, 2, 64)
    arguments = good("rotary_write") | {"key": rows[:5], "key_out": rows[1:]}
    assert_as_with_copies(addressing_backend, "rotary_write", arguments, ["key"])


def counting_pool():
    return torch.arange(16.0).view(4, 4, 1, 1).repeat(1, 1, 1, 8)


WRITES = {
    "write": lambda rows, pool, slots: ops.write(rows, None, pool, None, slots),
    "flash": lambda rows, pool, slots: ops.reshape_and_cache_flash(
        rows, rows, pool, pool.clone(), slots, "auto"
    ),
    "xllm": lambda rows, pool, slots: ops.reshape_paged_cache(
        slots, rows, rows, pool.clone(), pool
    ),
    "mla": lambda rows, pool, slots: ops.concat_and_cache_mla(
        rows[:, 0, :4], rows[:, 0, 4:], pool[:, :, 0], slots, "auto"
    ),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_tokens_from_the_cache_itself(addressing_backend, write):
    pool, slots = moved((counting_pool(), ROTATION), addressing_backend.device)
    write(pool[0], pool, slots)
    assert pool[0].flatten(1).T.tolist() == [[3, 0, 1, 2]] * 8


def test_only_the_rows_that_are_read_are_staged():
    pool = counting_pool().repeat(1000, 1, 1, 1)
    with torch.profiler.profile(profile_memory=True) as profile:
        jitkv.write(pool.flatten(0, 1), None, pool, None, ROTATION)
    assert max(event.cpu_memory_usage for event in profile.events()) == pool[0].nbytes
    assert pool[0, :, 0, 0].tolist() == [3, 0, 1, 2]


def test_slots_inside_the_cache(addressing_backend):
    pool = counting_pool()
    pool[0, 1, 0, :4] = ROTATION.int().view(torch.float32)
    arguments = {"key": torch.randn(4, 1, 8), "key_cache": pool}
    got = moved(
        arguments | {"slots": pool[0, 1, 0, :4].view(torch.int32)}, addressing_backend.device
    )
    jitkv.write(**got, value=None, value_cache=None)
    assert torch.equal(got["key_cache"][0].cpu(), arguments["key"].roll(1, 0))


def one_row_apart(*shape, dtype=torch.bfloat16):
    both = marked(2, *shape, dtype=dtype).flatten(0, -2)
    count = len(both) // 2
    return both[:count].view(shape), both[1 : count + 1].view(shape)


def named(names, tensors):
    return dict(zip(names.split(), tensors, strict=True))


def inside(cache, *shape, dtype=torch.bfloat16):
    return cache.flatten().view(dtype)[: torch.Size(shape).numel()].view(shape)


CACHE, FP8_CACHE = marked(8, 16, 2, 64), marked(8, 16, 2, 64, dtype=torch.float8_e4m3fn)
REFUSED = [
    ("write", named("key_cache value_cache", one_row_apart(8, 16, 2, 64))),
    ("gather", named("key_out value_out", one_row_apart(5, 2, 64))),
    ("gather", named("value_cache key_out", (CACHE, inside(CACHE, 5, 2, 64)))),
    (
        "write_quantized",
        named("key_scale value_scale", one_row_apart(8, 1, 2, dtype=torch.float32)),
    ),
    (
        "write_quantized",
        named("key_cache key_scale", (FP8_CACHE, inside(FP8_CACHE, 8, 1, 2, dtype=torch.float32))),
    ),
    ("rotary_write", named("query key_out", one_row_apart(5, 2, 64))),
    ("rotary_write", named("query key_cache", (inside(CACHE, 5, 4, 64), CACHE))),
    ("rotary_write", named("cos_sin key_cache", (inside(CACHE, 9, 64), CACHE))),
]


@pytest.mark.parametrize(("op", "changes"), REFUSED, ids=["-".join(one[1]) for one in REFUSED])
def test_overlap_is_refused_on_a_warm_plan(real_backend, op, changes):
    other, written = changes
    separate = {name: tensor.clone() for name, tensor in changes.items()}
    getattr(jitkv, op)(**moved(good(op) | separate, real_backend.device))
    assert_refused(real_backend, op, good(op) | changes, written, other)


def test_attention_into_its_own_cache_is_refused(real_backend):
    arguments = named("query key_cache value_cache page_table seq_lens", Model().call([20, 5])[1])
    results = {"out": inside(arguments["value_cache"], 2, 8, 64), "lse": None}
    assert_refused(real_backend, "decode_into", results | arguments, "out", "value_cache")


def test_pages_that_overlap_in_part_are_refused(addressing_backend):
    rows, pages = moved((randn(33, 16), torch.arange(4)), addressing_backend.device)
    before = rows.clone()
    with pytest.raises(ValueError, match="pages that overlap in part"):
        jitkv.copy_pages(rows[:32].view(8, 4, 16), rows[1:].view(8, 4, 16), pages, pages)
    assert torch.equal(rows, before)


@st.composite
def views(draw):
    """The offset and strides of a [2, 3, 4] view whose own elements are distinct."""
    strides, reach = [0, 0, 0], 0
    for axis in draw(st.permutations(range(3))):
        strides[axis] = reach + draw(st.integers(1, 7))
        reach += (axis + 1) * strides[axis]
    return strides, draw(st.integers(0, 30))


@settings(max_examples=150)
@given(key=views(), value=views())
def test_caches_are_refused_exactly_if_they_share_an_element(key, value):
    storage, rows, slots = torch.arange(999.0), torch.zeros(1, 1, 4), torch.tensor([-1])
    caches = [storage.as_strided((2, 3, 4), *view) for view in (key, value)]
    if torch.isin(*caches).any():
        with pytest.raises(ValueError, match="value_cache: expected other memory"):
            jitkv.write(rows, rows, *caches, slots, "BND")
    else:
        jitkv.write(rows, rows, *caches, slots, "BND")


@pytest.fixture
def compiler():
    torch._dynamo.reset()
    with torch._inductor.config.patch(force_disable_caches=True):
        yield lambda function: torch.compile(function, fullgraph=True)


def test_a_copy_of_the_key_that_the_compiler_drops(real_backend, compiler):
    def step(query, key, value, **others):
        key = key * 2
        jitkv.rotary_write(query, key, key.clone(), **others, key_out=key)

    arguments = good("rotary_write")
    got, expected = (moved(arguments, real_backend.device) for _ in range(2))
    compiler(step)(**got)
    step(**expected)
    assert_same_storages(got, expected)


def assigned(tensor):
    copy = torch.empty_like(tensor)
    copy[:] = tensor
    return copy


SNAPSHOTS = {"clone": torch.clone, "stack": lambda x: torch.stack([x])[0], "assignment": assigned}


@pytest.mark.parametrize("snapshot", SNAPSHOTS.values(), ids=SNAPSHOTS)
def test_compiled_write_from_a_snapshot(real_backend, compiler, snapshot):
    pool, slots = moved((counting_pool(), ROTATION), real_backend.device)
    compiler(lambda pool: jitkv.write(snapshot(pool[0]), None, pool, None, slots))(pool)
    assert pool[0, :, 0, 0].tolist() == [3, 0, 1, 2]


COPIES = {
    "copy_pages": lambda src, dst, pairs: jitkv.copy_pages(src, dst, pairs[:, 0], pairs[:, 1]),
    "swap_blocks": lambda src, dst, pairs: ops.swap_blocks(src, dst, 128, pairs),
    "swap_blocks.aiter": ops.swap_blocks.aiter,
}


@pytest.mark.parametrize(
    ("copy", "snapshot"), [*zip(COPIES.values(), SNAPSHOTS.values(), strict=True)], ids=COPIES
)
def test_compiled_page_copy_from_a_snapshot(real_backend, compiler, copy, snapshot):
    pairs = torch.stack([torch.arange(4), ROTATION], 1)
    pool, pairs = moved((counting_pool(), pairs), real_backend.device)
    compiler(lambda pool: copy(snapshot(pool), pool, pairs))(pool)
    assert pool[:, 0, 0, 0].tolist() == [12, 0, 4, 8]


@pytest.mark.slow
def test_a_snapshot_of_a_buffer_through_aot_inductor(tmp_path):
    class Rotate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pool = torch.nn.Buffer(counting_pool())

        def forward(self, slots):
            jitkv.write(self.pool[0].clone(), None, self.pool, None, slots)
            return self.pool[0, :, 0, 0] + 0

    program = torch.export.export(Rotate(), (ROTATION,))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    assert torch._inductor.aoti_load_package(path)(ROTATION).tolist() == [3, 0, 1, 2]
