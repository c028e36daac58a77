"""The back end JITKV: every write and all attention of a decoder, prefill too."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

from ...formats import FLOAT_DTYPES
from ...ops.attention.launch import MAX_HEAD_SIZE
from ..engine import PagedAttention, PrefixFinder, Requests, Shape, log_fault
from .cells import CELLS, ScaledCell

log = init_logger("vllm.jitkv")  # only a child of vLLM's logger reaches its handlers


def has_kernels_for(capability: DeviceCapability | None) -> bool:
    if capability is None:  # a CPU
        return True
    if current_platform.is_rocm():
        return (capability.major, capability.minor) in ((9, 4), (9, 5))  # gfx942 and gfx950
    return capability.major >= 8


def other_backend(name: str, options: dict[str, Any]) -> list[str]:
    """The reason to decline, if a layer with the selector's `options` is for another of ours."""
    layers, fitting = "layers without MLA", "JITKV"
    if options["use_mla"] and options["use_sparse"]:
        layers, fitting = "sparse MLA layers", "JITKV_MLA_SPARSE"
    elif options["use_mla"]:
        layers, fitting = "MLA layers", "JITKV_MLA"
    return [] if fitting == name else [f"this model has {layers}, whose back end is {fitting}"]


class JitkvMetadataBuilder(AttentionMetadataBuilder[Requests]):
    """vLLM's persistent buffers go to the ops as they are, so a graph replays any lengths."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        windows = [layers[name].sliding_window for name in layer_names]
        self._narrowest_window = min(filter(None, windows), default=None)
        self._most_decode_queries = max_decode_query_len(vllm_config)
        can_share = vllm_config.cache_config.enable_prefix_caching and not all(windows)
        self._prefixes = PrefixFinder(kv_cache_spec.block_size, device, can_share)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Requests:
        log_fault(log)
        step = common_attn_metadata
        # While a graph is captured, this bounds every step that will replay it.
        most_queries = step.max_query_len
        if step.causal is not True:
            self._check_non_causal(step.causal, most_queries)
        table, lengths = step.block_table_tensor, step.seq_lens
        if most_queries == 1 and step.num_actual_tokens == step.num_reqs:
            return self._prefixes.update(Requests(table, lengths))
        has_prefill = most_queries > self._most_decode_queries
        return Requests(table, lengths, step.query_start_loc, has_prefill, step.causal)

    def update_draft_decode_metadata(self, metadata: Requests) -> None:
        self._prefixes.update(metadata)

    def _check_non_causal(self, causal: bool | Tensor, most_queries: int) -> None:
        if isinstance(causal, Tensor):
            raise NotImplementedError("JITKV cannot mix causal and non-causal requests in a step")
        # vLLM's window then also ends on the right, which only a longer block of queries reaches.
        if self._narrowest_window is not None and most_queries > self._narrowest_window:
            raise NotImplementedError(
                f"JITKV cannot attend non-causally with {most_queries} queries, more than the "
                f"sliding window of {self._narrowest_window}"
            )


class JitkvImpl(AttentionImpl[Requests]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: object,
    ) -> None:
        # vLLM's selector never sees the first two, and a model may go around it.
        lacking = [f"the option {name}" for name, value in others.items() if value is not None]
        if alibi_slopes is not None:
            lacking.append("ALiBi")
        if attn_type != AttentionType.DECODER:
            lacking.append(f"{attn_type} attention")
        if kv_cache_dtype not in CELLS:
            lacking.append(f"the cache dtype {kv_cache_dtype}")
        if lacking:
            raise NotImplementedError(
                f"JITKV does not support {' or '.join(lacking)}, which this model needs: choose "
                "another attention back end"
            )
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, float(scale), kv_cache_dtype
        self.logits_soft_cap, self.sinks, self._window = logits_soft_cap, sinks, sliding_window
        # vLLM clears an attribute of this name when it frees a cache, which views would keep alive.
        self._kv_view_cache: tuple[Tensor, PagedAttention] | None = None

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        self._kv_view_cache = None  # loading may replace the layer's scales

    def _over(self, layer: Any, kv_cache: Tensor) -> PagedAttention:
        """The layer over this cache. vLLM binds a small one to profile, and then the real one."""
        if self._kv_view_cache is None or self._kv_view_cache[0] is not kv_cache:
            sizes, scales = (self.head_size, layer.head_size_v), (layer._k_scale, layer._v_scale)
            pages = CELLS[self.kv_cache_dtype].pages(
                kv_cache, sizes, scales, current_platform.fp8_dtype()
            )
            shape = Shape(layer.dtype, self.num_heads, self.num_kv_heads, *sizes)
            attention = PagedAttention(shape, pages, self.scale, self._window, self.logits_soft_cap)
            attention.build_kernels()
            self._kv_view_cache = kv_cache, attention
        return self._kv_view_cache[1]

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        self._over(layer, kv_cache).write(key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Requests | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("JITKV does not quantise its output")
        if attn_metadata is None:  # vLLM measures memory, and has no cache yet
            return output.zero_()
        self._over(layer, kv_cache).attend(output, query, attn_metadata, self.sinks)
        return output

    def fused_rope_kvcache_supported(self) -> bool:
        return not isinstance(CELLS[self.kv_cache_dtype], ScaledCell)

    def do_rope_and_kv_cache_update(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        positions: Tensor,
        cos_sin_cache: Tensor,
        is_neox: bool,
        kv_cache: Tensor,
        layer_slot_mapping: Tensor,
        query_out: Tensor | None = None,
        key_out: Tensor | None = None,
    ) -> None:
        self._over(layer, kv_cache).rotary_write(
            query if query_out is None else query_out.copy_(query), key, value, layer_slot_mapping,
            positions, cos_sin_cache, is_neox, key if key_out is None else key_out,
        )  # fmt: skip


class JitkvBackend(AttentionBackend):
    """What it does not declare here, vLLM's base class declines."""

    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = list(FLOAT_DTYPES)
    supported_kv_cache_dtypes: ClassVar = list(CELLS)

    @staticmethod
    def get_name() -> str:
        return "JITKV"

    @staticmethod
    def get_impl_cls() -> type[JitkvImpl]:
        return JitkvImpl

    @staticmethod
    def get_builder_cls() -> type[JitkvMetadataBuilder]:
        return JitkvMetadataBuilder

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        for name, cell in CELLS.items():
            if isinstance(cell, ScaledCell) and get_kv_quant_mode(name) == spec.kv_quant_mode:
                size = cell.size(spec.head_size, spec.head_size_v)
                return replace(spec, state_content_bytes=size)
        return spec

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability | None) -> bool:
        return has_kernels_for(capability)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_SIZE

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def validate_configuration(cls, **options: Any) -> list[str]:
        reasons = other_backend(cls.get_name(), options) or super().validate_configuration(
            **options
        )
        config = get_current_vllm_config_or_none()
        if config is not None and config.model_config and config.model_config.is_diffusion:
            reasons.append("diffusion models not supported")
        return reasons
