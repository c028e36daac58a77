"""The back ends in vLLM's offline engine."""

import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from jitkv import reference
from jitkv.build import dispatcher
from jitkv.integrations import engine
from tests.engines.kernels import H100, fresh_prefixes, kernels_used, kernels_warmed
from tests.engines.models import (
    WINDOWED,
    assert_greedy,
    random_prompts,
    round_to_fp8,
    save_tiny,
    stored_as,
    text_prompts,
)
from tests.engines.vllm_engine import (
    attention_layers,
    capture_graphs,
    generate,
    running,
    with_graphs,
)

PROMPTS = random_prompts()
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}


def test_ngram_speculation_with_graphs(small_model):
    prompts, graphs = text_prompts(small_model), with_graphs("FULL_DECODE_ONLY", [1, 4])
    with running(small_model, speculative_config=NGRAM, **graphs) as llm:
        replays = capture_graphs(llm)
        assert_greedy(small_model, prompts, generate(llm, prompts, logprobs=False))
    assert 4 in {replay.uniform_token_count for replay in replays}


def test_a_draft_model_that_is_the_target_has_every_draft_accepted(tmp_path):
    """Wrong attention in a draft would not change the output."""
    model = save_tiny(tmp_path, "qwen3", head_dim=16)
    drafting = {"model": model, "num_speculative_tokens": 3, "attention_backend": "JITKV"}
    options = {"disable_log_stats": False, "speculative_config": drafting}
    options |= with_graphs("FULL_DECODE_ONLY", [2, 4])
    with fresh_prefixes(least=2) as batches, running(model, **options) as llm:
        capture_graphs(llm)
        batches.clear()
        assert_greedy(model, PROMPTS, generate(llm, PROMPTS))
        counts = {one.name: getattr(one, "value", None) for one in llm.get_metrics()}
    drafted = counts["vllm:spec_decode_num_draft_tokens"]
    assert counts["vllm:spec_decode_num_accepted_tokens"] == drafted > 0
    assert batches


def test_a_window_and_sinks_with_graphs_for_decode(windowed):
    graphs = with_graphs("FULL_DECODE_ONLY", [2, 4])
    with fresh_prefixes(least=3) as batches, running(windowed, **graphs) as llm:
        replays = capture_graphs(llm)
        batches.clear()
        assert_greedy(windowed, PROMPTS, generate(llm, PROMPTS))
    assert batches == {4}
    assert {replay.num_reqs for replay in replays} == {2, 4}


def test_graphs_for_mixed_steps(windowed):
    """The graph of four tokens is captured with one for each request, and replays a prefill."""
    prompts = random_prompts((3, 36, 20))
    with running(windowed, **with_graphs("FULL", [], [1, 4, 32])) as llm:
        replays = capture_graphs(llm)
        assert_greedy(windowed, prompts, generate(llm, prompts))
        assert_greedy(windowed, prompts[:1], generate(llm, prompts[:1], expect_hit=False))
    assert {replay.num_tokens for replay in replays} == {1, 4, 32}


@pytest.mark.parametrize(("layout", "block_size"), [("BHLNC", 5), ("LHBNC", 1)])
def test_odd_layouts_and_block_sizes(windowed, monkeypatch, layout, block_size):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    with running(windowed, block_size=block_size, kv_cache_memory_bytes=1 << 20) as llm:
        assert llm.llm_engine.vllm_config.cache_config.kv_cache_layout == layout
        assert_greedy(windowed, PROMPTS, generate(llm, PROMPTS, expect_hit=False))


@pytest.mark.parametrize(
    ("cache_dtype", "formats"),
    [("int4_per_token_head", "int4"), ("nvfp4", "nvfp4"), ("int8_int4", "int8,int4")],
)
def test_scales_for_each_token_and_head(windowed, cache_dtype, formats):
    with running(windowed, kv_cache_dtype=cache_dtype) as llm:
        assert_greedy(windowed, PROMPTS, generate(llm, PROMPTS), rounding=stored_as(formats))


