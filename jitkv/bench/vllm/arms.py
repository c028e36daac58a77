"""An arm is one engine: a back end and its options, such as "JITKV:fp8"."""

from dataclasses import dataclass
from typing import Any

# Llama-3-8B at half its depth. vLLM runs Llama through transformers, and Mistral in its own code.
MODEL = {
    "architectures": ["MistralForCausalLM"], "model_type": "mistral", "dtype": "bfloat16",
    "num_hidden_layers": 16, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256,
    "num_attention_heads": 32, "num_key_value_heads": 8, "sliding_window": None,
    "max_position_embeddings": 65536, "rope_theta": 500000.0, "tie_word_embeddings": False,
}  # fmt: skip
TINY_MODEL = MODEL | {
    "num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 128, "vocab_size": 2048,
    "num_attention_heads": 4, "num_key_value_heads": 2,
}  # fmt: skip
ENVIRONMENT = {
    # Loopback only, no usage statistics, and the engine in the process that is timed.
    "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1",
    # Libraries that this model never calls, and that are slow to start.
    "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0", "VLLM_DEEP_GEMM_WARMUP": "skip",
}  # fmt: skip

_DECODE_GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
_SMALL_STEPS = {"cudagraph_capture_sizes": [8, 64, 256]}
# An arm in one of these modes is checked against the first arm, and not timed.
MODES: dict[str, dict[str, Any]] = {
    "mixed-graphs": {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL", **_SMALL_STEPS}},
    "compile": {"compilation_config": _SMALL_STEPS},
    # vLLM's default cache, which it sizes from the free memory. So start this arm alone.
    "growing-cache": {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.3},
}
# With some room for scales. Any other cache takes at most 1.1.
_VALUE_BYTES = {"auto": 2, "bfloat16": 2, "int4_per_token_head": 0.6, "nvfp4": 0.6}
_TIMED_CACHE_TOKENS, _CHECKED_CACHE_TOKENS = 147456, 2048


@dataclass(frozen=True)
class Arm:
    name: str
    backend: str
    cache_dtype: str
    mode: str | None

    @staticmethod
    def named(name: str) -> "Arm":
        backend, *words = name.split(":")
        modes = [word for word in words if word in MODES]
        dtypes = [word for word in words if word not in MODES]
        if not backend or len(modes) > 1 or len(dtypes) > 1:
            raise ValueError(f"expected BACKEND[:CACHE_DTYPE][:{'|'.join(MODES)}], got {name!r}")
        return Arm(name, backend, next(iter(dtypes), "auto"), next(iter(modes), None))

    def options(self, model: dict[str, Any]) -> dict[str, Any]:
        """For `vllm.LLM`."""
        head_size = model["hidden_size"] // model["num_attention_heads"]
        token_bytes = 2 * model["num_hidden_layers"] * model["num_key_value_heads"] * head_size
        token_bytes *= _VALUE_BYTES.get(self.cache_dtype, 1.1)
        tokens = _CHECKED_CACHE_TOKENS if self.mode else _TIMED_CACHE_TOKENS
        skipped = ("enable_jit_warmup", "enable_cutedsl_warmup", "enable_flashinfer_autotune")
        return {
            "attention_backend": self.backend,
            "kv_cache_dtype": self.cache_dtype,
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "max_model_len": 1024 if self.mode else 33792,
            "max_num_seqs": 64,
            "max_num_batched_tokens": 8192,
            "enable_prefix_caching": True,
            "kv_cache_memory_bytes": int(tokens * token_bytes),
            "gpu_memory_utilization": 0.1,  # only what must be free at the start
            "kernel_config": dict.fromkeys(skipped, False),
            "compilation_config": _DECODE_GRAPHS | {"cudagraph_capture_sizes": [1, 8, 32, 64]},
            **MODES.get(self.mode or "", {}),
        }
