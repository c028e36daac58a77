"""Edges of the contract. They share one shape, and so a few builds."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jitkv
from jitkv import reference
from tests.attention.batches import BF16, E4M3, FP16, Model, assert_close, check, run
from tests.oracle import assert_same_storages, marked, moved

MODEL = Model()
SCALED = Model(4, 1, 128, cache=E4M3, scales=("token", "token"), layout="B2HND")
WIDE_MLA = Model(128, 1, 576, 512, page_size=64, layout="BND")


def nan_cache():
    return torch.full((8, 16, 2, 64), torch.nan, dtype=BF16)


def attend(backend, keys, values, table, lengths, **options):
    """With a query of zeros, so that the output is the mean of the visible values."""
    query = torch.zeros(len(lengths), 8, 64, dtype=BF16)
    args = [query, keys, values, torch.tensor(table), torch.tensor(lengths)]
    return run(backend, "decode", args, options)


def counting_caches(tokens):
    """Pages 0, 1, ... hold K = 1 and V[t] = t, and then NaN."""
    keys, values = nan_cache(), nan_cache()
    keys.view(-1, 2, 64)[:tokens] = 1
    values.view(-1, 2, 64)[:tokens] = torch.arange(tokens)[:, None, None]
    return keys, values


def test_nan_in_the_tail_of_a_page_stays_there(addressing_backend):
    keys, _ = counting_caches(17)
    out, lse = attend(addressing_backend, keys, keys, [[0, 1, 2]], [17])
    assert (out == 1).all()
    torch.testing.assert_close(lse, torch.full((1, 8), math.log(17)))


def test_weights_far_behind_a_dominant_key_still_count(addressing_backend):
    """Its value is 0, as an attention sink's nearly is, so they are the whole result."""
    op, (query, pool, _, *indices), options = SCALED.call([256])
    first = indices[0][0, 0]
    pages = torch.zeros(pool.shape)
    pages[:, 1] = 1
    pages[first, 0, :, 0], pages[first, 1, :, 0] = 1.5, 0  # it leads by 1.5 * 128 ** 0.5 = 17
    args = [torch.ones_like(query), pool.copy_(pages), None, *indices]
    options["key_scale"].fill_(1), options["value_scale"].fill_(1)
    out, _ = run(addressing_backend, op, args, options)
    expected, _ = reference.decode_float64(*args, **options)
    torch.testing.assert_close(out.double(), expected, rtol=5e-3, atol=0)


@pytest.mark.parametrize("evicted", [0, -1, 1 << 40])
def test_pages_before_the_window_are_not_followed(addressing_backend, evicted):
    keys, values = counting_caches(20)
    keys[0] = values[0] = torch.nan
    out, _ = attend(addressing_backend, keys, values, [[evicted, 1]], [20], window=4)
    assert (out == 17.5).all()


def test_empty_request_gives_zeros_whatever_the_workspace_held(addressing_backend):
    for size in (1 << 12, 1 << 18, 1 << 22):
        torch.full((size,), torch.nan, device=addressing_backend.device)
    out, lse = check(addressing_backend, *MODEL.call([5, 17, 3, 0], sinks=torch.zeros(8)))
    assert (out[3] == 0).all()
    assert (lse[3] == -math.inf).all()


@pytest.mark.parametrize("side", [1, 2])
def test_visible_nan_reaches_its_own_heads_only(addressing_backend, side):
    op, args, options = MODEL.call([300, 20])
    args[side][args[3][0, 9], 3, 1] = torch.nan
    out, _ = run(addressing_backend, op, args, options)
    expected = torch.zeros(2, 8, 64, dtype=torch.bool)
    expected[0, 4:] = True
    assert torch.equal(out.isnan(), expected)


@settings(max_examples=12)
@given(
    requests=st.lists(st.tuples(st.integers(0, 150), st.integers(0, 20)), min_size=1, max_size=5),
    window=st.integers(1, 200),
    sink_tokens=st.sampled_from([0, 0, 1, 16, 40]),
)
def test_ragged_queries_under_any_window(addressing_backend, requests, window, sink_tokens):
    lengths, queries = map(list, zip(*requests, strict=True))
    options = {"window": window, "sink_tokens": sink_tokens, "sinks": torch.randn(8)}
    check(addressing_backend, *MODEL.call(lengths, queries, **options))


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_sinks_may_be_a_models_own_16_bit_weights(addressing_backend, dtype):
    sinks = (3 * torch.randn(16)).to(dtype)[::2]
    check(addressing_backend, *MODEL.call([5, 17, 3], sinks=sinks))


