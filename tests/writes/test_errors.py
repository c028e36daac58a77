"""Bad input is refused by name and nothing is written, also after a good call."""

import pytest
import torch

import jitkv
from tests.conftest import needs_gpu
from tests.oracle import assert_same_storages, marked, moved, randn

FP8 = torch.float8_e4m3fn


def good(op):
    held = FP8 if op == "write_quantized" else torch.bfloat16
    caches = {name: marked(8, 16, 2, 64, dtype=held) for name in ("key_cache", "value_cache")}
    if op == "gather":
        indices = {"page_table": torch.tensor([[0]]), "starts": torch.tensor([0, 5])}
        return caches | indices | {"key_out": marked(5, 2, 64), "value_out": marked(5, 2, 64)}
    extra = {
        "write_quantized": {name: torch.ones(8, 1, 2) for name in ("key_scale", "value_scale")},
        "rotary_write": {
            "query": randn(5, 4, 64),
            "positions": torch.arange(5),
            "cos_sin": randn(9, 64),
        },
    }
    tokens = {"key": randn(5, 2, 64), "value": randn(5, 2, 64), "slots": torch.arange(5)}
    return caches | tokens | extra.get(op, {})


def fp8_caches():
    return {name: marked(8, 16, 2, 64, dtype=FP8) for name in ("key_cache", "value_cache")}


POOL = {"key_cache": marked(8, 3, 2, 16, 2, 64), "value_cache": None, "layout": "BL2NHD"}
BAD = [
    ("write", {"key": randn(4, 2, 64)}, "key: expected a row for each of 5 slots, got 4"),
    (
        "write",
        {"value": randn(5, 3, 64)},
        r"value: expected shape \[tokens, 2, 64\], got \[5, 3, 64",
    ),
    ("write", {"key": randn(5, 128)}, "key: expected shape"),
    ("write", {"key": randn(5, 2, 64).double()}, "key: expected float32 or .*got torch.float64"),
    ("write", {"key": randn(5, 2, 64, dtype=FP8)}, "key: expected float32"),
    ("write", {"value": None}, "value: expected a tensor"),
    ("write", {"value_cache": None}, "value_cache: expected a tensor for value"),
    ("write", {"slots": torch.arange(5.0)}, "slots: expected int32 or int64"),
    ("write", {"slots": torch.arange(4).view(2, 2)}, "slots: expected one axis"),
    ("write", {"layout": "BNXD"}, "layout: expected the axes.*'BNXD'"),
    ("write", {"layout": "BNND"}, "layout: expected the axes"),
    ("write", {"layout": "BNH"}, "layout: expected a layout with B"),
    ("write", {"layout": "BHD"}, "key_cache: expected 3 axes"),
    ("write", {"layout": "BN2D"}, "value_cache: expected None"),
    ("write", {"layer": 1}, "layer: expected 0"),
    ("write", POOL | {"layer": 3}, "key_cache: expected a layer from 0 to 2, got layer 3"),
    ("write", POOL | {"layer": -1}, "key_cache: expected a layer from 0 to 2"),
    ("write", POOL | {"layout": "B2LNHD"}, "key_cache: expected size 2"),
    ("write", {"value_cache": marked(7, 16, 2, 64)}, "value_cache: expected key_cache's pages"),
    ("write", {"key_cache": marked(1, 16, 2, 64).expand(8, -1, -1, -1)}, "key_cache: .*distinct"),
    (
        "write",
        {"key_cache": marked(256, 2, 64).unfold(0, 16, 8)[:8].movedim(3, 1)},
        "key_cache: .*distinct",
    ),
    (
        "write",
        dict.fromkeys(["key_cache", "value_cache"], marked(8, 16, 2, 64)),
        "value_cache: .*other memory",
    ),
    (
        "write",
        {"key_cache": marked(8, 16, 2, 64, dtype=torch.uint8)},
        "cache_dtype: expected the name",
    ),
    ("write", {"cache_dtype": "fp7"}, "cache_dtype: expected one of"),
    ("write", {"cache_dtype": "int8"}, "key_cache: expected uint8 or int8"),
    ("write", {"key_cache": marked(1, 1, 2000, 1)}, "key_cache: expected 1 to 1024 heads"),
    ("write", {"key_scale": torch.ones(1)}, "key_scale: expected None"),
    (
        "write",
        fp8_caches() | {"key_scale": torch.ones(3)},
        r"key_scale: expected one element.*got \[3\]",
    ),
    ("write", fp8_caches() | {"key_scale": torch.ones(1).half()}, "key_scale: expected float32"),
    (
        "write",
        fp8_caches() | {"key": randn(5, 2, 64, dtype=FP8), "key_scale": torch.ones(1)},
        "key_scale: .*bit copy",
    ),
    ("write_quantized", {"key_scale": torch.ones(2)}, "key_scale: .*per token or per page"),
    ("write_quantized", {"value_scale": None}, "value_scale: .*per token or per page"),
    (
        "write_quantized",
        {"key_scale": torch.ones(2, 8, 1, 2), "layer": 2},
        "layer: expected one of",
    ),
    ("write_quantized", {"scale_max": 0.0}, "scale_max: expected a number from 1"),
    ("rotary_write", {"cos_sin": randn(9, 66)}, "cos_sin: expected shape"),
    ("rotary_write", {"query": randn(5, 4, 64).float()}, "key: expected float32"),
    ("rotary_write", {"query": randn(4, 4, 64)}, "query: expected a row for each"),
    ("rotary_write", {"positions": torch.arange(4)}, "positions: expected a row for each"),
    ("rotary_write", {"key_norm": randn(2, 64)}, r"key_norm: expected shape \[64\]"),
    ("gather", {"starts": torch.tensor([0])}, r"starts: expected shape \[2\]"),
    ("gather", {"value_out": marked(4, 2, 64)}, "value_out: expected key_out's 5 rows"),
    (
        "write_quantized",
        dict.fromkeys(["key_scale", "value_scale"], torch.ones(8, 1, 2)),
        "value_scale: .*other memory",
    ),
    (
        "gather",
        dict.fromkeys(["key_out", "value_out"], marked(5, 2, 64)),
        "value_out: .*other memory",
    ),
    ("gather", {"page_scale": 0}, "page_scale: expected a number from 1"),
]


