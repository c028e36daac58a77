"""The parts of the engines' back ends that need no engine. tests/engines has the real ones."""

import json
import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import jitkv
from jitkv import cli, reference
from jitkv.build.target import Target
from jitkv.cache import groups
from jitkv.integrations import engine, sglang, vllm
from jitkv.integrations.engine import PagedAttention, PrefixFinder, Requests, Shape
from jitkv.integrations.sglang.translate import pages_of, tree_bits
from jitkv.integrations.vllm.cells import CELLS
from jitkv.ops.recording import sources_of
from jitkv.prebuild import sources_for
from jitkv.prebuild.config import Model
from jitkv.prebuild.engines import BACKENDS
from tests.attention.batches import BF16, E4M3

H100 = Target("cuda", "sm_90", 13)
SHAPE = Shape(BF16, 8, 2, 64, 64)
LAYER = jitkv.AttentionLayer(2, 64, query_heads=8)


def _vllm_pages(cache_dtype, device):
    cell = CELLS[cache_dtype]
    dtype = torch.uint8 if cell.codes else BF16
    cache = torch.zeros(4, 16, 2, cell.size(64, 64), dtype=dtype, device=device).transpose(1, 2)
    scales = torch.tensor([[0.5, 0.1], [0.02, 2.0]], device=device)
    return cell.pages(
        cache, (64, 64), tuple(scales[:, :1] if cell.codes == "nvfp4" else scales), E4M3
    )


def _sglang_pages(dtype, device):
    key, value = torch.zeros(2, 64, 2, 64, dtype=dtype, device=device)
    return pages_of(key, value, 16, 0.1, torch.tensor(3.0, device=device))


@pytest.mark.parametrize(
    ("make_pages", "cache_dtype", "tolerance"),
    [
        (_vllm_pages, "auto", 0.02),
        (_vllm_pages, "fp8", 0.25),
        (_vllm_pages, "int8_per_token_head", 0.06),
        (_vllm_pages, "int4_per_token_head", 0.7),
        (_vllm_pages, "nvfp4", 0.8),
        (_vllm_pages, "int8_int4", 0.4),
        (_sglang_pages, BF16, 0.02),
        (_sglang_pages, E4M3, 0.25),
    ],
)
def test_a_layer_reads_what_it_wrote(real_backend, make_pages, cache_dtype, tolerance):
    """A prefill and then a decode, each with two rows of padding."""
    device = real_backend.device
    attention = PagedAttention(SHAPE, make_pages(cache_dtype, device), window=9)
    query, key, value = torch.randn(22, 12, 64).to(device, BF16).split([8, 2, 2], dim=1)
    slots, table, lengths = (
        torch.tensor(one, device=device) for one in ([*range(32, 52), -1, -1], [[2, 3]], [20])
    )
    starts = torch.tensor([0, 20], device=device)
    prefill, decode = torch.empty_like(query), torch.empty_like(query[19:])
    attention.write(key, value, slots)
    attention.attend(prefill, query, Requests(table, lengths, starts, has_prefill=True))
    attention.attend(decode, query[19:], Requests(table, lengths))

    dense = query, key[None], value[None], torch.tensor([[0]]), lengths
    expected = reference.attend(*(one.cpu() for one in dense), window=9, query_starts=starts.cpu())
    torch.testing.assert_close(prefill.cpu(), expected, rtol=0, atol=tolerance)
    torch.testing.assert_close(decode[0].cpu(), expected[19], rtol=0, atol=tolerance)


def test_the_cells_have_the_sizes_in_the_manual():
    names = "int8_per_token_head", "int8_int4", "int4_per_token_head", "nvfp4"
    assert [CELLS[name].size(128, 128) for name in names] == [272, 208, 144, 144]


@pytest.mark.parametrize(
    ("requests", "is_ragged", "can_share", "looks"),
    [(33, False, True, True), (32, False, True, False), (4097, False, True, False),
     (64, True, True, False), (64, False, False, False)],
)  # fmt: skip
def test_only_large_decode_steps_look_for_prefixes(
    monkeypatch, requests, is_ragged, can_share, looks
):
    monkeypatch.setattr(groups, "can_group", lambda device: True)
    finder, zeros = (
        PrefixFinder(16, torch.device("cpu"), can_share),
        torch.zeros(requests + 1).int(),
    )
    step = Requests(zeros[1:, None], zeros[1:], zeros if is_ragged else None)
    assert (finder.update(step).prefixes is not None) == looks