def test_rows_of_no_request_read_as_empty(addressing_backend):
    op, args, options = MODEL.call([40, 9], [3, 2])
    args[0] = torch.cat([torch.full((1, 8, 64), torch.nan), args[0], torch.ones(3, 8, 64)]).to(BF16)
    options["query_starts"] += 1
    out, _ = check(addressing_backend, op, args, options)
    assert (out[[0, 6, 7, 8]] == 0).all()


@pytest.mark.parametrize("requests", [300, 70_000])
def test_many_requests(addressing_backend, requests):
    if addressing_backend.is_simulated and requests > 300:
        pytest.skip("too slow to simulate")
    lengths = torch.randint(17, (requests,))
    out, _ = attend(addressing_backend, *counting_caches(16), [[0]] * requests, lengths.tolist())
    assert_close(out, ((lengths - 1).clamp(min=0) / 2).double()[:, None, None].expand_as(out))


def test_work_that_could_pass_32_bits(addressing_backend):
    """A table this wide makes the schedule count in grains of several tiles."""
    lengths = torch.tensor([16 * 37, 5] + [0] * 98)
    table = torch.zeros(1, 1, dtype=torch.int32).expand(100, 1 << 26)
    args = [torch.zeros(100, 8, 64, dtype=BF16), *counting_caches(16), table, lengths]
    out, lse = run(addressing_backend, "decode", args, {})
    assert out[:3, 0, 0].tolist() == [7.5, 2, 0]
    torch.testing.assert_close(lse[:, 0], lengths.log())


def test_pages_past_4_gib(real_backend):
    if real_backend.name == "cpu":
        pool = torch.empty((1 << 20) + 2, 16, 2, 64, dtype=BF16)  # only one page is ever touched
    else:
        pool = torch.zeros((1 << 20) + 2, 16, 2, 64, dtype=BF16, device=real_backend.device)
    pool[-1] = 3
    indices = (torch.tensor(x, dtype=torch.int32).to(pool.device) for x in ([[1 << 19]], [16]))
    out = jitkv.decode(
        pool[-1, :1].repeat(1, 4, 1), pool, pool, *indices, page_scale=2, page_offset=1
    )
    assert (out == 3).all()


def test_views_of_everything(addressing_backend):
    """One layer of a pool of bytes, a slice of a fused projection, and strided results."""
    _, (query, keys, values, table, lengths), _ = MODEL.call([70, 33])
    pool = marked(len(keys), 3, 2, 16, 2, 64)
    pool[:, 1] = torch.stack([keys, values], 1)
    fused = torch.cat([query, marked(2, 4, 64)], 1)
    out, lse = marked(8, 2, 72)[..., 4:68].transpose(0, 1), marked(8, 5, dtype=torch.float32).T[::3]
    args = out, lse, fused[:, :8], pool.view(torch.uint8), None, table.T.contiguous().T, lengths
    got = moved(args, addressing_backend.device)
    jitkv.decode_into(*got, "BL2NHD", 1, BF16)
    expected, expected_lse = reference.decode_float64(query, keys, values, table, lengths)
    assert_close(got[0].cpu(), expected)
    torch.testing.assert_close(got[1].cpu().double(), expected_lse, rtol=0, atol=0.01)
    out.copy_(got[0]), lse.copy_(got[1])
    assert_same_storages(got, args)


@pytest.mark.parametrize("shifted", [0, 1], ids=["query", "cache"])
def test_odd_address_after_an_aligned_call(addressing_backend, shifted):
    op, args, options = MODEL.call([70, 33])
    check(addressing_backend, op, args, options)
    tensor = args[shifted]
    args[shifted] = torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)
    check(addressing_backend, op, args, options)


@pytest.mark.parametrize("size", [2.0**-60, 2.0**40])
def test_bf16_query_keeps_its_range_on_an_8_bit_cache(addressing_backend, size):
    op, args, options = SCALED.call([100])
    args[0] *= size
    check(addressing_backend, op, args, options | {"softmax_scale": 0.1 / size})


