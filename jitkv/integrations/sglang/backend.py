"""The back end: decode, extend and the verification of drafts."""

import logging
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.runtime_context import get_memory
from torch import Tensor

from ..engine import PagedAttention, PrefixFinder, Shape, log_fault
from .refusals import check_supported
from .steps import GraphBuffers, Step, StepMaker
from .translate import pages_of

_log = logging.getLogger("sglang.jitkv")


class JitkvBackend(AttentionBackend):
    # The host decides how much of a table to copy, so no graph may record that copy.
    requires_eager_metadata = True

    def __init__(self, runner: Any) -> None:
        super().__init__()
        layers = [one for one in runner.model.modules() if isinstance(one, RadixAttention)]
        check_supported(runner, layers)
        # SGLang's models and wrappers read these three.
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        self.runner_ids = runner.runner_ids
        self.forward_metadata: Step | None = None
        self._dtype, self._page_size = runner.dtype, runner.page_size
        self._steps = StepMaker(runner)
        device, can_share = self._steps.req_to_token.device, not get_memory().disable_radix_cache
        self._prefixes = PrefixFinder(self._page_size, device, can_share)
        self._layers: dict[RadixAttention, tuple[PagedAttention, bool]] = {}
        stored = set(self.kv_layers.layer_ids())
        for layer in layers:
            if layer.layer_id in stored:
                self._prepare(layer)

    def _prepare(self, layer: RadixAttention) -> tuple[PagedAttention, bool]:
        """The layer over its buffers, and whether those are in the window pool."""
        key, value = self.kv_layers.layer(layer.layer_id).kv()
        pages = pages_of(key, value, self._page_size, layer.k_scale, layer.v_scale)
        heads, sizes = layer.tp_k_head_num, (layer.qk_head_dim, layer.v_head_dim)
        shape = Shape(self._dtype, layer.tp_q_head_num, heads, *sizes)
        before = layer.sliding_window_size  # counts the keys before the query
        window = None if before is None or before < 0 else before + 1
        attention = PagedAttention(shape, pages, layer.scaling, window, layer.logit_cap)
        attention.build_kernels()
        in_window_pool = self.kv_layers.plays(layer.layer_id, IdSpaceKind.SLIDING_WINDOW)
        return self._layers.setdefault(layer, (attention, in_window_pool))

    def init_forward_metadata(self, forward_batch: Any) -> None:
        log_fault(_log)
        is_idle = forward_batch.forward_mode.is_idle()
        self.forward_metadata = None if is_idle else self._steps.make(forward_batch)
        if self.forward_metadata:
            self._prefixes.update(self.forward_metadata.requests)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._buffers = GraphBuffers(self._steps, self._page_size, max_bs, max_num_tokens)

    def init_prefill_cuda_graph_state(self, *, max_num_tokens: int, max_req_slots: int) -> None:
        raise NotImplementedError(
            "jitkv runs prefill in SGLang's breakable graphs, not in full ones"
        )

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        log_fault(_log)
        step = self._steps.make(forward_batch)
        self.forward_metadata = self._buffers.hold(step, len(forward_batch.input_ids))
        self._prefixes.update(self.forward_metadata.requests)

    def update_verify_buffers_to_fill_after_draft(
        self, spec_info: Any, cuda_graph_bs: int | None
    ) -> None:
        """With overlapped planning, the step was made before its drafts were."""
        requests = self.forward_metadata and self.forward_metadata.requests
        if requests and requests.tree is not None:
            drafts = len(requests.tree) // len(requests.seq_lens)
            requests.tree.copy_(self._steps.tree(spec_info, requests.seq_lens - drafts))

    @torch.compiler.disable  # torch.compile cannot write into views of SGLang's buffers
    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: RadixAttention,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: object,
    ) -> Tensor:
        for name, value in others.items():
            if value is not None and value is not False:
                raise NotImplementedError(f"jitkv does not support the attention option {name}")
        attention, in_window_pool = self._layers.get(layer) or self._prepare(layer)
        step, shape = self.forward_metadata, attention.shape
        assert step is not None
        requests, slots = step.requests, forward_batch.out_cache_loc
        if in_window_pool:
            assert step.window_requests is not None
            requests, slots = step.window_requests, step.window_slots
        self.kv_layers.read(layer.layer_id)  # waits for pages that are coming from the host
        if save_kv_cache and k is not None and v is not None:
            attention.write(k, v, slots if len(slots) <= len(k) else slots[: len(k)])
        query = q.reshape(-1, shape.query_heads, shape.key_size)
        # A prefill graph has set a buffer aside for the result.
        if (out := getattr(forward_batch, "_attn_output", None)) is None:
            out = q.new_empty((query.shape[0], shape.query_heads * shape.value_size))
        attention.attend(out.view(-1, shape.query_heads, shape.value_size), query, requests, sinks)
        return out

    forward_decode = forward_extend
