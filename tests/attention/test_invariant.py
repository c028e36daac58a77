"""With `invariant`, a request has the same bits in any batch."""

import random

import pytest
import torch

import jitkv
from tests.attention.batches import E4M3, INT4, Model, check
from tests.conftest import using
from tests.oracle import moved

MODELS = {
    "gqa": Model(8, 2, 64),
    "llama": Model(32, 8, 128),
    "llama, e4m3": Model(32, 8, 128, cache=E4M3, scales=("token", "token")),
    "llama, int4": Model(32, 8, 128, cache=INT4),
    "one KV head": Model(8, 1, 128),
    "mla": Model(16, 1, 576, 512, page_size=64, layout="BND"),
    "mla, 128 heads": Model(128, 1, 576, 512, page_size=64, layout="BND"),
}
SHORT = [(700, 1), (530, 3), (150, 20), (40, 1), (0, 1), (300, 1)]  # keys and queries
LONG = [*SHORT, (40000, 1), (5000, 1), (2100, 8), (3000, 9), (400, 400)]


def check_batches(backend, model, requests, batches, **mask):
    lengths, queries = map(list, zip(*requests, strict=True))
    call = model.call(lengths, queries, "attend", invariant=True, **mask)
    expected = check(backend, *call)[0].to(backend.device).split(queries)
    op, args, options = moved(call, backend.device)
    query, table = args[0].split(queries), 2 if op == "decode_mla" else 3
    generator = random.Random(0)
    chosen = [[one] for one in range(len(requests))]
    chosen += [
        generator.choices(
            range(len(requests)), k=generator.randint(2, 7 if backend.is_simulated else 70)
        )
        for _ in range(batches)
    ]
    for index, rows in enumerate(chosen):
        if index % 3 == 0:
            rows = [row for row in rows if queries[row] == 1] or rows
        counts = torch.tensor([0, *(queries[row] for row in rows)], device=backend.device)
        columns = max(lengths[row] for row in rows) // model.page_size + 1
        batch = [torch.cat([query[row] for row in rows]), *args[1:]]
        batch[table : table + 2] = args[table][rows, :columns], args[table + 1][rows]
        is_ragged = index % 3 or len(batch[0]) > len(rows)
        starts = {"query_starts": counts.cumsum(0) if is_ragged else None}
        out = getattr(jitkv, op)(*batch, **options | starts)
        assert torch.equal(out, torch.cat([expected[row] for row in rows])), rows


def test_a_few_batches(addressing_backend):
    check_batches(addressing_backend, MODELS["gqa"], SHORT, 4)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["cpu", "gfx942"])
def test_200_batches(request, chip):
    with using(chip, request.config) as backend:
        check_batches(backend, MODELS["gqa"], SHORT, 200)


@pytest.mark.parametrize("name", MODELS)
def test_200_batches_with_long_requests(gpu, name):
    check_batches(
        gpu, MODELS[name], *(([*SHORT, (2100, 1)], 3) if gpu.is_simulated else (LONG, 200))
    )


@pytest.mark.parametrize("window", [1, 300, 512, 1 << 40])
def test_batches_with_a_window(addressing_backend, window):
    backend, mask = addressing_backend, {"window": window, "sink_tokens": 4}
    is_real_gpu = backend.device.type == "cuda"
    check_batches(backend, MODELS["gqa"], *((LONG, 200) if is_real_gpu else (SHORT, 2)), **mask)


def test_where_the_pages_lie_makes_no_difference(addressing_backend):
    _, *call = MODELS["gqa"].call([700, 150], [1, 20], "attend", invariant=True)
    (query, keys, values, table, lengths), options = moved(call, addressing_backend.device)
    expected = jitkv.attend(query, keys, values, table, lengths, **options)
    mirrored = keys.flip(0), values.flip(0), len(keys) - 1 - table
    assert torch.equal(jitkv.attend(query, *mirrored, lengths, **options), expected)
