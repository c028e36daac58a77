"""Compiled decode steps."""

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend

from jitkv.integrations.transformers import paged_cache

from .models import LENGTHS, assert_same, check_generate, generate, left_padded, small_model


def compilable_model(model_type, device):
    """The loop over experts that fp32 gets by default depends on the data."""
    model = small_model(model_type, device)
    if model_type in ("deepseek_v3", "gpt_oss", "qwen3_next"):
        model.set_experts_implementation("batched_mm")
    return model


def counting_compiles():
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    config = transformers.CompileConfig(fullgraph=True, backend=lambda *a: counter(*a), mode=None)
    config._compile_all_devices = True
    return counter, {"disable_compile": False, "compile_config": config}


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gpt_oss", "qwen3_next"])
def test_the_decode_step_compiles_once_as_one_graph(real_backend, model_type):
    model = compilable_model(model_type, real_backend.device)
    counter, options = counting_compiles()
    for lengths in (LENGTHS, [13] * 3):
        inputs = left_padded(lengths, real_backend.device)
        check_generate(model, inputs, **options, prefill_chunk_size=10)
    assert counter.frame_count == 1


def test_a_model_that_reads_the_caches_length_is_not_compiled_for_each():
    counter, options = counting_compiles()
    check_generate(small_model("opt"), left_padded(LENGTHS), **options)
    assert counter.frame_count == 0


@pytest.mark.parametrize("through_generate", [True, False])
@pytest.mark.parametrize("inside_the_block", [True, False])
@torch.no_grad()
def test_a_forward_that_the_user_has_compiled(through_generate, inside_the_block):
    """Compiled inside the block and called directly, it begins the step, which breaks its graph."""
    torch._dynamo.reset()
    model, inputs = small_model("mistral", num_hidden_layers=1), left_padded([19, 19])
    expected = generate(model, inputs)
    options = {"backend": "eager", "fullgraph": through_generate or not inside_the_block}
    if not inside_the_block:
        model.forward = torch.compile(model.forward, **options)
    with paged_cache(model, max_tokens=512) as cache:
        if inside_the_block:
            model.forward = torch.compile(model.forward, **options)
        if through_generate:
            assert_same(generate(model, inputs, past_key_values=cache), expected)
            return
        pieces = expected.sequences[:, :-1].split([19] + [1] * 7, 1)
        logits = tuple(model(piece, past_key_values=cache).logits[:, -1] for piece in pieces)
    torch.testing.assert_close(logits, expected.logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["qwen3", "gpt_oss", "qwen3_next"])
def test_the_default_compiled_step_replays_a_cuda_graph(gpu, model_type, monkeypatch):
    torch._dynamo.reset()
    counters, replays, replay = torch._dynamo.utils.counters, [], torch.cuda.CUDAGraph.replay
    counters.clear()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    model = compilable_model(model_type, gpu.device)
    check_generate(model, left_padded(LENGTHS, gpu.device), disable_compile=False)
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["inductor"]["cudagraph_skips"]
    assert len(replays) >= 5  # of seven decode steps, one warms up and one records
