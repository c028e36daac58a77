"""An MLA layer's calls of the ops. It imports no engine."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..engine import Requests, build_once, sample_slots, sample_steps

_write = torch.ops.jitkv.write.default
_decode_mla = torch.ops.jitkv.decode_mla_into.default
_decode_mla_sparse = torch.ops.jitkv.decode_mla_sparse.default

_SAMPLE_CHOSEN = 2048


@dataclass(frozen=True)
class LatentAttention:
    """Its `cache` is [pages, page size, latent and rotary part]. Plain fp8 has one `scale`."""

    query_heads: int
    latent_size: int
    rotary_size: int
    cache_dtype: str | None
    softmax_scale: float = 1.0
    is_sparse: bool = False

    def _used(self, scale: Tensor) -> Tensor | None:
        return None if self.cache_dtype in (None, "fp8_ds_mla") else scale

    def write(
        self, latent: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor, scale: Tensor
    ) -> None:
        scaled = self._used(scale)
        _write(
            latent, rotary, cache, None, slots, "BN(2D)", 0, self.cache_dtype, scaled,
            scaled if self.rotary_size else None,
        )  # fmt: skip

    def attend(
        self, query: Tensor, cache: Tensor, requests: Requests, scale: Tensor, with_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        tokens, heads, _ = query.shape
        out = query.new_empty((tokens, heads, self.latent_size))
        lse = query.new_empty((tokens, heads), dtype=torch.float32) if with_lse else None
        _decode_mla(
            out, lse, query, cache, requests.page_table, requests.seq_lens, self.softmax_scale,
            self.latent_size, "BND", 0, self.cache_dtype, 1, 0,
            self._used(scale), requests.query_starts,
        )  # fmt: skip
        return out, lse

    def attend_sparse(
        self, query: Tensor, rows: Tensor, indices: Tensor, counts: Tensor, scale: Tensor
    ) -> Tensor:
        """`rows` is the cache as [rows, size], with any other layers' pages between its own."""
        return _decode_mla_sparse(
            query, rows, indices, self.softmax_scale, self.latent_size, "BD", 0, self.cache_dtype,
            self._used(scale), counts,
        )  # fmt: skip

    def sample_calls(self, dtype: torch.dtype, cache: Tensor, scale: Tensor) -> None:
        """One call of each kind that serving makes, for ops/recording.py."""
        slots, sizes = sample_slots(cache.device), [self.latent_size, self.rotary_size]
        latent, rotary = cache.new_empty(len(slots), sum(sizes), dtype=dtype).split(sizes, dim=1)
        self.write(latent, rotary, cache, slots, scale)
        for tokens, requests in sample_steps(cache.device):
            query = cache.new_empty(tokens, self.query_heads, sum(sizes), dtype=dtype)
            if self.is_sparse:
                indices = slots.new_empty(tokens, _SAMPLE_CHOSEN)
                self.attend_sparse(query, cache[0], indices, indices[:, 0], scale)
            else:
                self.attend(query, cache, requests, scale, with_lse=False)

    def build_kernels(self, dtype: torch.dtype, cache: Tensor, scale: Tensor) -> None:
        key = self, dtype, cache.dtype, cache.shape, cache.stride()
        build_once(key, lambda: self.sample_calls(dtype, cache, scale), cache.device)
