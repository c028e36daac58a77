"""`jitkv warm`: what it builds is all that serving needs."""

import json
import re
import shlex

import pytest
import torch

import jitkv
from jitkv import cli
from jitkv.build import store, target
from jitkv.build.target import Target
from jitkv.ops.recording import sources_of
from jitkv.prebuild import sources_for
from tests.build.processes import Sandbox, write_and_check

LLAMA = [jitkv.AttentionLayer(8, 128, query_heads=32)] * 2
DEEPSEEK = [jitkv.LatentLayer(512, 64, query_heads=128)]
DEFAULTS = {
    **dict.fromkeys(("target", "layout", "dtype", "cache_dtype", "page_size")),
    **{"tensor_parallel": 1, "scales": "tensor"},
}
SM_90, GFX942 = Target("cuda", "sm_90", 13), Target("hip", "gfx942", 7)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def planned(monkeypatch, chosen, model=LLAMA, **options):
    monkeypatch.setattr(target, "named", lambda name: chosen)
    return set(sources_for(model, **DEFAULTS | {"target": chosen.arch} | options))


@pytest.mark.parametrize("chosen", [SM_90, GFX942], ids=lambda one: one.arch)
@pytest.mark.parametrize("tokens", [1, 7, 4000])
def test_it_covers_an_engine_with_views_of_one_pool(monkeypatch, chosen, tokens):
    def serve():
        query, key, value = meta(tokens, 12, 128).split([8, 2, 2], dim=1)
        caches = meta(999, 30, 2, 16, 2, 128, dtype=torch.float8_e4m3fn)[:, 7].unbind(1)
        scale, indices = meta(dtype=torch.float32), meta(tokens, dtype=torch.int32)
        scales = {"key_scale": scale, "value_scale": scale}
        jitkv.write(key, value, *caches, indices, **scales)
        jitkv.rotary_write(query, key, value, *caches, indices, indices, meta(4096, 128), **scales)
        read = query, *caches, meta(tokens, 33, dtype=torch.int32), indices
        jitkv.decode(*read, **scales)
        jitkv.attend(*read, prefixes=jitkv.find_prefixes(*read[-2:], 16), **scales)
        starts, tree = meta(2, dtype=torch.int32), meta(tokens, dtype=torch.int64)
        for mask in ({}, {"tree": tree}, {"chunk": 64}, {"causal": False}, {"window": 9}):
            jitkv.attend(*read[:-1], indices[:1], query_starts=starts, **scales, **mask)

    options = {"tensor_parallel": 4, "layout": "NHD", "cache_dtype": "float8_e4m3fn"}
    assert set(sources_of(serve, chosen)) <= planned(monkeypatch, chosen, **options)


@pytest.mark.parametrize("layout", ["BND", "BN(2D)"])
@pytest.mark.parametrize(
    ("stored", "scales"),
    [
        ("bfloat16", "tensor"),
        ("float8_e4m3fn", "tensor"),
        ("float8_e4m3fn", "token"),
        ("fp8_ds_mla", "tensor"),
    ],
)
def test_it_covers_latent_rows_whole_and_in_parts(monkeypatch, layout, stored, scales):
    def serve():
        tiled = stored if stored == "fp8_ds_mla" else None
        shape, dtype = (656, torch.uint8) if tiled else (576, getattr(torch, stored))
        cache, rows, scale = meta(99, 16, shape, dtype=dtype), meta(7, 576), None
        if stored == "float8_e4m3fn":
            scale = meta(*((99, 16, 1) if scales == "token" else ()), dtype=torch.float32)
        slots, starts, table = (meta(*size, dtype=torch.int32) for size in ([7], [8], [7, 5]))
        if scales == "token":
            jitkv.write_quantized(rows, None, cache, None, scale, None, slots, "BND")
        else:
            jitkv.write(rows, None, cache, None, slots, "BND", 0, tiled, scale)
            name = tiled or ("auto" if scale is None else "fp8")
            torch.ops.jitkv.concat_and_cache_mla(*rows.split(512, 1), cache, slots, name, scale)
        jitkv.gather(cache, None, table, starts, rows, None, "BND", 0, tiled, key_scale=scale)
        jitkv.decode_mla(meta(7, 16, 576), cache, table, slots, 1, cache_dtype=tiled, scale=scale)

    options = {"tensor_parallel": 8, "layout": layout, "cache_dtype": stored, "scales": scales}
    assert set(sources_of(serve, SM_90)) <= planned(monkeypatch, SM_90, DEEPSEEK, **options)