@pytest.mark.parametrize("size", [2.0**-60, 2.0**60])
def test_pieces_of_many_latent_heads_keep_their_range(gpu, size):
    """Their partial results are fp16, which holds neither size."""
    op, args, options = WIDE_MLA.call([3000])
    args[0] /= size
    args[1] *= size
    check(gpu, op, args, options)


def test_value_scales_far_apart(addressing_backend):
    """The tokens with huge scales get no weight, and must not cost the others their precision."""
    op, args, options = SCALED.call([100])
    args[0] = args[0].abs() + 1
    pages = args[3][0, :7].long()
    args[1].view(torch.uint8)[pages, 0, :, ::4] = torch.tensor(-448).to(E4M3).view(torch.uint8)
    options["value_scale"] *= 1e-9
    options["value_scale"][pages, ::4] *= 1e15
    check(addressing_backend, op, args, options)


@pytest.mark.parametrize("softcap", [2.0**-32, 2.0**32])
def test_ends_of_the_softcap_range(addressing_backend, softcap):
    check(addressing_backend, *MODEL.call([70, 33], softcap=softcap))


def test_logits_that_keep_rising(addressing_backend):
    op, args, options = MODEL.call([400])
    args[0].fill_(1)
    ramp = torch.linspace(-30, 30, 400).view(25, 16, 1, 1)
    args[1][args[3][0, :25].long()] = ramp.to(BF16).expand(-1, -1, 2, 64)
    check(addressing_backend, op, args, options)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_error_is_within_twice_that_of_sdpa(real_backend, dtype):
    lengths = [3000, 1, 77, 512, 18]
    op, args, options = Model(dtype=dtype).call(lengths)
    out, _ = run(real_backend, op, args, options)
    expected, _ = reference.decode_float64(*args, **options)
    query, keys, values, table, _ = moved(args, real_backend.device)
    for request, length in enumerate(lengths):
        pages = table[request, : -(-length // 16)].long()
        key, value = (x[pages].flatten(0, 1)[:length].transpose(0, 1)[None] for x in (keys, values))
        sdpa = torch.nn.functional.scaled_dot_product_attention(
            query[request, None, :, None], key, value, enable_gqa=True
        )
        ours, theirs = ((x.cpu() - expected[request]).norm() for x in (out[request], sdpa[0, :, 0]))
        assert ours <= 2 * theirs


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_error_of_many_latent_heads_is_within_twice_that_of_sdpa(gpu, dtype):
    lengths = [3000, 77, 512]
    op, args, options = replace(WIDE_MLA, dtype=dtype).call(lengths)
    out, _ = run(gpu, op, args, options)
    expected, _ = reference.decode_mla_float64(*args, **options)
    query, cache, table, *_ = moved(args, gpu.device)
    for request, length in enumerate(lengths):
        rows = cache[table[request, : -(-length // 64)].long()].flatten(0, 1)[None, None, :length]
        sdpa = torch.nn.functional.scaled_dot_product_attention(
            query[None, None, request], rows, rows[..., :512]
        )
        ours, theirs = ((x.cpu() - expected[request]).norm() for x in (out[request], sdpa[0, 0]))
        assert ours <= 2 * theirs


@pytest.mark.parametrize(
    ("table", "length", "message"),
    [
        ([0, 8], 20, "page 8 "),
        ([0, (1 << 32) + 1], 20, "page 4294967297"),
        ([0, -1], 20, "page is missing"),
        ([0], 17, "length 17"),
        ([0], (1 << 32) + 5, "length 4294967301"),
        ([0], -1, "length -1"),
    ],
)
def test_bad_index_is_reported_and_skipped(addressing_backend, table, length, message):
    tables, lengths = [table, [0] * len(table)], [length, 4]
    with addressing_backend.faulting(f"decode_into.*{message}"):
        out, _ = attend(addressing_backend, *counting_caches(20), tables, lengths)
    if addressing_backend.name != "cpu":
        assert out[:, 0, 0].tolist() == [7.5 if length > 0 else 0, 1.5]


@pytest.mark.parametrize("starts", [[0, 3, 6], [0, 4, 2], [-1, 3, 5]])
def test_bad_query_starts_are_reported(addressing_backend, starts):
    op, args, options = MODEL.call([40, 9], [3, 2], window=100)
    with addressing_backend.faulting("start"):
        run(addressing_backend, op, args, options | {"query_starts": torch.tensor(starts)})
