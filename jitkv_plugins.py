"""The entry points through which vLLM and SGLang find jitkv's back ends.

An engine runs these at every start, whichever back end it uses. So they stand outside the package,
whose import registers the ops, and they only tell the engine some names.
"""

import logging
from typing import Any

_VLLM_BACKENDS = {
    "JITKV": "jitkv.integrations.vllm.JitkvBackend",
    "JITKV_MLA": "jitkv.integrations.vllm.JitkvMLABackend",
    "JITKV_MLA_SPARSE": "jitkv.integrations.vllm.JitkvSparseBackend",
}


def register_with_vllm() -> None:
    try:
        for name in _VLLM_BACKENDS:
            _vllm_member(name)
        _register_cache_dtype()
    except (ImportError, AttributeError, TypeError) as error:
        # vLLM would not start if this raised.
        logging.getLogger("jitkv").warning(
            "jitkv: this version of vLLM cannot take the back end JITKV (%s)", error
        )


class _Int8Int4:
    """The `--kv-cache-dtype` with K in int8 and V in int4, for which vLLM has no name."""

    name = "int8_int4"

    def torch_dtype(self) -> Any:
        import torch

        return torch.uint8

    def quant_mode(self) -> Any:
        from vllm.v1.kv_cache_interface import KVQuantMode

        return KVQuantMode.CUSTOM


def _register_cache_dtype() -> None:
    from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype

    if not is_known_kv_cache_dtype(_Int8Int4.name):
        register_kv_cache_dtype(_Int8Int4.name)(_Int8Int4)


def _vllm_member(name: str) -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if name not in AttentionBackendEnum.__members__:
        member = AttentionBackendEnum.register(name, _VLLM_BACKENDS[name])
        # A spawned worker unpickles its config before it loads the plugins.
        member.__reduce_ex__ = lambda protocol: (_vllm_member, (name,))
    return AttentionBackendEnum[name]


def register_with_sglang() -> None:
    from sglang.srt.arg_groups.choices import add_attention_backend_choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    add_attention_backend_choices(["jitkv"])
    register_attention_backend("jitkv")(_sglang_backend)


def _sglang_backend(runner: Any) -> Any:
    from jitkv.integrations import sglang

    return sglang.JitkvBackend(runner)