def test_it_covers_an_8_bit_cache_without_scales(monkeypatch):
    def serve():
        caches = meta(2, 99, 16, 8, 128, dtype=torch.float8_e5m2)
        jitkv.write(*meta(2, 7, 8, 128), *caches, meta(7, dtype=torch.int64))

    options = {"layout": "NHD", "cache_dtype": "float8_e5m2", "scales": "none"}
    assert set(sources_of(serve, SM_90)) <= planned(monkeypatch, SM_90, **options)


@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=str)
def test_it_covers_gemmas_norms(monkeypatch, tmp_path, weights):
    def serve():
        query, key, value = meta(7, 16, 256).split([8, 4, 4], dim=1)
        caches, slots = meta(2, 99, 16, 4, 256), meta(7, dtype=torch.int64)
        norms = dict.fromkeys(("query_norm", "key_norm"), meta(256, dtype=weights))
        jitkv.rotary_write(query, key, value, *caches, slots, slots, meta(4096, 256), **norms)

    config = tmp_path / "config.json"
    config.write_text('{"text_config": {"model_type": "gemma3_text"}}')
    assert set(sources_of(serve, SM_90)) <= planned(monkeypatch, SM_90, config, layout="NHD")


@pytest.mark.parametrize(
    "layout", ["HND", "BHD", "B2NHD", "BL2HND", "BHN(2D)", "BHDNd,BHDN", "BHDNd,BHNDn"]
)
def test_every_layout_can_be_planned(monkeypatch, layout):
    sources = planned(monkeypatch, SM_90, layout=layout, cache_dtype="int8", scales="token")
    assert {source.name for source in sources} > {"write", "gather", "copy_pages", "batched_copy"}


