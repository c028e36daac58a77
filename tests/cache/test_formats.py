"""The cache object in the 4-bit formats, and with K and V in different formats."""

import pickle

import pytest
import torch
from safetensors.torch import load, save
from torch._dynamo.testing import CompileCounterWithBackend

from jitkv import AttentionLayer, PagedKVCache, reference

from .test_drafts import TREE
from .test_prefixes import text
from .test_steps import FULL, LATENT, WINDOW
from .toy import Toy

FORMATS = [
    "int4,nvfp4",
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in ("int4", "nvfp4", "int8,int4", "bfloat16,int4", "float32,float16")
    ),
]


@pytest.mark.parametrize("dtype", FORMATS)
def test_codes_and_scales_follow_a_sequence_everywhere(real_backend, dtype):
    layers = [FULL, WINDOW, FULL]
    toy = Toy(layers, real_backend.device, dtype)
    toy.step({"a": text(1, 18), "b": text(2, 7)})
    toy.fork("a", "fork")
    toy.step({"a": text(3, 4), "b": text(4, 4)}, parents={"a": TREE, "b": TREE})
    toy.accept({"a": [0, 2, 3], "b": [0, 1]})
    toy.cache.offload("b")
    toy.step({"a": [0], "fork": [0]})
    toy.cache.restore("b")
    toy.cache = pickle.loads(pickle.dumps(toy.cache))
    toy.step({"b": [0]})

    there = Toy(layers, "cpu", dtype, page_size=3)
    there.cache.load("c", load(save(toy.cache.export("a"))))
    there.adopt("c", toy, "a")
    there.feed("c", [0])


def test_an_export_holds_the_bytes_as_stored_and_names_both_formats():
    cache = PagedKVCache([FULL], 16, dtype="int4, nvfp4")
    key, value = torch.randn(2, 5, FULL.heads, FULL.head_size)
    step = cache.begin_step({"a": 5})
    cache.write(step, 0, key, value)
    tensors = cache.export("a")
    stored = (*reference.pack_int4(key), *reference.pack_nvfp4(value))
    for name, expected in zip(("key", "key_scale", "value", "value_scale"), stored, strict=True):
        assert tensors[f"layers.0.{name}"].view(torch.uint8).equal(expected.view(torch.uint8))
    with pytest.raises(ValueError, match="dtype must be this cache's int4, got int4,nvfp4"):
        PagedKVCache([FULL], 16, dtype="int4").load("a", tensors)

    view, query = cache.view(step, 0), torch.randn(5, FULL.query_heads, FULL.head_size)
    names = (
        "key_cache value_cache page_table seq_lens cache_dtype key_scale value_scale query_starts"
    )
    expected = reference.attend(query, **{name: getattr(view, name) for name in names.split()})
    torch.testing.assert_close(cache.attend(step, 0, query), expected)


@pytest.mark.slow
def test_a_compiled_step_writes_in_place(real_backend):
    def forward(cache, step, x):
        cache.write(step, 0, x[:, :2], x[:, 2:])
        return cache.attend(step, 0, x)

    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled, device = torch.compile(forward, backend=counter, fullgraph=True), real_backend.device
    eager, fast = (PagedKVCache([FULL] * 2, 64, dtype="int4,nvfp4", device=device) for _ in "ab")
    for x in torch.randn(5, 2, 4, 32, device=device):
        expected = forward(eager, eager.begin_step({"a": 1, "b": 1}, 2), x)
        torch.testing.assert_close(
            compiled(fast, fast.begin_step({"a": 1, "b": 1}, 2), x), expected
        )
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("dtype", "row_bytes"), [("int4", 2 * 68), ("nvfp4", 2 * 72), ("int8,int4", 132 + 68)]
)
def test_the_bytes_of_a_token(dtype, row_bytes):
    (pool,) = PagedKVCache([AttentionLayer(8, 128)], 1024, dtype=dtype, device="meta").stats().pools
    assert pool.bytes == pool.pages * 16 * 8 * row_bytes


def test_a_pair_of_one_format_is_that_format():
    assert PagedKVCache([FULL], 16, dtype="int8,int8").dtype == torch.int8


@pytest.mark.parametrize(
    ("layer", "dtype", "message"),
    [
        (AttentionLayer(2, 72), "nvfp4", "layer 1: .*a multiple of 16 for nvfp4, got 72"),
        (AttentionLayer(2, 64, value_size=7), "int8,int4", "a multiple of 2 for int4, got 7"),
        (LATENT, "int4", "'int4' is only for attention layers"),
        (LATENT, "int8,bfloat16", "only for attention layers"),
        (FULL, "int8,int3", "dtype must be one of .*, or a pair"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(layer, dtype, message):
    with pytest.raises(ValueError, match=message):
        PagedKVCache([FULL, layer], 16, dtype=dtype)
