"""The back end in SGLang's server."""

import os
from pathlib import Path

import pytest

from tests.engines.models import (
    NEW_TOKENS,
    WINDOWED,
    assert_greedy,
    random_prompts,
    round_to_fp8,
    save_tiny,
    text_prompts,
)
from tests.engines.servers import serving

RIG = str(Path(__file__).parent / "sglang_rig")
FLAGS = [
    "--device=cpu", "--dtype=float32", "--skip-tokenizer-init", "--skip-server-warmup",
    "--disable-overlap-schedule", "--grammar-backend=none", "--context-length=256",
    "--max-total-tokens=2048", "--max-running-requests=4", "--chunked-prefill-size=32",
]  # fmt: skip


@pytest.fixture
def generate(tmp_path):
    def run(model, prompts, *flags, environment=None, new_tokens=NEW_TOKENS):
        """The last prompt runs after the others, and must find its beginning in the radix cache."""
        variables = {
            "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], RIG]),
            "SGLANG_USE_CPU_ENGINE": "1",
            "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
            "SGLANG_NATIVE_MOVE_KV_CACHE": "1",
            "TORCHDYNAMO_DISABLE": "1",
            # torch's TCP store would listen on every address.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tmp_path}/store",
        }
        command = ["sglang.launch_server", f"--model-path={model}", *FLAGS, *flags]
        greedy = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        with serving(command, variables | (environment or {}), "/model_info") as post:
            replies = [
                reply
                for batch in (prompts[:-1], prompts[-1:])
                for reply in post(
                    "/generate", input_ids=batch, sampling_params=greedy, return_logprob=True
                )
            ]
        assert replies[-1]["meta_info"]["cached_tokens"] > 0
        return replies

    return run


def _results(replies):
    for reply in replies:
        steps = reply["meta_info"].get("output_token_logprobs")
        yield reply["output_ids"], steps and [step[0] for step in steps]


def test_a_real_model_with_prebuilt_kernels(generate, small_model, prebuilt):
    prompts, environment = text_prompts(small_model), prebuilt("--engine=sglang")
    replies = generate(small_model, prompts, "--attention-backend=jitkv", environment=environment)
    assert_greedy(small_model, prompts, _results(replies))


def test_a_window_pool_sinks_fp8_pages_and_graphs(generate, windowed):
    prompts = random_prompts()
    flags = ["--kv-cache-dtype=fp8_e4m3", "--page-size=4", "--enable-mixed-chunk"]
    replies = generate(windowed, prompts, "--attention-backend=jitkv_as_on_gpu", *flags)
    assert_greedy(windowed, prompts, _results(replies), rounding=round_to_fp8)


def test_trees_of_drafts(generate, tmp_path):
    """Among six words, n-grams branch, and are often right."""
    model = save_tiny(tmp_path / "model", "granite_swa", vocab_size=6, **WINDOWED)
    prompts = random_prompts(words=range(6))
    flags = ["--speculative-algorithm=NGRAM", "--speculative-num-draft-tokens=8"]
    replies = generate(model, prompts, "--attention-backend=jitkv_as_on_gpu", *flags, new_tokens=20)
    assert_greedy(model, prompts, _results(replies))
    assert all(reply["meta_info"]["spec_verify_ct"] < 15 for reply in replies)


@pytest.mark.slow
def test_what_it_cannot_do_stops_the_start(generate, windowed, capfd):
    flags = ["--speculative-algorithm=NGRAM", "--speculative-num-draft-tokens=65"]
    with pytest.raises(AssertionError, match="the server stopped"):
        generate(windowed, random_prompts(), "--attention-backend=jitkv", *flags)
    assert "jitkv does not support a tree of more than 64 drafts" in "".join(capfd.readouterr())
