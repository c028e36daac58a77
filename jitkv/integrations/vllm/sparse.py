"""The back end JITKV_MLA_SPARSE: attention over the latents that a model's indexer has chosen.

The indexer's logits and top-k stay vLLM's. So does the prefill of a prompt so short that every
token is chosen, which vLLM's common code runs as dense attention.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view
from vllm.v1.kv_cache_interface import AttentionSpec

from ...formats import FLOAT_DTYPES
from ..engine import log_fault
from .backend import has_kernels_for, log, other_backend
from .cells import SPARSE_CELLS
from .mla import MOST_ABSORBED_QUERIES, LatentImpl


class JitkvSparseMetadataBuilder(SparseMLACommonMetadataBuilder[SparseMLACommonMetadata]):
    metadata_cls = SparseMLACommonMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(MOST_ABSORBED_QUERIES, supports_spec_as_decode=True)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> SparseMLACommonMetadata:
        log_fault(log)
        return super().build(common_prefix_len, common_attn_metadata, fast_build)


class JitkvSparseImpl(LatentImpl, SparseMLACommonImpl[SparseMLACommonMetadata]):
    supports_dcp = False
    group_conversion_decode_only = True  # a side stream pays only where layers share an indexer

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if self.kv_cache_dtype == "fp8_ds_mla":  # vLLM's own reader of such rows has limits
            can_gather = current_platform.is_cuda() and self.qk_rope_head_dim > 0
            self.supports_dense_mha_prefill = can_gather

    def _forward_mqa_kernel(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_cache: Tensor,
        topk_indices: Tensor,
        valid_counts: Tensor,
        *,
        layer: Any,
        block_size: int,
        is_decode: bool,
    ) -> tuple[Tensor, None]:
        query, (rows, _) = self._whole(q), flat_kv_row_view(kv_cache, block_size)
        # On a GPU these models write the cache themselves, so this may be the first call.
        self._build_kernels(query.dtype, kv_cache, layer._k_scale)
        out = self._attention.attend_sparse(query, rows, topk_indices, valid_counts, layer._k_scale)
        return out, None


class JitkvSparseBackend(AttentionBackend):
    supported_dtypes: ClassVar = list(FLOAT_DTYPES)
    supported_kv_cache_dtypes: ClassVar = list(SPARSE_CELLS)

    @staticmethod
    def get_name() -> str:
        return "JITKV_MLA_SPARSE"

    @staticmethod
    def get_impl_cls() -> type[JitkvSparseImpl]:
        return JitkvSparseImpl

    @staticmethod
    def get_builder_cls() -> type[JitkvSparseMetadataBuilder]:
        return JitkvSparseMetadataBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        return align_blocks_to_rows(spec)

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability | None) -> bool:
        return has_kernels_for(capability)

    @classmethod
    def validate_configuration(cls, **options: Any) -> list[str]:
        return other_backend(cls.get_name(), options) or super().validate_configuration(**options)
