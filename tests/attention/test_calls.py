"""How the ops are called: bad arguments, tracing, graphs and streams."""

import math
from itertools import product

import pytest
import torch

import jitkv
from jitkv import reference
from jitkv.build.target import Target
from jitkv.ops.attention import kernels
from jitkv.ops.registry import Op, plan_for
from tests.attention.batches import BF16, DS_MLA, FP32, Model, assert_close, check, moved_to_meta
from tests.attention.test_models import EVERYWHERE, ON_A_GPU
from tests.oracle import moved

MODEL, LATENT = Model(), Model(4, 1, 80, 64, layout="BND")
SM_90, GFX942 = Target("cuda", "sm_90", 13), Target("hip", "gfx942", 7)
DECODE = ("query", "key_cache", "value_cache", "page_table", "seq_lens")
DECODE_MLA = ("query", "cache", "page_table", "seq_lens", "softmax_scale")


def keywords(model):
    op, args, options = model.call([20, 5])
    return dict(zip(DECODE if op == "decode" else DECODE_MLA, args, strict=True)) | options


@pytest.mark.parametrize(
    ("blamed", "changes"),
    [
        ("query", {"query": torch.zeros(2, 7, 64)}),
        ("query", {"query": torch.zeros(2, 2048, 64)}),
        ("query", {"query": torch.zeros(2, 8, 32)}),
        ("query", {"query": torch.zeros(3, 8, 64)}),
        ("query", {"query": torch.zeros(2, 512)}),
        ("query", {"query": torch.zeros(2, 8, 64, dtype=torch.float64)}),
        ("value_cache", {"value_cache": None}),
        ("cache_dtype", {"cache_dtype": DS_MLA}),
        ("cache_dtype", {"value_cache": torch.zeros(4, 16, 2, 64, dtype=torch.uint8)}),
        ("page_table", {"page_table": torch.zeros(1, 2, dtype=torch.int32)}),
        ("seq_lens", {"seq_lens": torch.zeros(2)}),
        ("key_scale", {"key_scale": torch.ones(1)}),
        ("softmax_scale", {"softmax_scale": float("inf")}),
        ("softmax_scale", {"softmax_scale": -1e39}),
        ("window", {"window": 0}),
        ("sink_tokens", {"sink_tokens": -1}),
        ("softcap", {"softcap": -1.0}),
        ("softcap", {"softcap": 1e-50}),
        ("softcap", {"softcap": 3e38}),
        ("softcap", {"softcap": float("nan")}),
        ("sinks", {"sinks": torch.zeros(2)}),
        ("sinks", {"sinks": torch.zeros(8, dtype=torch.float64)}),
        ("query_starts", {"query_starts": torch.tensor([0, 2])}),
        ("out", {"out": torch.zeros(2, 8, 64)}),
        ("out", {"out": torch.zeros(1, 8, 64, dtype=BF16)}),
        ("out", {"out": torch.zeros(1, 8, 64, dtype=BF16).expand(2, 8, 64)}),
        ("lse", {"lse": torch.zeros(8, 2)}),
    ],
)
def test_bad_argument_is_named(blamed, changes):
    results = {"out": torch.zeros(2, 8, 64, dtype=BF16), "lse": None}
    with pytest.raises(ValueError, match=f"jitkv.decode_into: {blamed}: expected"):
        jitkv.decode_into(**results | keywords(MODEL) | changes)


@pytest.mark.parametrize(
    ("model", "blamed", "changes"),
    [
        (LATENT, "latent_size", {"latent_size": 81}),
        (LATENT, "query", {"query": torch.zeros(2, 4, 64)}),
        (LATENT, "layout", {"query": torch.zeros(2, 4, 64), "layout": "BN(2D)"}),
        (EVERYWHERE["mla, 656 bytes"], "latent_size", {"latent_size": 256}),
        (EVERYWHERE["mla, 656 bytes"], "scale", {"scale": torch.ones(1)}),
    ],
)
def test_bad_mla_argument_is_named(model, blamed, changes):
    with pytest.raises(ValueError, match=f"jitkv.decode_mla: {blamed}: expected"):
        jitkv.decode_mla(**keywords(model) | changes)


