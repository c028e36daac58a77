"""A traced call equals eager on the whole pool, in place, or raises."""

import pytest
import torch

import jitkv
from tests.conftest import needs_gpu
from tests.oracle import assert_same_storages, marked, moved, randn

ops = torch.ops.jitkv
REFUSAL = "separate tensors; or one pool once.*jitkv.unalias"
FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    with torch._inductor.config.patch(force_disable_caches=True):
        yield


def tokens(count):
    return randn(count, 2, 64), randn(count, 2, 64), torch.randperm(128)[:count]


def assert_compiles_in_place(backend, function, calls, wrap=lambda *args: args, **options):
    """`wrap` makes the function's arguments from a call's, outside the graph."""
    compiled = torch.compile(function, fullgraph=True, **options)
    for args in calls:
        got, expected = moved(args, backend.device), moved(args, backend.device)
        function(*wrap(*expected))
        with torch._dynamo.config.patch(error_on_recompile=True):
            compiled(*wrap(*got))
        assert_same_storages(got, expected)
        # Once more, watching for a copy of the pool.
        wrapped = wrap(*got)
        with torch.profiler.profile(profile_memory=True) as profile:
            compiled(*wrapped)
        largest = max(t.untyped_storage().nbytes() for t in got if isinstance(t, torch.Tensor))
        allocated = [max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events()]
        assert max(allocated, default=0) < largest // 8


def test_separate_tensors_with_any_token_count(real_backend):
    def step(key, value, slots, key_cache, value_cache):
        jitkv.write(key, value, key_cache, value_cache, slots)

    calls = [(*tokens(n), marked(p, 16, 2, 64), marked(p, 16, 2, 64)) for n, p in [(5, 8), (9, 11)]]
    assert_compiles_in_place(real_backend, step, calls, dynamic=True)


def test_one_graph_serves_every_layer_of_a_pool(real_backend):
    def step(key, value, slots, pool, layer):
        jitkv.write(key, value, pool, None, slots, "BL2HND", layer, FP8)

    pool = marked(8, 4, 2, 2, 16, 64, dtype=torch.uint8)
    calls = [(*tokens(5), pool, layer) for layer in (2, 3, 0, 1)]
    assert_compiles_in_place(real_backend, step, calls, dynamic=True)


def test_unaliased_views_with_scales_inside_the_pages(real_backend):
    def views(key, value, slots, pool, layer):
        rows = pool[:, layer].unbind(1)
        caches = [row[..., :64].view(FP8) for row in rows]
        scales = [row[..., 64:].view(torch.float32)[..., 0] for row in rows]
        return key, value, *map(jitkv.unalias, caches + scales), slots

    pool = marked(8, 3, 2, 16, 2, 68, dtype=torch.uint8)
    calls = [(*tokens(5), pool, layer) for layer in (0, 2, 1)]
    assert_compiles_in_place(real_backend, lambda *a: jitkv.write_quantized(*a), calls, views)


def test_one_layer_of_a_pool_sliced_outside(real_backend):
    def step(key, value, slots, layer_pool):
        jitkv.write(key, value, layer_pool, None, slots, "B2NHD")

    calls = [(*tokens(5), marked(8, 3, 2, 16, 2, 64), layer) for layer in (1, 0, 2)]
    assert_compiles_in_place(real_backend, step, calls, lambda *a: (*a[:3], a[3][:, a[4]]))


def rotate_then_gather(qkv, slots, cos_sin, pool, table, starts, out):
    query, key, value = qkv.chunk(3, 1)
    jitkv.rotary_write(query, key, value, pool, None, slots, slots, cos_sin, "B2NHD", key_out=key)
    jitkv.gather(pool, None, table, starts, *out.chunk(2, 1), "B2NHD")


def rotary_arguments(count):
    table, starts = torch.tensor([[0, 1]]), torch.tensor([0, count])
    cache = (marked(64, 2, 16, 2, 64), table, starts, marked(count, 4, 64))
    return randn(count, 6, 64), torch.arange(count), randn(32, 64), *cache


def test_activations_may_be_sliced_in_the_graph(real_backend):
    calls = [rotary_arguments(count) for count in (5, 9)]
    assert_compiles_in_place(real_backend, rotate_then_gather, calls, dynamic=True)


def test_an_offset_that_is_a_product_of_dynamic_sizes(real_backend):
    def read(pool, table, starts, out):
        jitkv.gather(pool, None, table, starts, out[0], out[1], "B2NHD")

    arguments = (
        randn(64, 2, 16, 4, 8),
        torch.tensor([[1]]),
        torch.tensor([0, 3]),
        marked(2, 3, 4, 8),
    )
    assert_compiles_in_place(real_backend, read, [arguments], dynamic=True)


def rotate_a_view_of(make_query, hidden, slots, cos_sin, pool):
    query, key = make_query(hidden), hidden[:5, :128].view(5, 2, 64)
    jitkv.rotary_write(
        query[:, 128:].view(5, 4, 64), key, key, pool, None, slots, slots, cos_sin, "B2NHD"
    )
    return query


def test_a_view_of_an_intermediate():
    arguments = (
        torch.ones(5, 384).bfloat16(),
        torch.arange(5),
        randn(32, 64),
        marked(8, 2, 16, 2, 64),
    )
    project = lambda hidden: hidden @ torch.eye(384, dtype=hidden.dtype)  # noqa: E731
    got, expected = moved(arguments, "cpu"), moved(arguments, "cpu")
    query = torch.compile(rotate_a_view_of, fullgraph=True)(project, *got)
    assert torch.equal(query, rotate_a_view_of(project, *expected))
    assert_same_storages(got, expected)


