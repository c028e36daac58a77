"""The back end JITKV_MLA: the writes, and attention over the latents for decodes and short chunks.

Longer prefills stay with vLLM's common MLA code. It expands the latents to keys and values first,
which takes under a third of the arithmetic.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonBaseImpl,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from ...formats import FLOAT_DTYPES
from ..engine import Requests, log_fault
from .backend import has_kernels_for, log, other_backend
from .cells import LATENT_CELLS, SPARSE_CELLS
from .latent import LatentAttention

# With DeepSeek's sizes, expanding a request's latents saves arithmetic from 171 queries on.
MOST_ABSORBED_QUERIES = 128


@dataclass
class JitkvMLAMetadata(MLACommonMetadata):
    decodes: Requests | None = None


class JitkvMLAMetadataBuilder(MLACommonMetadataBuilder[JitkvMLAMetadata]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = MOST_ABSORBED_QUERIES

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, JitkvMLAMetadata)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> JitkvMLAMetadata:
        log_fault(log)
        step = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if step.decode is not None:
            # A graph that is captured with one query each may replay more. None has a prefill.
            is_exact = step.max_query_len == 1 or step.num_prefills > 0
            has_one_each = is_exact and step.num_decode_tokens == step.num_decodes
            starts = None if has_one_each else step.query_start_loc[: step.num_decodes + 1]
            step.decodes = Requests(step.decode.block_table, step.decode.seq_lens, starts)
        return step


class LatentImpl(MLACommonBaseImpl):
    """What the dense and the sparse back end share."""

    def __init__(self, *, sliding_window: int | None, **others: Any) -> None:
        if sliding_window is not None:
            raise NotImplementedError("jitkv does not support MLA with a sliding window")
        super().__init__(sliding_window=None, **others)
        self.supports_quant_query_input = False  # the query stays in 16 bits beside an fp8 cache
        self._attention = LatentAttention(
            self.num_heads * self.dcp_world_size,  # context parallelism gathers the ranks' heads
            self.kv_lora_rank,
            self.qk_rope_head_dim,
            SPARSE_CELLS[self.kv_cache_dtype].cache_dtype(current_platform.fp8_dtype()),
            self.scale,
            self.is_sparse,
        )
        self._has_kernels = False

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # says that the scale is 1
    ) -> None:
        if kv_cache.numel() == 0:  # vLLM measures memory, and has no cache yet
            return
        self._build_kernels(kv_c_normed.dtype, kv_cache, k_scale)
        self._attention.write(kv_c_normed, k_pe, kv_cache, slot_mapping, k_scale)

    def _build_kernels(self, dtype: torch.dtype, kv_cache: Tensor, scale: Tensor) -> None:
        if not self._has_kernels:
            self._attention.build_kernels(dtype, kv_cache, scale)
            self._has_kernels = True

    def _whole(self, query: Tensor | tuple[Tensor, Tensor]) -> Tensor:
        if isinstance(query, tuple):
            return torch.cat(query, dim=-1) if self.qk_rope_head_dim else query[0]
        return query


class JitkvMLAImpl(LatentImpl, MLACommonImpl[JitkvMLAMetadata]):
    can_return_lse_for_decode = True
    supports_dcp = True

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: JitkvMLAMetadata,
        layer: Any,
    ) -> tuple[Tensor, Tensor | None]:
        assert attn_metadata.decodes is not None
        return self._attention.attend(
            self._whole(q), kv_c_and_k_pe_cache, attn_metadata.decodes, layer._k_scale,
            self.need_to_return_lse_for_decode,
        )  # fmt: skip


class JitkvMLABackend(MLACommonBackend):
    supported_dtypes: ClassVar = list(FLOAT_DTYPES)
    supported_kv_cache_dtypes: ClassVar = list(LATENT_CELLS)

    @staticmethod
    def get_name() -> str:
        return "JITKV_MLA"

    @staticmethod
    def get_impl_cls() -> type[JitkvMLAImpl]:
        return JitkvMLAImpl

    @staticmethod
    def get_builder_cls() -> type[JitkvMLAMetadataBuilder]:
        return JitkvMLAMetadataBuilder

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability | None) -> bool:
        return has_kernels_for(capability)

    @classmethod
    def validate_configuration(cls, **options: Any) -> list[str]:
        return other_backend(cls.get_name(), options) or super().validate_configuration(**options)
