"""The CPU kernel: the edges of its blocks and tiles, its invariance, and each instruction set."""

import math
import os
import platform
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import jitkv
from jitkv.build import target
from jitkv.build.flags import flags_for
from tests.attention.batches import DS_MLA, E4M3, FP32, Model, check, run
from tests.attention.test_attend import attend, random_trees
from tests.build import matrix
from tests.conftest import Backend
from tests.simulator.compiler import clang

CPU = Backend("cpu")
# In fp32, where no rounding of the result hides a difference. All such shapes share one build.
MODEL = Model(6, 2, 80, 40, page_size=24, dtype=FP32)
MODELS = {
    "grouped": MODEL,
    "one row for each query": Model(2, 2, 128, page_size=1, dtype=FP32, layout="BHD"),
    "a query across two tiles": Model(71, 1, 7, 33, page_size=100, dtype=FP32),
    "x-packed": Model(4, 2, 48, 112, dtype=FP32, layout="BHDNd,BHDN"),
    "the widest heads": Model(1, 1, 2048, dtype=FP32),
    "latent": Model(5, 1, 90, 70, dtype=FP32, layout="BND"),
    "latent, 656 bytes": Model(3, 1, 576, 512, cache=DS_MLA, layout="BND"),
    "e4m3": Model(6, 2, 80, cache=E4M3, scales=("token", "page")),
}
MASKS = {
    "causal": {},
    "window": {"window": 90, "sink_tokens": 3, "softcap": 2.0, "sinks": torch.linspace(-2, 4, 6)},
    "chunk": {"chunk": 100},
}
LENGTH = 300
INSTRUCTION_SETS = ["default", "avx2", "avx512"]


def assert_same_bits(results, expected):
    for one, other in zip(results, expected, strict=True):
        assert torch.equal(one.view(torch.uint8), other.view(torch.uint8))


@pytest.fixture
def set_threads():
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)


@pytest.mark.parametrize("name", MODELS)
def test_edges_of_blocks_and_tiles(name):
    lengths, queries = [200, 63, 64, 65, 129, 0, 3], [200, 1, 2, 3, 5, 1, 7]
    check(CPU, *attend(MODELS[name], lengths, queries))


@pytest.mark.parametrize(
    "options",
    [
        *MASKS.values(),
        {"window": 5, "sink_tokens": 70},
        {"causal": False, "chunk": 50, "window": 20},
        {"tree": random_trees([LENGTH, 64, 9], random.Random(0)), "window": 80},
    ],
)
def test_masks(options):
    check(CPU, *attend(MODEL, [LENGTH, 230, 130], [LENGTH, 64, 9], **options))


def two_keys(logits, **options):
    """Each query meets a key with a logit of 0 and a value of 0, and one with its logit and 1."""
    rows = torch.tensor([0.0, 1.0]).view(1, 2, 1, 1)
    indices = torch.zeros(len(logits), 1, dtype=torch.int32), torch.full((len(logits),), 2)
    return jitkv.decode(logits.view(-1, 1, 1), rows, rows, *indices, **options).flatten().double()


def test_weights_are_right_to_the_last_bits():
    exponents = torch.linspace(-126, 30, 10_000)
    weights = two_keys(exponents, softmax_scale=math.log(2))
    expected = torch.sigmoid(exponents.double() * math.log(2))
    torch.testing.assert_close(weights, expected, rtol=3e-7, atol=0)
    assert two_keys(torch.tensor([-200.0, -3e38, 200])).tolist() == [0, 0, 1]


@pytest.mark.parametrize("cap", [0.5, 3.0, 1e6])
def test_soft_cap_is_precise_near_zero_and_far_from_it(cap):
    logits = torch.linspace(-3, 3, 10_001) * (10 if cap < 1 else 1)
    expected = torch.sigmoid(cap * torch.tanh(logits.double() / cap))
    torch.testing.assert_close(two_keys(logits, softcap=cap), expected, rtol=1.5e-6, atol=0)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("step", [1, 7, 130])
def test_a_prompt_has_the_same_bits_whole_in_chunks_and_decoded(mask, step):
    op, (query, keys, values, table, lengths), options = attend(
        MODEL, [LENGTH], [LENGTH], **MASKS[mask]
    )
    whole = run(CPU, op, [query, keys, values, table, lengths], options)
    # Each chunk is a request of its own, on the same pages.
    starts = torch.tensor([*range(0, LENGTH, step), LENGTH])
    args = [query, keys, values, table.expand(len(starts), -1), starts[1:]]
    assert_same_bits(run(CPU, op, args, options | {"query_starts": starts}), whole)


