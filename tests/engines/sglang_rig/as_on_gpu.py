"""The back end "jitkv_as_on_gpu": jitkv's, called as SGLang calls it on a GPU.

Decodes and verifications are padded, and read the tensors of one stand-in for a CUDA graph. Tree
masks come in the GPU's form.
"""

import contextlib
import copy
import importlib
from types import SimpleNamespace

import torch

_GRAPH_REQUESTS = 5
_PATCHES = contextlib.ExitStack()  # for the life of the process


def register():
    from sglang.srt.arg_groups.choices import add_attention_backend_choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    add_attention_backend_choices(["jitkv_as_on_gpu"])
    register_attention_backend("jitkv_as_on_gpu")(_make)
    _make_fp8_pools_as_on_a_gpu()


def _make_fp8_pools_as_on_a_gpu():
    """On a CPU, SGLang has another kind of fp8 pool, for its AMX back end alone."""
    from sglang.srt.mem_cache import kv_cache_configurator

    platform = copy.copy(kv_cache_configurator.current_platform)
    platform.is_cpu = lambda: False
    kv_cache_configurator.current_platform = platform


def _speculate_with_triton():
    """SGLang's CPU kernels are absent, but it has Triton ones for other chips to interpret."""
    for module, flags in {
        "kernels.ops.speculative.cache_locs": {"_is_cpu": False, "_is_xpu": True},
        "kernels.ops.speculative.eagle": {"_is_cpu": False},
        "kernels.ops.speculative.spec_tree": {"_is_cpu": False, "_is_xpu": True},
        "kernels.ops.speculative.reconstruct_tree": {"_is_xpu": True},
        "srt.mem_cache.allocation": {"_is_cpu": False},
        "srt.speculative.ngram_worker": {"_is_cpu": False},
        "srt.speculative.eagle_utils": {"default_tree_mask_mode": _full_mask},
    }.items():
        vars(importlib.import_module(f"sglang.{module}")).update(flags)


def _full_mask():
    from sglang.kernels.ops.speculative.spec_tree import TreeMaskMode

    return TreeMaskMode.FULL_MASK


def _padded(rows, count, value=0):
    return torch.cat([rows, rows.new_full((count - len(rows), *rows.shape[1:]), value)])


def _make(runner):
    if not runner.spec_algorithm.is_none():
        _speculate_with_triton()
    from jitkv.integrations.sglang import JitkvBackend
    from tests.engines.kernels import fresh_prefixes

    batches = _PATCHES.enter_context(fresh_prefixes(least=_GRAPH_REQUESTS))

    tokens = _GRAPH_REQUESTS * runner.decode_num_tokens_per_req()

    class Replaying(JitkvBackend):
        captured = None

        def init_forward_metadata(self, batch):
            if not batch.forward_mode.is_cuda_graph():
                return super().init_forward_metadata(batch)
            view, fill = copy.copy(batch), self.get_cuda_graph_seq_len_fill_value()
            view.input_ids = _padded(batch.input_ids, tokens)
            if self.captured is None:
                self.init_cuda_graph_state(_GRAPH_REQUESTS, tokens)
                view.req_pool_indices = torch.zeros(_GRAPH_REQUESTS, dtype=torch.int64)
                view.seq_lens = view.seq_lens_cpu = view.req_pool_indices + fill
                self.init_forward_metadata_out_graph(view, in_capture=True)
                self.captured = self.forward_metadata
            view.req_pool_indices = _padded(batch.req_pool_indices, _GRAPH_REQUESTS)
            view.seq_lens = view.seq_lens_cpu = _padded(batch.seq_lens, _GRAPH_REQUESTS, fill)
            self.init_forward_metadata_out_graph(view)
            self.forward_metadata = self.captured

        def forward(self, q, k, v, layer, batch, *args, **kwargs):
            if not batch.forward_mode.is_cuda_graph():
                return super().forward(q, k, v, layer, batch, *args, **kwargs)
            slots = _padded(batch.out_cache_loc, tokens)
            static = SimpleNamespace(forward_mode=batch.forward_mode, out_cache_loc=slots)
            rows = (_padded(one, tokens) for one in (q, k, v))
            out = super().forward(*rows, layer, static, *args, **kwargs)
            is_full = (layer.sliding_window_size or -1) < 0
            assert batches or not (is_full and batch.forward_mode.is_decode())
            return out[: len(q)]

    return Replaying(runner)