def test_fp8_with_a_scale_for_each_head_and_after_new_weights(windowed):
    scales = torch.tensor([0.03, 0.7])[:, None, None]
    with running(windowed, kv_cache_dtype="fp8") as llm:
        assert_greedy(windowed, PROMPTS, generate(llm, PROMPTS), rounding=round_to_fp8)
        for layer in attention_layers(llm):  # as loading a checkpoint with such scales does
            layer.impl.process_weights_after_loading(torch.float32)
            layer._k_scale = layer._v_scale = scales.flatten()
        llm.reset_prefix_cache()
        results = generate(llm, PROMPTS)
    assert_greedy(windowed, PROMPTS, results, rounding=lambda x: round_to_fp8(x / scales) * scales)


OTHER_MODELS = {
    "soft cap": ("gemma2", {"head_dim": 16, "attn_logit_softcapping": 0.5, **WINDOWED}),
    "chunks": (
        "llama4_text",
        {"head_dim": 16, "attention_chunk_size": 16, "no_rope_layers": [1, 0], "moe_layers": []}
        | {"interleave_moe_layer_step": 0, "intermediate_size_mlp": 64},
    ),
    "shared KV": (
        "gemma3n_text",
        {"head_dim": 16, "num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 12}
        | {"layer_types": 2 * WINDOWED["layer_types"], "activation_sparsity_pattern": [0.0] * 4}
        | {"vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 8, "laurel_rank": 4},
    ),
}


@pytest.mark.parametrize("feature", OTHER_MODELS)
def test_other_kinds_of_layer(tmp_path, feature):
    kind, fields = OTHER_MODELS[feature]
    model = save_tiny(tmp_path, kind, **fields)
    with running(model) as llm:
        assert_greedy(model, PROMPTS, generate(llm, PROMPTS))


def test_v_narrower_than_k(tmp_path):
    sizes = {"head_dim": 48, "v_head_dim": 32, "mlp_layer_types": ["dense"] * 2}
    model = save_tiny(tmp_path, "mimo_v2_flash", **sizes, **WINDOWED)
    in_vllms_words = {
        "hybrid_layer_pattern": [1, 0], "moe_layer_freq": [0, 0], "layernorm_epsilon": 1e-5,
        "swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_head_dim": 48,
        "swa_v_head_dim": 32, "sliding_window_size": 12, "add_swa_attention_sink_bias": True,
        "rope_theta": 5e6, "swa_rope_theta": 1e4, "partial_rotary_factor": 0.334,
    }  # fmt: skip
    with running(model, hf_overrides=in_vllms_words) as llm:
        assert_greedy(model, PROMPTS, generate(llm, PROMPTS))


def test_mla(latent):
    """The longest prompt's chunks go to vLLM's prefill, which reads what jitkv wrote."""
    prompts = random_prompts((5, 310, 18))
    options = {"max_model_len": 384, "max_num_batched_tokens": 160}
    options |= with_graphs("FULL_DECODE_ONLY", [2, 4])
    with running(latent, attention_backend="JITKV_MLA", **options) as llm:
        replays = capture_graphs(llm)
        assert_greedy(latent, prompts, generate(llm, prompts))
    assert replays


def test_mla_in_fp8(latent):
    with running(latent, attention_backend="JITKV_MLA", kv_cache_dtype="fp8") as llm:
        assert_greedy(latent, PROMPTS, generate(llm, PROMPTS), rounding=round_to_fp8)


@pytest.mark.parametrize(
    ("model", "backend", "cache_dtype"),
    [("windowed", "JITKV", "fp8_per_token_head"), ("latent", "JITKV_MLA", "fp8")],
)
def test_warm_finds_the_kernels_that_a_gpu_would_run(request, model, backend, cache_dtype):
    """Those compile in far more than the CPU's do."""
    model = request.getfixturevalue(model)
    options = {"dtype": "bfloat16", "kv_cache_dtype": cache_dtype, "speculative_config": NGRAM}
    with running(model, attention_backend=backend, **options) as llm, kernels_used() as used:
        generate(llm, PROMPTS, logprobs=False)
    assert len(used) >= 2
    assert used <= kernels_warmed("vllm", model, page_size=16, cache_dtype=cache_dtype)


def test_the_first_step_builds_the_kernels_of_every_kind_of_step(tmp_path):
    model = save_tiny(tmp_path, "qwen3", head_dim=32)
    with (
        running(model, dtype="bfloat16") as llm,
        mock.patch.object(engine, "target", SimpleNamespace(of_device=lambda device: H100)),
        mock.patch.object(engine, "store") as store,
    ):
        generate(llm, [[7]], expect_hit=False, logprobs=False)
    store.ensure_all.assert_called_once()
    assert set(*store.ensure_all.call_args.args) == kernels_warmed("vllm", model, 16, "auto")


def test_the_hooks_that_only_a_gpu_or_a_block_drafter_reaches(windowed):
    """The fused rotation and write, and then non-causal attention over what it wrote."""
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
    from vllm.v1.attention.backend import CommonAttentionMetadata

    query, key, value = torch.randn(10, 8, 16).split([4, 2, 2], dim=1)
    positions, cos_sin = torch.arange(10), torch.randn(10, 16)
    starts, lengths, table = torch.tensor([0, 10]), torch.tensor([10]), torch.tensor([[1]])
    step = CommonAttentionMetadata(starts, starts, lengths, 1, 10, 10, 10, table, 16 + positions)
    rotated = RotaryEmbedding.forward_static(positions, query, key, 16, 16, cos_sin, True)
    query_out, key_out, out = map(torch.empty_like, (query, key, query))

    with running(windowed) as llm, torch.inference_mode():
        layer = attention_layers(llm)[0]
        builder = layer.attn_backend.get_builder_cls()(
            SimpleNamespace(block_size=16),
            [layer.layer_name],
            llm.llm_engine.vllm_config,
            query.device,
        )
        layer.impl.do_rope_and_kv_cache_update(
            layer, query, key, value, positions, cos_sin, True, layer.kv_cache, step.slot_mapping,
            query_out, key_out,
        )  # fmt: skip
        metadata = builder.build(0, step.replace(causal=False))
        layer.impl.forward(layer, query_out, None, None, layer.kv_cache, metadata, out)

    torch.testing.assert_close((query_out, key_out), rotated)
    expected = reference.attend(
        rotated[0], rotated[1][None], value[None], table - 1, lengths, query_starts=starts,
        softmax_scale=layer.impl.scale, sinks=layer.impl.sinks, causal=False,
    )  # fmt: skip
    torch.testing.assert_close(out, expected)
    with pytest.raises(NotImplementedError, match="more than the sliding window of 12"):
        builder.build(0, step.replace(causal=False, max_query_len=13))
    with pytest.raises(NotImplementedError, match="cannot mix"):
        builder.build(0, step.replace(causal=torch.ones(1)))


def test_a_bad_index_reaches_vllms_log(windowed, caplog):
    logging.getLogger("vllm").addHandler(caplog.handler)
    notes = iter(["jitkv.write: slot 7 is past the end of the cache"])
    try:
        with (
            running(windowed) as llm,
            mock.patch.object(dispatcher, "take_fault", lambda: next(notes, None)),
        ):
            generate(llm, PROMPTS)
    finally:
        logging.getLogger("vllm").removeHandler(caplog.handler)
    assert "slot 7 is past the end" in caplog.text


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        ("latent", {}, "whose back end is JITKV_MLA"),
        ("windowed", {"attention_backend": "JITKV_MLA"}, "whose back end is JITKV'"),
        ("windowed", {"kv_cache_dtype": "nvfp4_4over6"}, "kv_cache_dtype not supported"),
    ],
)
def test_what_it_cannot_do_stops_the_start(request, model, options, reason):
    with (
        pytest.raises(ValueError, match=reason),
        running(request.getfixturevalue(model), **options),
    ):
        pass


def test_alibi_stops_the_start(tmp_path):
    model = save_tiny(tmp_path, "bloom", num_key_value_heads=4)
    with pytest.raises(NotImplementedError, match="ALiBi"), running(model):
        pass