@pytest.mark.parametrize("formats", ["int4", "nvfp4", "int8,int4"])
@pytest.mark.parametrize("layout", [None, "NHD"])
def test_it_finds_the_kernels_of_a_four_bit_cache(monkeypatch, formats, layout):
    def serve():
        cache = jitkv.PagedKVCache(LLAMA, 999, dtype=formats, device="meta")
        step, rows = cache.begin_step({"a": 1, "b": 1}), meta(2, 2, 8, 128)
        if layout is None:
            cache.write(step, 1, *rows)
            cache.attend(step, 1, meta(2, 32, 128))
            return
        view = cache.view(step, 1)
        names = ("key_cache", "value_cache", "key_scale", "value_scale", "cache_dtype")
        where = {name: getattr(view, name) for name in names}
        where["key_factor"] = meta(1, dtype=torch.float32) if formats == "nvfp4" else None
        jitkv.write_quantized(*rows, slots=view.slots, **where)
        jitkv.decode(meta(2, 32, 128), page_table=view.page_table, seq_lens=view.seq_lens, **where)

    built = planned(monkeypatch, SM_90, layout=layout, cache_dtype=formats)
    assert set(sources_of(serve, SM_90)) <= built


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "give one of"),
        ("config.json --heads 2", "give one of"),
        ("/no/such/model", "does not exist"),
        ("--heads 0 --head-size 64", "heads must be"),
        ("--heads 99999 --head-size 64 --layout NHD", "1 to 1024 heads"),
        ("--heads 6 --head-size 64 --tp 4", "tensor-parallel size must divide"),
        ("--heads 2 --head-size 64 --tp 0", "tensor-parallel size must divide"),
        ("--heads 2 --head-size 64 --page-size 0", "page_size must be"),
        ("--heads 2 --head-size 64 --layout 'BN;D'", "the axes B, N"),
        ("--heads 2 --head-size 64 --layout BND", "has one KV head"),
        ("--heads 2 --head-size 64 --cache-dtype fp4", "cache_dtype must be one of"),
        ("--heads 2 --head-size 64 --target ../x", "the target must be"),
        (f"--heads {10**30} --head-size 64", "heads is far past"),
        ("--heads 2 --head-size 64 --layout BHLND", "depend on a pool's number of layers"),
        ("--heads 2 --head-size 64 --layout NHD --scales head", "an 8-bit cache_dtype"),
        ("--heads 2 --head-size 64 --cache-dtype int8 --scales page", "need a layout"),
        ("--heads 2 --head-size 64 --layout NHD --cache-dtype fp8_ds_mla", "only for latent"),
        ("--heads 2 --head-size 64 --value-size 32 --layout B2NHD", "equally wide"),
        ("--latent-size 512 --query-heads 16 --layout B2ND", "a layout of whole rows"),
        ("--heads 2 --head-size 72 --cache-dtype nvfp4", "a multiple of 16 for nvfp4"),
        ("--heads 2 --head-size 72 --cache-dtype nvfp4 --layout NHD", "a multiple of 16"),
        ("--heads 2 --head-size 64 --cache-dtype int8,int4 --layout B2NHD", "or two tensors"),
        ("--heads 2 --head-size 64 --cache-dtype float16,int4 --layout NHD", "no one op"),
        ("--latent-size 512 --query-heads 16 --cache-dtype int4 --layout BND", "not for latent"),
        ("--kernel nonsense", "not a kernel's description"),
    ],
)
def test_bad_options_are_refused(capsys, arguments, words):
    assert cli.main(["warm", *shlex.split(arguments)]) == 1
    assert words in capsys.readouterr().err


def test_it_prints_the_shapes_that_it_builds_for(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "build_all", lambda sources, progress: [])
    config = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
    (tmp_path / "config.json").write_text(json.dumps(config | {"swa_v_head_dim": 32}))
    expected = [
        "attention: 8 query heads, 2 KV heads, head size 64, value size 64",
        "attention: 8 query heads, 2 KV heads, head size 64, value size 32",
        "on each of 2 ranks, attention: 4 query heads, 1 KV heads, head size 64, value size 64",
        "on each of 2 ranks, attention: 4 query heads, 1 KV heads, head size 64, value size 32",
        "cpu: float16 into a float16 cache with pages of 16",
    ]
    run_command("warm", str(tmp_path), "--target", "cpu", "--tp", "2", "--dtype", "float16")
    assert capsys.readouterr().out.splitlines()[:-1] == expected
    jitkv.warm(tmp_path, "cpu", 2, dtype="float16", progress=True)
    assert capsys.readouterr().out.splitlines() == expected


def test_source_prints_the_rendered_kernel(capsys):
    assert cli.main(["source", "write", "--heads", "3", "--head-size", "64"]) == 0
    assert "struct Params {" in capsys.readouterr().out
    assert cli.main(["source", "wrote", "--heads", "3", "--head-size", "64"]) == 1
    assert "KERNEL must be one of dispatcher, " in capsys.readouterr().err


def run_command(*arguments):
    assert cli.main(arguments) == 0


def test_a_refused_build_names_the_command_that_makes_it(tmp_path, real_backend):
    sandbox, call = Sandbox(tmp_path), (write_and_check, torch.bfloat16, real_backend.name)
    refusal = sandbox.run(*call, status=1, JITKV_DISABLE_JIT=1)
    [command] = re.findall(r"^  jitkv (warm .*)$", refusal, re.MULTILINE)
    assert not sandbox.cache.exists()
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    sandbox.run(run_command, *command.split(), JITKV_DISABLE_JIT=1, **hidden)
    assert sandbox.run(*call, JITKV_DISABLE_JIT=1, PATH="/nowhere") == ""
