"""What the back end cannot do. SGLang asks nothing of a back end, so it looks for itself."""

from collections.abc import Iterator, Sequence
from typing import Any

from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.runtime_context import get_exec, get_parallel

from ...formats import FLOAT_DTYPES, LARGEST
from .steps import verifies_trees
from .translate import LAYOUTS, MOST_TREE_TOKENS


def check_supported(runner: Any, layers: Sequence[RadixAttention]) -> None:
    if runner.is_draft_worker:
        raise NotImplementedError(
            "jitkv cannot serve a draft model: add --speculative-draft-attention-backend triton"
        )
    lacking = [what for what, is_used in _features(runner) if is_used]
    for layer in layers:
        lacking += [what for what, is_used in _layer_features(layer) if is_used]
    if lacking := lacking or list(_unreadable_pools(runner)):
        raise NotImplementedError(
            f"jitkv does not support {' or '.join(dict.fromkeys(lacking))}: choose another "
            "attention back end"
        )


def _features(runner: Any) -> Iterator[tuple[str, bool]]:
    parallel, execution = get_parallel(), get_exec()
    yield "MLA in SGLang", runner.use_mla_backend
    yield "context parallelism", parallel.dcp_enabled or parallel.attn_cp_size > 1
    yield "--enable-unified-memory", runner.runner_ids.is_translating
    yield "deterministic inference", execution.deterministic.enable_deterministic_inference
    yield "diffusion models", execution.dllm.dllm_algorithm is not None
    # These models would quietly attend causally within an image.
    has_image_masks = hasattr(runner.model, "prepare_attn_masks")
    yield "bidirectional image spans", has_image_masks and runner.model_config.is_multimodal
    is_too_wide = verifies_trees(runner) and runner.decode_num_tokens_per_req() > MOST_TREE_TOKENS
    yield f"a tree of more than {MOST_TREE_TOKENS} drafts", is_too_wide


def _layer_features(layer: RadixAttention) -> Iterator[tuple[str, bool]]:
    yield "cross attention", layer.is_cross_attention
    yield "bidirectional attention", layer.attn_type != AttentionType.DECODER
    yield f"the position encoding {layer.pos_encoding_mode}", layer.pos_encoding_mode != "NONE"
    yield f"a soft cap by {layer.logit_capping_method}", layer.logit_capping_method != "tanh"
    yield "chunked attention in SGLang", layer.use_irope
    yield "a temperature that grows with the length", (layer.xai_temperature_len or 0) > 0
    yield "an anchored window", layer.window_anchor_at_start
    yield "an output dtype of a layer's own", layer.out_dtype is not None


def _unreadable_pools(runner: Any) -> Iterator[str]:
    router = runner.token_to_kv_pool.layer_router
    for pool in (router.view(sub_pool.name) for sub_pool in router.sub_pools()):
        # Its subclasses, and its 4-bit dtypes, keep scales that the ops would not see.
        if type(pool) is not MHATokenToKVPool:
            yield f"the cache of a {type(pool).__name__}"
        elif pool.is_quantized_kv_cache or pool.dtype not in (*FLOAT_DTYPES, *LARGEST):
            yield f"a cache of {pool.dtype}"
        elif pool.kv_cache_layout not in LAYOUTS:
            yield f"the cache layout {pool.kv_cache_layout}"