@pytest.mark.parametrize("name", MODELS)
def test_a_last_token_has_the_same_bits_alone_and_on_any_threads(name, set_threads):
    op, (query, *others), options = attend(MODELS[name], [150, 70], [150, 9])
    set_threads(3)
    out, lse = run(CPU, op, [query, *others], options)
    set_threads(1)
    assert_same_bits(run(CPU, op, [query, *others], options), (out, lse))
    alone = run(
        CPU, op, [query[149:150], *others], options | {"query_starts": torch.tensor([0, 1, 1])}
    )
    assert_same_bits(alone, (out[149:150], lse[149:150]))


def test_bits_do_not_depend_on_the_pages_or_the_layout():
    op, (query, keys, values, table, lengths), options = attend(MODEL, [LENGTH], [LENGTH])
    expected = run(CPU, op, [query, keys, values, table, lengths], options)
    pages = table[0, : math.ceil(LENGTH / MODEL.page_size)].long()
    rows = (cache[pages].flatten(0, 1)[:LENGTH] for cache in (keys, values))
    caches = (one.unflatten(0, (-1, 5)).flip(0).permute(0, 2, 3, 1).contiguous() for one in rows)
    args = [query, *caches, torch.arange(LENGTH // 5).flip(0)[None], lengths]
    assert_same_bits(run(CPU, op, args, options | {"layout": "BHDN"}), expected)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("operand", [1, 2], ids=["K", "V"])
def test_a_key_reaches_only_the_queries_that_see_it(operand, poison):
    op, args, options = attend(MODEL, [LENGTH], [LENGTH], window=20)
    clean, _ = run(CPU, op, args, options)
    column, token = divmod(100, MODEL.page_size)
    args[operand][args[3][0, column], token] = poison
    out, _ = run(CPU, op, args, options)
    assert not out[100:120].isfinite().any()
    assert_same_bits((out[:100], out[120:]), (clean[:100], clean[120:]))


def test_out_may_be_the_query_when_tiles_split_its_heads():
    _, (query, *others), options = attend(replace(MODEL, heads=142, value_width=80), [90], [40])
    expected = jitkv.attend(query, *others, **options)
    jitkv.attend_into(query, None, query, *others, **options)
    assert torch.equal(query, expected)


def test_a_bad_page_in_the_last_request_leaves_every_row_unwritten():
    _, (query, *others), options = attend(MODEL, [LENGTH, 50], [LENGTH, 2])
    others[2][1, 2] = 1 << 20
    query = torch.cat([query, query[:1]])  # and a row of no request
    out, lse = torch.full((len(query), 6, 40), 7.0), torch.full((len(query), 6), 7.0)
    with pytest.raises(IndexError, match="page 1048576"):
        jitkv.attend_into(out, lse, query, *others, **options)
    assert (out == 7).all()
    assert (lse == 7).all()


def test_no_requests_at_all():
    op, (query, keys, values, table, lengths), options = attend(MODEL, [9], [2])
    args = [query, keys, values, table, lengths[:0]]
    out, lse = run(CPU, op, args, options | {"query_starts": torch.tensor([1])})
    assert (out == 0).all()
    assert (lse == -math.inf).all()


def fingerprint():
    """Each instruction set rounds in a way of its own."""
    torch.manual_seed(0)
    query, keys = torch.randint(-99, 99, (2, 1, LENGTH, 1, 32)) / 61
    indices = torch.tensor([[0]]), torch.tensor([LENGTH])
    out = jitkv.attend(query[0], keys, keys, *indices, query_starts=torch.tensor([0, LENGTH]))
    return int(out.view(torch.int32).sum())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other CPUs have one instruction set")
def test_each_narrower_instruction_set():
    """Runs the tests above in new processes, since a library chooses as it is loaded."""
    widest = torch.backends.cpu.get_cpu_capability().lower()
    narrower = INSTRUCTION_SETS[: INSTRUCTION_SETS.index(widest)]
    script = f"""
import sys, pytest
status = pytest.main([{__file__!r}, "-q", "-k", "not narrower and not clang"])
print(sys.modules[{__name__!r}].fingerprint())
sys.exit(status)
"""
    fingerprints = {fingerprint()}
    for name in narrower:
        done = subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | {"ATEN_CPU_CAPABILITY": name},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{name}:\n{done.stdout}{done.stderr}"
        fingerprints.add(int(done.stdout.split()[-1]))
    assert len(fingerprints) == len(narrower) + 1, "two of the runs used the same code"


@pytest.mark.slow
@pytest.mark.skipif(clang() is None, reason="needs clang")
def test_clang_builds_it(tmp_path):
    (source,) = matrix.sources("decode", target.CPU)
    (tmp_path / "decode.cpp").write_text(source.render())
    command = [clang(), *flags_for(source).host, "-c", "decode.cpp"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