@pytest.mark.parametrize(
    ("blamed", "layout"), [("layout", "BXHD"), ("key_cache", "B2NHD"), ("key_cache", "BNH(2D)")]
)
def test_bad_layout_is_named_while_tracing(blamed, layout):
    query, keys, _, *indices = (tensor.to("meta") for tensor in MODEL.call([20, 5])[1])
    with pytest.raises(ValueError, match=f"jitkv.decode: {blamed}: expected"):
        jitkv.decode(query, keys, None, *indices, layout)


def test_result_that_overlaps_an_argument_is_refused():
    query, *others = MODEL.call([20, 5])[1]
    both = query.repeat(2, 1, 1)
    jitkv.decode_into(both[2:], None, both[:2], *others)
    for out in (both[1:3], both[:2].view(8, 2, 64).transpose(0, 1)):
        with pytest.raises(ValueError, match="out: expected other memory than query's"):
            jitkv.decode_into(out, None, both[:2], *others)
    lse = both[3].view(FP32)[:2, :8]
    with pytest.raises(ValueError, match="lse: expected other memory than out's"):
        jitkv.decode_into(both[2:], lse, both[:2], *others)
    assert torch.equal(both[:2], query)


def test_out_may_be_the_query_or_lie_between_its_rows(backend):
    query, *others = moved(MODEL.call([300, 0, 20])[1], backend.device)
    expected, fused = jitkv.decode(query, *others), query.repeat(1, 2, 1)
    jitkv.decode_into(fused[:, 8:], None, fused[:, :8], *others)
    jitkv.decode_into(query, None, query, *others)
    assert torch.equal(fused[:, 8:], expected)
    assert torch.equal(query, expected)


def test_no_requests(backend):
    query, keys, values, table, lengths = moved(MODEL.call([1])[1], backend.device)
    assert jitkv.decode(query[:0], keys, values, table[:0], lengths[:0]).shape == (0, 8, 64)


@pytest.mark.parametrize("target", [SM_90, GFX942], ids=lambda target: target.arch)
def test_which_kernel_serves_what(target):
    def kernel(model):
        op, *call = model.call([20])
        args, options = moved_to_meta(*call)
        return plan_for(target, op, *args, **options).sources()[0].name

    models = EVERYWHERE | ON_A_GPU
    plain = {name for name, model in models.items() if kernel(model) == "decode_plain"}
    assert plain == {
        "ragged, x-packed",
        "fp32",
        "fp16 query, bf16 cache",
        "ragged mla, 656 bytes, fp16",
    }


def test_the_slow_kernel_says_why_once(caplog):
    kernels._warn_once.cache_clear()
    for model in (MODEL, Model(width=24), Model(dtype=FP32), Model(4, dtype=FP32)):
        args, options = moved_to_meta(*model.call([20])[1:])
        plan_for(SM_90, "decode", *args, **options)
    assert [record.message.partition(" because ")[2] for record in caplog.records] == [
        "it has no tiles for K of 24 and V of 24 dims",
        "the query is float32",
    ]


def test_batch_and_options_need_no_new_build():
    def source(lengths, **options):
        args, options = moved_to_meta(*MODEL.call(lengths, **options)[1:])
        return plan_for(SM_90, "decode", *args, **options).sources()[0]

    options = {"window": 9, "sink_tokens": 2, "softcap": 3.0, "sinks": torch.zeros(8, dtype=FP32)}
    assert source([3]) == source([900, 1, 7], page_scale=4, page_offset=3, **options)


def test_new_floats_need_no_new_plan_and_are_still_checked(real_backend, monkeypatch):
    op, args, _ = MODEL.call([20, 5])
    check(real_backend, op, args, {"softmax_scale": 0.1, "softcap": 5.0})
    with monkeypatch.context() as patch:
        patch.setattr(Op, "plan", None)
        check(real_backend, op, args, {"softmax_scale": -0.3, "softcap": 2.0})
    for name, bad in product(["softmax_scale", "softcap"], [math.nan, math.inf, -1e30]):
        with pytest.raises(ValueError, match=f"{name}: expected"):
            check(real_backend, op, args, {"softmax_scale": 0.1, "softcap": 5.0, name: bad})


