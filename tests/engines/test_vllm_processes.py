"""vLLM where it spawns: as a server, and on several ranks."""

import json

import pytest

from tests.engines.models import NEW_TOKENS, assert_greedy, random_prompts, text_prompts
from tests.engines.servers import serving
from tests.engines.vllm_engine import OPTIONS, generate, running


def test_vllm_serve_with_prebuilt_kernels(small_model, prebuilt):
    environment = prebuilt("--engine=vllm", "--page-size=16")
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
    flags = [
        f"--{name.replace('_', '-')}={json.dumps(value) if isinstance(value, dict) else value}"
        for name, value in OPTIONS.items()
    ]
    command = ["vllm.entrypoints.cli.main", "serve", small_model, "--enable-prompt-tokens-details"]
    prompts = text_prompts(small_model)
    greedy = {"temperature": 0, "max_tokens": NEW_TOKENS, "return_token_ids": True}
    with serving([*command, *flags], environment, "/health") as post:
        replies = [
            post("/v1/completions", prompt=batch, ignore_eos=True, **greedy)
            for batch in (prompts[:-1], prompts[-1:])
        ]
    choices = [choice for reply in replies for choice in reply["choices"]]
    assert_greedy(small_model, prompts, [(one["token_ids"], None) for one in choices])
    assert "Paris" in choices[0]["text"]
    assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] >= 48


def test_tensor_parallelism(windowed):
    prompts = random_prompts()
    with running(windowed, tensor_parallel_size=2) as llm:
        assert_greedy(windowed, prompts, generate(llm, prompts))


@pytest.mark.slow
def test_mla_with_context_parallelism(latent):
    """Each rank holds every other token, and their results are merged by the lse."""
    prompts = random_prompts((1, 45, 18))
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    options = {"max_num_batched_tokens": 128, "enable_prefix_caching": False}
    with running(latent, attention_backend="JITKV_MLA", **ranks, **options) as llm:
        assert_greedy(latent, prompts, generate(llm, prompts, expect_hit=False))