@pytest.mark.parametrize(("op", "changes", "words"), BAD, ids=[case[2][:30] for case in BAD])
def test_bad_arguments(real_backend, op, changes, words):
    getattr(jitkv, op)(**moved(good(op), real_backend.device))
    before = good(op) | changes
    arguments = moved(before, real_backend.device)
    with pytest.raises(ValueError, match=f"jitkv.{op}: {words}"):
        getattr(jitkv, op)(**arguments)
    assert_same_storages(arguments, before)


def test_one_meta_tensor_does_not_skip_the_write():
    with pytest.raises(ValueError, match="slots: expected key's device cpu, got meta"):
        jitkv.write(**good("write") | {"slots": torch.arange(5, device="meta")})


@pytest.mark.parametrize(
    ("dtype", "mode"), [(torch.uint8, "auto"), (torch.int8, "fp8"), (FP8, "nvfp4")]
)
def test_a_drop_in_mode_that_does_not_fit_the_cache(dtype, mode):
    key, caches = randn(5, 2, 64), marked(2, 8, 16, 2, 64, dtype=dtype)
    with pytest.raises(ValueError, match=f"kv_cache_dtype: expected .* got '{mode}'"):
        torch.ops.jitkv.reshape_and_cache_flash(key, key, *caches, torch.arange(5), mode)


@needs_gpu
def test_mixed_devices(gpu):
    arguments = moved(good("write"), gpu.device) | {"slots": torch.arange(5)}
    with pytest.raises(ValueError, match="slots: expected key's device cuda:0, got cpu"):
        jitkv.write(**arguments)


@pytest.mark.parametrize(
    ("op", "slots", "error", "words"),
    [
        ("write", [0, 1, 2, 1, 4], ValueError, "distinct slots, got slot 1 twice"),
        ("write_quantized", [0, 16, 1, 2, 3], ValueError, "adjacent and in slot order"),
        ("write_quantized", [1, 0, 2, 3, 4], ValueError, "adjacent and in slot order"),
        ("write", [0, 1, 2, 3, 128], IndexError, "slot 128"),
    ],
)
def test_debug_mode_raises_at_once(addressing_backend, debug_mode, op, slots, error, words):
    getattr(jitkv, op)(**moved(good(op), addressing_backend.device))
    with pytest.raises(error, match=words):
        getattr(jitkv, op)(
            **moved(good(op) | {"slots": torch.tensor(slots)}, addressing_backend.device)
        )


def test_a_later_call_warns_once_and_runs(addressing_backend, recwarn):
    if addressing_backend.name == "cpu":
        pytest.skip("the CPU raises at once")
    arguments = moved(good("write"), addressing_backend.device)
    jitkv.write(**arguments | {"slots": arguments["slots"] + 500})
    arguments["slots"].tolist()  # waits for the kernel
    jitkv.write(**arguments)
    jitkv.write(**arguments)
    assert len([w for w in recwarn if "jitkv.write: slot 50" in str(w.message)]) == 1
    assert torch.equal(arguments["key_cache"][0, :5], arguments["key"])
    with pytest.raises(IndexError, match="slot 50"):
        jitkv.check()
    jitkv.check()
