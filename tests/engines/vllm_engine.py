"""vLLM's offline engine, in this process."""

import contextlib
import json
from pathlib import Path
from unittest import mock

from tests.engines.models import NEW_TOKENS

OPTIONS = {
    "attention_backend": "JITKV",
    "dtype": "float32",
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,  # so that prefills come in chunks, beside decodes
    "block_size": 16,
    "kv_cache_memory_bytes": 32 << 20,
    "kernel_config": {"enable_jit_warmup": False},
    "compilation_config": {"mode": 0, "cudagraph_mode": "NONE", "custom_ops": ["none"]},
}


def with_graphs(mode, decode_requests, mixed_tokens=()):
    sizes = {
        "cudagraph_mode": mode,
        "decode_cudagraph_capture_request_sizes": list(decode_requests),
        "prefill_cudagraph_capture_token_sizes": list(mixed_tokens),
    }
    return {"compilation_config": OPTIONS["compilation_config"] | sizes}


@contextlib.contextmanager
def running(model, **options):
    from vllm import LLM, ModelRegistry
    from vllm.distributed import cleanup_dist_env_and_memory

    # vLLM would start a process, for many seconds, to inspect a class that it has not loaded.
    (name,) = json.loads(Path(model, "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("gc.collect"))  # most of a tiny engine's time
        stack.callback(cleanup_dist_env_and_memory)
        llm = LLM(model, skip_tokenizer_init=True, **(OPTIONS | options))
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def attention_layers(llm):
    return list(llm.llm_engine.vllm_config.compilation_config.static_forward_context.values())


def capture_graphs(llm):
    import vllm_platform

    return llm.collective_rpc(vllm_platform.capture_graphs)[0]


def generate(llm, prompts, expect_hit=True, logprobs=True):
    """The last prompt runs after the others, and must find its beginning in the prefix cache."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    greedy.logprobs = 0 if logprobs else None  # slow to interpret for a real vocabulary
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = [
        output
        for batch in (inputs[:-1], inputs[-1:])
        for output in llm.generate(batch, greedy, use_tqdm=False)
    ]
    assert outputs[-1].num_cached_tokens > 0 or not expect_hit
    return [_result(output.outputs[0]) for output in outputs]


def _result(output):
    if output.logprobs is None:
        return output.token_ids, None
    steps = zip(output.token_ids, output.logprobs, strict=True)
    return output.token_ids, [step[token].logprob for token, step in steps]