@pytest.mark.parametrize("cache_dtype", CELLS)
def test_each_of_vllms_cells_runs_on_tensor_cores(cache_dtype):
    dtype = torch.float16 if cache_dtype == "float16" else BF16
    backend = BACKENDS["vllm"](Model((LAYER,)), H100, dtype, 64, cache_dtype, None, "tensor")
    kernels = {source.name for source in sources_of(backend.calls, H100)}
    assert "decode" in kernels and "decode_plain" not in kernels


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8", "int4_per_token_head", "nvfp4"])
def test_warm_covers_a_step_with_prefixes(monkeypatch, cache_dtype):
    monkeypatch.setattr(groups, "can_group", lambda device: True)
    finder = PrefixFinder(16, torch.device("cpu"), can_share=True)
    attention = PagedAttention(SHAPE, _vllm_pages(cache_dtype, "cpu"))
    step = Requests(torch.zeros(64, 528).int(), torch.zeros(64).int())
    query, out = torch.empty(64, 12, 64, dtype=BF16)[:, :8], torch.empty(64, 8, 64, dtype=BF16)
    used = sources_of(lambda: attention.attend(out, query, finder.update(step)), H100)
    assert {source.name for source in used} > {"find_prefixes", "decode", "prefill"}
    scales = "head" if cache_dtype == "fp8" else "tensor"
    backend = BACKENDS["vllm"](Model((LAYER,)), H100, BF16, 16, cache_dtype, None, scales)
    assert set(used) <= set(sources_of(backend.calls, H100))


@pytest.mark.parametrize("has_old_keys", [False, True])
def test_sglangs_tree_mask_becomes_bits(has_old_keys):
    lengths, trees = [5, 0, 70], torch.rand(3, 64, 64) < 0.5
    rows = [
        torch.cat([torch.ones(64, length * has_old_keys, dtype=torch.bool), tree], dim=1).flatten()
        for length, tree in zip(lengths, trees, strict=True)
    ]
    bits = tree_bits(torch.cat(rows), torch.tensor([*lengths, 1]), 64, has_old_keys)  # one pads
    assert torch.equal(bits.view(4, 64, 1)[:3] >> torch.arange(64) & 1, trees.long())


def test_a_bad_index_is_logged_once(backend, caplog):
    if backend.name == "cpu":
        pytest.skip("the CPU raises")
    rows = torch.zeros(1, 2, 64, dtype=BF16, device=backend.device)
    attention = PagedAttention(SHAPE, _vllm_pages("auto", backend.device))
    attention.write(rows, rows, torch.tensor([64], device=backend.device))
    rows.cpu()  # waits for the GPU
    for _ in range(2):
        engine.log_fault(logging.getLogger("an engine"))
    (message,) = [one.message for one in caplog.records if one.name == "an engine"]
    assert "slot 64 is past the end of the cache" in message


@pytest.mark.parametrize(
    ("package", "name", "version"), [(vllm, "vllm", "0.36.0"), (sglang, "sglang", "1.10.0")]
)
def test_another_version_is_one_clear_error(monkeypatch, package, name, version):
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(__version__=version))
    with pytest.raises(RuntimeError, match=f"but {version} is installed: install {name}=="):
        _ = package.JitkvBackend


def test_the_plugin_neither_imports_jitkv_nor_stops_an_older_vllm():
    program = """
import sys, types
sys.modules["vllm"] = types.ModuleType("vllm")
import jitkv_plugins
jitkv_plugins.register_with_vllm()
assert "jitkv" not in sys.modules and "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "cannot take the back end JITKV" in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--engine=vllm", "--cache-dtype=int8"], "must be one of auto, float16"),
        (["--engine=vllm", "--layout=BHLNC"], "layout must be one of LBNHC"),
        (["--engine=sglang", "--scales=head"], "scales must be one of tensor"),
    ],
)
def test_warm_takes_the_engines_own_words(capsys, options, message):
    assert cli.main(["warm", "--heads=2", "--head-size=64", "--target=cpu", *options]) == 1
    assert message in capsys.readouterr().err


def test_warm_has_the_engines_defaults(tmp_path):
    config = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name, page_size in (("vllm", 64), ("sglang", 1)):
        lines = []
        sources_for(tmp_path, "cpu", 1, None, "bfloat16", None, None, "tensor", lines.append, name)
        assert lines[-1].endswith(f"with the cache dtype auto and pages of {page_size}")