@pytest.mark.parametrize("model", [MODEL, LATENT], ids=["decode", "decode_mla"])
def test_opcheck(real_backend, model):
    op, *call = model.call([20, 5])
    args, options = moved(call, real_backend.device)
    args = [arg.nan_to_num() if isinstance(arg, torch.Tensor) else arg for arg in args]
    torch.library.opcheck(getattr(torch.ops.jitkv, op).default, args, options)
    results = args[0].new_zeros(2, model.heads, 64), args[0].new_zeros(2, model.heads).float()
    torch.library.opcheck(
        getattr(torch.ops.jitkv, f"{op}_into").default, [*results, *args], options
    )


def test_one_compiled_graph_serves_every_layer(real_backend):
    def step(out, lse, query, pool, table, lengths, layer):
        arguments = pool, None, table, lengths, "BL2NHD", layer
        jitkv.decode_into(out, lse, query, *arguments, window=7)
        return jitkv.decode(out, *arguments) * 2

    compiled, device = torch.compile(step, fullgraph=True, dynamic=True), real_backend.device
    query, pool = (torch.randn(s).to(device, BF16) for s in [(3, 8, 64), (12, 5, 2, 16, 2, 64)])
    indices = torch.randperm(12, device=device).view(3, 4), torch.tensor([50, 3, 17], device=device)
    for layer in (3, 4, 2):
        results = [(torch.zeros_like(query), torch.zeros(3, 8, device=device)) for _ in range(2)]
        with torch.compiler.set_stance("default" if layer == 3 else "fail_on_recompile"):
            got = compiled(*results[0], query, pool, *indices, layer)
        expected = step(*results[1], query, pool, *indices, layer)
        torch.testing.assert_close((got, results[0]), (expected, results[1]), rtol=0, atol=0)


def test_one_captured_graph_serves_any_lengths(gpu):
    *args, lengths = moved(MODEL.call([3000] * 4)[1], gpu.device)
    jitkv.decode(*args, lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = jitkv.decode(*args, lengths)
    for new in ([1, 3000, 0, 17], [0, 0, 0, 0], [3000, 2999, 2000, 3000], [5, 5, 5, 5]):
        lengths.copy_(torch.tensor(new))
        graph.replay()
        assert_close(out.cpu(), reference.decode_float64(*args, lengths)[0].cpu())


def test_two_streams_at_once_give_the_same_bits(gpu):
    calls = [moved(MODEL.call(lengths)[1], gpu.device) for lengths in ([9000, 40], [300, 7000])]
    alone = [jitkv.decode(*args) for args in calls]
    streams, outs = [torch.cuda.Stream(), torch.cuda.Stream()], [[], []]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)  # so that both queues fill
    for _ in range(50):
        for stream, args, results in zip(streams, calls, outs, strict=True):
            with torch.cuda.stream(stream):
                results.append(jitkv.decode(*args))
    torch.cuda.synchronize()
    for expected, results in zip(alone, outs, strict=True):
        assert all(torch.equal(out, expected) for out in results)


def test_a_captured_chain_of_dependent_launches_sees_each_result(gpu):
    """Each step finds a slot, writes the last output there and attends to it."""
    keys, values = torch.randn(2, 64, 16, 2, 64).to(gpu.device, BF16)
    table, starts = torch.randperm(64, device=gpu.device)[None], torch.arange(2, device=gpu.device)
    first, lengths = keys[0, :1].repeat(1, 4, 1), torch.arange(900, 930, device=gpu.device)

    def chain(keys, values, pause):
        query, slots = first, starts.new_zeros(1)
        for length in lengths.split(1):
            jitkv.compute_slots(table, starts, length, slots, 16)
            pause()
            jitkv.write(query[:, :2], query[:, 2:4], keys, values, slots)
            pause()
            query = jitkv.decode(query, keys, values, table, length, softmax_scale=3.0)
            pause()
        return query, keys, values

    expected = chain(keys.clone(), values.clone(), torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(keys, values, lambda: None)
    graph.replay()
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
