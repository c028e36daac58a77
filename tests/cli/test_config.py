"""Config files are read as people save them, or refused with the cause."""

import json

import pytest
import transformers

from jitkv import AttentionLayer, LatentLayer
from jitkv.integrations.transformers import layers_of
from jitkv.prebuild import config
from jitkv.prebuild.config import read_model

SMALL = {
    "hidden_size": 576,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 2,
    "torch_dtype": "float16",
    "name": "café",
}
TEXT = json.dumps(SMALL, indent=2, ensure_ascii=False)


@pytest.fixture
def read(tmp_path):
    def save_and_read(content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / "config.json").write_bytes(data)
        return read_model(tmp_path)

    return save_and_read


SAVED = {
    **{name: TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "cp1252")},
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "nested": {"hidden_size": 1, "text_config": SMALL, "vision_config": {"num_attention_heads": 2}},
    "null head_dim": SMALL | {"head_dim": None},
    "floats": SMALL | {"hidden_size": 576.0},
}


@pytest.mark.parametrize("form", SAVED)
def test_saved_forms(read, form):
    model = read(SAVED[form])
    assert model.layers == (AttentionLayer(3, 64, query_heads=9),)
    assert model.dtype == "float16"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not JSON"),
        (TEXT[:-5].encode(), "not JSON.*line 7"),
        (b"[" * 100_000, "not JSON"),
        ([SMALL], "expected a JSON object"),
        ({"hidden_size": 8}, "num_attention_heads is missing"),
        (SMALL | {"head_dim": "64"}, "head_dim must be an integer"),
        (SMALL | {"head_dim": float("nan")}, "head_dim must be an integer"),
        (SMALL | {"partial_rotary_factor": float("inf")}, "factor must be a number from 0 to 1"),
        (SMALL | {"num_key_value_heads": 2}, "cannot share 2 KV heads"),
        (SMALL | {"hidden_size": 577}, "head_dim is missing"),
        (SMALL | {"num_hidden_layers": 10**9, "model_type": "qwen3"}, "at most 4096"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_file_and_the_cause(read, content, words):
    with pytest.raises(ValueError, match=f"config.json: .*{words}"):
        read(content)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3", "gemma3", "deepseek_v3"])
def test_it_agrees_with_the_transformers_integration(tmp_path, kind):
    saved = transformers.AutoConfig.for_model(kind)
    saved.save_pretrained(tmp_path)
    windows = None if kind == "deepseek_v3" else [None]
    assert set(read_model(tmp_path).layers) == set(layers_of(saved, windows))


@pytest.fixture
def without_transformers(monkeypatch):
    monkeypatch.setattr(config, "find_spec", lambda name: None)


@pytest.mark.parametrize(
    ("kind", "options", "layer"),
    [
        ("nemotron_h", {}, AttentionLayer(8, 128, query_heads=32)),  # holds an infinity
        ("dbrx", {"attn_config": {"kv_n_heads": 4}}, AttentionLayer(4, 128, query_heads=16)),
        ("zamba2", {"hidden_size": 1024}, AttentionLayer(32, 64, query_heads=32)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_configs_as_transformers_saves_them(tmp_path, kind, options, layer):
    transformers.AutoConfig.for_model(kind, **options).save_pretrained(tmp_path)
    assert read_model(tmp_path).layers == (layer,)


def test_sliding_layers_that_a_saved_config_does_not_describe(tmp_path):
    transformers.AutoConfig.for_model("mimo_v2_flash").save_pretrained(tmp_path)
    assert [layer.heads for layer in read_model(tmp_path).layers] == [4, 8]


def test_a_nested_config_takes_its_type_from_the_outer_one(read):
    text = {"hidden_size": 3840, "num_attention_heads": 16, "num_key_value_heads": 8}
    assert read({"model_type": "gemma3", "text_config": text}).layers[0].head_size == 256


def test_a_configs_own_code_never_runs(read, tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit")
    for kind in ("llama", "unheard_of"):
        model = read(SMALL | {"model_type": kind, "auto_map": {"AutoConfig": "own.Config"}})
        assert model.layers == (AttentionLayer(3, 64, query_heads=9),)


PLAIN = {"model_type": "unheard_of", "hidden_size": 1024, "num_attention_heads": 16}


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"block_configs": [{"attention": {"n_heads_in_group": 16}}]}, "n_heads_in_group = 16"),
        ({"num_attention_groups": 4}, "num_attention_groups = 4"),
        ({"num_query_groups": 4}, "num_query_groups = 4"),
        ({"attn_config": {"kv_n_heads": 4}}, "attn_config.kv_n_heads = 4"),
        ({"attn_config": {"attn_type": "multiquery_attention"}}, "attn_type = multiquery"),
        ({"use_gqa": True}, "use_gqa = True"),
        ({"kv_heads_per_layer": [16, 2]}, "kv_heads_per_layer = 2"),
        ({"attention_head_dim": 128}, "attention_head_dim = 128"),
        ({"d_kv": 128}, "d_kv = 128"),
        ({"num_key_value_heads": 4, "other_attention": {"num_heads": 24}}, "num_heads = 24"),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64, "swa_kv_lora_rank": 256}, "rank = 256"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_shape_under_an_unknown_name_is_refused(read, changes, field):
    with pytest.raises(ValueError, match=f"not certain.*{field}.*--heads, --head-size and --query"):
        read(PLAIN | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_head_dim": 64, "num_attention_groups": 16, "attn_config": {"n_heads": 16}},
        {"mamba_num_heads": 7, "linear_attn_config": {"head_dim": 7}, "index_n_heads": 7},
        {"protein_config": {"num_attention_heads": 7}, "heads_per_ngram": 7},
        {"num_kv_shared_layers": 7, "use_gqa": False, "use_head_wise_attn_gate": True},
    ],
    ids=["agree", "other kinds of layer", "other parts", "no shapes"],
)
def test_fields_that_contradict_nothing_are_let_be(read, changes):
    assert read(PLAIN | changes).layers == (AttentionLayer(16, 64, query_heads=16),)


def test_derived_sizes_are_announced(read, caplog, without_transformers):
    gpt2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12}
    assert read(gpt2).layers == (AttentionLayer(12, 64, query_heads=12),)
    assert caplog.messages == [
        "jitkv: the config has no head_dim; its other sizes make that 64",
        "jitkv: the config has no num_key_value_heads; its other sizes make that 12",
    ]