def test_a_view_of_a_copy_that_the_compiler_would_drop_is_refused():
    arguments = randn(10, 384), torch.arange(5), randn(32, 64), marked(8, 2, 16, 2, 64)
    with pytest.raises(Exception, match=REFUSAL):
        torch.compile(rotate_a_view_of, fullgraph=True)(lambda x: x[5:].clone(), *arguments)


def test_a_sliced_activation_is_refused_once_it_has_an_offset():
    compiled = torch.compile(rotate_then_gather, backend="aot_eager", fullgraph=True)
    qkv, *others = rotary_arguments(5)
    compiled(qkv, *others)
    with pytest.raises(Exception, match=REFUSAL):
        compiled(randn(6, 6, 64)[1:], *others)


def write_both(key, value, slots, key_cache, value_cache):
    ops.write(key, value, key_cache, value_cache, slots)


def write_layers(key, value, slots, *pools):
    for pool in pools:
        ops.write(key, value, pool, None, slots, "B2NHD")


def write_then_read_an_alias(key, value, slots, pool, alias):
    write_layers(key, value, slots, pool)
    return alias + 1


UNSAFE = {
    "planes sliced inside": (
        lambda *a: write_both(*a[:3], a[3][0], a[3][1]),
        lambda p: [p[:, 0].transpose(0, 1)],
    ),
    "pages sliced inside": (
        lambda *a: write_both(*a[:3], *a[3].unbind(1)),
        lambda p: [p[:, 0].clone()],
    ),
    "layer sliced inside": (lambda *a: write_layers(*a[:3], a[3][:, 1]), lambda p: [p]),
    "layer of a copy": (lambda *a: write_layers(*a[:3], a[3].clone()[:, 1]), lambda p: [p]),
    "dtype of a copy": (
        lambda *a: write_layers(*a[:3], a[3].clone().view(torch.float16)),
        lambda p: [p[:, 0]],
    ),
    "K and V sliced outside": (write_both, lambda p: p[:, 1].unbind(1)),
    "layers sliced outside": (write_layers, lambda p: p.unbind(1)),
    "an alias read later": (write_then_read_an_alias, lambda p: [p[:, 1], p[:, 1, 0]]),
    "dtype viewed inside": (
        lambda *a: write_layers(*a[:3], a[3].view(torch.float16)),
        lambda p: [p[:, 0]],
    ),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("form", UNSAFE)
def test_unsafe_forms_are_refused(form, dynamic):
    function, views = UNSAFE[form]
    pool = marked(8, 3, 2, 16, 2, 64)
    with pytest.raises(Exception, match=REFUSAL):
        torch.compile(function, fullgraph=True, dynamic=dynamic)(*tokens(5), *views(pool))
    assert torch.equal(pool, marked(*pool.shape))


def test_no_tokens(real_backend):
    arguments = (*tokens(0), marked(8, 16, 2, 64), marked(8, 16, 2, 64))
    assert_compiles_in_place(real_backend, write_both, [arguments])


@needs_gpu
def test_reduce_overhead(gpu):
    caches = moved((marked(8, 16, 2, 64), marked(8, 16, 2, 64)), gpu.device)
    expected = moved(caches, "cpu")
    for cache in caches:
        torch._dynamo.mark_static_address(cache)
    compiled = torch.compile(write_both, mode="reduce-overhead", fullgraph=True)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        key, value, slots = tokens(5)
        compiled(*moved((key, value, slots), gpu.device), *caches)
        jitkv.reference.write(key, value, *expected, slots)
        assert_same_storages(caches, expected)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


def opcheck_calls():
    key, value, slots = tokens(5)
    slots = slots.sort().values

    def caches(dtype=torch.bfloat16):
        return [marked(8, 16, 2, 64, dtype=dtype) for _ in "kv"]

    def packed(dtype=torch.int8):
        return marked(8, 2, 4, 16, 16, dtype=dtype), marked(8, 2, 64, 16, dtype=dtype)

    def scales(*shape):
        return torch.ones(shape), torch.ones(shape)

    table, starts = torch.tensor([[3, 1]]), torch.tensor([0, 5])
    return {
        "write": (key, value, *caches(), slots),
        "write_quantized": (key, value, *caches(torch.int8), *scales(8, 16, 2), slots),
        "rotary_write": (key.clone(), key, value, *caches(), slots, slots, randn(128, 64)),
        "gather": (*caches(), table, starts, key, value),
        "reshape_and_cache": (key, value, *packed(torch.bfloat16), slots, "auto"),
        "reshape_and_cache_flash": (key, value, *caches(torch.uint8), slots, "fp8", *scales(1)),
        "reshape_paged_cache": (slots, key, value, *caches()),
        "concat_and_cache_mla": (key[:, 0], value[:, 0], marked(8, 16, 128), slots, "auto"),
        "concat_and_cache_mla_rope_fused": (
            slots,
            key.clone(),
            key[:, 0].clone(),
            value[:, 0],
            randn(128, 64),
            True,
            slots,
            marked(8, 16, 128),
            "auto",
            torch.ones(1),
        ),
        "indexer_k_quant_and_cache": (
            key[:, 0],
            marked(8, 16, 68, dtype=torch.uint8),
            slots,
            64,
            "ue8m0",
        ),
        "reshape_and_cache_with_pertoken_quant": (key, value, *packed(), *scales(2, 128), slots),
        "reshape_and_cache_with_block_quant": (
            key[None],
            value[None],
            *packed(),
            *scales(2, 8),
            slots,
        ),
    }


@pytest.mark.parametrize("name", opcheck_calls())
def test_opcheck(real_backend, name):
    torch.library.opcheck(getattr(ops, name), moved(opcheck_calls()[name], real_backend.device))
