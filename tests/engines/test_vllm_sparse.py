"""A tiny DeepSeek-V3.2 in vLLM. A fixed rule stands in for its indexer, which needs a GPU."""

from unittest import mock

import pytest
import torch

from jitkv import reference
from tests.engines.kernels import kernels_used, kernels_warmed
from tests.engines.models import LATENT, assert_greedy, random_prompts, round_to_fp8, save_tiny
from tests.engines.vllm_engine import capture_graphs, generate, running, with_graphs

TOP_K = 128
PROMPTS = random_prompts((5, 68))
OPTIONS = {
    "attention_backend": "JITKV_MLA_SPARSE",
    "block_size": 64,
    "max_num_batched_tokens": 40,
}


def chosen(positions):
    """[tokens, TOP_K]: each query's own key and a third of the earlier ones, with -1 between."""
    keys = positions[:, None] - torch.arange(TOP_K) * 3
    return torch.where(keys >= 0, keys, -1).roll(5, 1).int()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32Indexer
    from vllm.model_executor.models.deepseek_v2 import Indexer

    def in_vllm(self, hidden_states, query, positions, rotary):
        self.topk_indices_buffer[: len(positions)] = chosen(positions)

    def in_transformers(self, hidden_states, *args, **kwargs):
        positions = torch.arange(hidden_states.shape[1])
        keys = chosen(positions)
        return torch.where(keys < 0, positions[:, None], keys)[None]

    sizes = {"index_topk": TOP_K, "index_n_heads": 2}
    with (
        mock.patch.object(Indexer, "forward", in_vllm),
        mock.patch.object(DeepseekV32Indexer, "forward", in_transformers),
    ):
        yield save_tiny(tmp_path_factory.mktemp("model"), "deepseek_v32", **LATENT, **sizes)


def round_to_deepseek_rows(rows):
    """The latent is in blocks of fp8 with scales, and the rotary part in bf16."""
    if rows.shape[-1] != 512:
        return rows.bfloat16().float()
    latents, where = rows.flatten(0, -2), ("BND", 0, "fp8_ds_mla")
    cache, out = torch.zeros(1, len(latents), 528, dtype=torch.uint8), torch.empty_like(latents)
    reference.write(latents, None, cache, None, torch.arange(len(latents)), *where)
    reference.gather(
        cache, None, torch.tensor([[0]]), torch.tensor([0, len(out)]), out, None, *where
    )
    return out.view(rows.shape)


@pytest.mark.parametrize(
    ("cache_dtype", "layout", "rounding"),
    [
        ("auto", "BLNHC", None),  # other layers' pages lie between a layer's own
        ("fp8", "LBNHC", round_to_fp8),
        ("fp8_ds_mla", "LBNHC", round_to_deepseek_rows),
    ],
)
def test_chunks_a_prefix_hit_and_graphs(model, monkeypatch, cache_dtype, layout, rounding):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    options = OPTIONS | with_graphs("FULL_DECODE_ONLY", [2])
    with running(model, kv_cache_dtype=cache_dtype, **options) as llm:
        replays = capture_graphs(llm)
        assert_greedy(model, PROMPTS, generate(llm, PROMPTS), rounding)
    assert replays


def test_warm_finds_the_kernels_that_a_gpu_would_run(model):
    options = {"dtype": "bfloat16", "kv_cache_dtype": "fp8_ds_mla", **OPTIONS}
    with running(model, **options) as llm, kernels_used() as used:
        generate(llm, PROMPTS[:1], expect_hit=False, logprobs=False)
    assert {source.name for source in used} == {"write", "decode"}
    assert used <= kernels_warmed("vllm", model, page_size=64, cache_dtype="fp8_ds_mla")


def test_the_dense_back_end_names_the_sparse_one(model):
    with (
        pytest.raises(ValueError, match="whose back end is JITKV_MLA_SPARSE"),
        running(model, attention_backend="JITKV_MLA"),
    ):
        pass