def test_kv_heads_left_to_the_model_type_are_never_guessed(read, request):
    mistral = PLAIN | {"model_type": "mistral"}
    assert read(mistral).layers[0].heads == 8
    request.getfixturevalue("without_transformers")
    with pytest.raises(ValueError, match=r"num_key_value_heads is missing.*--heads"):
        read(mistral)
    assert read(mistral | {"num_key_value_heads": None}).layers[0].heads == 16


def test_a_head_size_left_to_the_model_type_is_never_guessed(read, request):
    text = {"model_type": "gemma3_text", "hidden_size": 3840, "num_attention_heads": 16}
    assert read({"text_config": text}).layers[0].head_size == 256
    request.getfixturevalue("without_transformers")
    with pytest.raises(ValueError, match="head_dim is missing"):
        read({"text_config": text})


@pytest.mark.parametrize(
    ("changes", "other"),
    [
        ({"per_layer_config": {"01": {"head_dim": 128}}}, (3, 128, 9)),
        ({"global_head_dim": 128, "num_global_key_value_heads": 1}, (1, 128, 9)),
        ({"swa_num_key_value_heads": 9, "swa_head_dim": None}, (9, 64, 9)),
        ({"head_dim": 64, "num_attention_heads_per_layer": [9, 12]}, (3, 64, 12)),
    ],
    ids=str,
)
def test_layers_of_another_shape_are_found(read, changes, other):
    layers = read(SMALL | changes).layers
    shapes = [(layer.heads, layer.head_size, layer.query_heads) for layer in layers]
    assert shapes == [(3, 64, 9), other]


@pytest.mark.parametrize(
    ("changes", "fractions"),
    [
        ({"rope_parameters": {"rope_theta": 1e4}}, (1,)),
        ({"rotary_pct": 0.25}, (0.25,)),
        ({"rotary_dim": 32}, (0.5,)),
        ({"qk_rope_head_dim": 16}, (0.25,)),
        ({"model_type": "phi"}, (0.5,)),
        ({"rope_parameters": {"partial_rotary_factor": 0.25}}, (0.25,)),
        ({"rope_parameters": {"full": {"partial_rotary_factor": 0.5}, "sliding": {}}}, (0.5, 1)),
    ],
    ids=str,
)
def test_the_rotated_part_of_a_head(read, changes, fractions):
    assert read(SMALL | changes).rotary_fractions == fractions


def test_sharding():
    layers = (AttentionLayer(4, 64, query_heads=32), LatentLayer(query_heads=128))
    expected = (AttentionLayer(1, 64, query_heads=4), LatentLayer(query_heads=16))
    assert config.Model(layers).shard(8).layers == expected
