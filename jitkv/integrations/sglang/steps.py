"""Makes a step's page tables, lengths and tree from SGLang's batch."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from sglang.kernels.ops.speculative.spec_tree import TreeMaskMode
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.eagle_utils import default_tree_mask_mode
from torch import Tensor

from ..engine import Requests
from .translate import first_slots, tree_bits


@dataclass
class Step:
    """A model with window layers may keep those in a second pool, which has slots of its own."""

    requests: Requests
    window_requests: Requests | None = None
    window_slots: Tensor | None = None


def verifies_trees(runner: Any) -> bool:
    algorithm = runner.spec_algorithm
    if algorithm.is_none():
        return False
    return algorithm.is_ngram() or (get_spec().speculative_eagle_topk or 1) > 1


class StepMaker:
    def __init__(self, runner: Any) -> None:
        self._runner, self._page_size = runner, runner.page_size
        router = runner.token_to_kv_pool.layer_router
        self.has_window_pool = router.routes_to(IdSpaceKind.SLIDING_WINDOW)
        self.has_trees = verifies_trees(runner)
        self.req_to_token = runner.req_to_token_pool.req_to_token

    def make(self, batch: Any) -> Step:
        """In new tensors, with tables as wide as the longest request."""
        mode, lengths, drafts = batch.forward_mode, batch.seq_lens, 0
        starts = tree = None
        if mode.is_target_verify():
            if batch.ragged_verify_layout is not None:
                raise NotImplementedError("jitkv cannot verify drafts of differing lengths")
            drafts = self._drafts(batch.spec_info)
            starts = torch.arange(0, (len(lengths) + 1) * drafts, drafts, device=lengths.device)
            tree = self.tree(batch.spec_info, lengths) if self.has_trees else None
            lengths = lengths + drafts  # here alone, SGLang leaves the new tokens out
        elif mode in (ForwardMode.EXTEND, ForwardMode.MIXED):
            starts = torch.nn.functional.pad(batch.extend_seq_lens.cumsum(0), (1, 0))
        elif not mode.is_decode():
            raise NotImplementedError(f"jitkv cannot run a step of the kind {mode.name}")

        longest = self.req_to_token.shape[1]
        if batch.seq_lens_cpu is not None:
            longest = int(batch.seq_lens_cpu.max()) + drafts
        slots = first_slots(self.req_to_token, batch.req_pool_indices, longest, self._page_size)
        has_prefill = starts is not None and not drafts
        requests = Requests(self._pages(slots), lengths, starts, has_prefill, tree=tree)
        if not self.has_window_pool:
            return Step(requests)
        window_table = self._pages(self._in_window_pool(slots))
        window_slots = self._in_window_pool(batch.out_cache_loc)
        return Step(requests, replace(requests, page_table=window_table), window_slots)

    def tree(self, spec_info: Any, old_lengths: Tensor) -> Tensor:
        has_old_keys = default_tree_mask_mode() == TreeMaskMode.FULL_MASK
        return tree_bits(spec_info.custom_mask, old_lengths, self._drafts(spec_info), has_old_keys)

    def _drafts(self, spec_info: Any) -> int:
        stated = 0 if spec_info is None else spec_info.num_tokens_per_req
        return stated if stated > 0 else self._runner.decode_num_tokens_per_req()

    def _pages(self, slots: Tensor) -> Tensor:
        return slots if self._page_size == 1 else slots // self._page_size

    def _in_window_pool(self, slots: Tensor) -> Tensor:
        return self._runner.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots)


class GraphBuffers:
    """The tensors that CUDA graphs read. Each step is copied into their front."""

    def __init__(self, maker: StepMaker, page_size: int, requests: int, tokens: int) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return maker.req_to_token.new_zeros(shape, dtype=dtype)

        columns = -(-maker.req_to_token.shape[1] // page_size)
        self._table = zeros(requests, columns)
        self._window_table = zeros(requests if maker.has_window_pool else 0, columns)
        self._lengths, self._starts = zeros(requests), zeros(requests + 1)
        self._tree, self._window_slots = zeros(2, tokens, dtype=torch.int64)

    def hold(self, step: Step, tokens: int) -> Step:
        """The same step in these buffers, for a graph of `tokens` rows."""
        new = step.requests
        held = Requests(
            _held_table(self._table, new.page_table),
            _held(self._lengths, new.seq_lens),
            None if new.query_starts is None else _held(self._starts, new.query_starts),
            tree=None if new.tree is None else _held(self._tree, new.tree),
        )
        if step.window_requests is None or step.window_slots is None:
            return Step(held)
        table = _held_table(self._window_table, step.window_requests.page_table)
        slots = self._window_slots[:tokens].zero_()  # the batch's own slots come without padding
        _held(slots, step.window_slots[:tokens])
        return Step(held, replace(held, page_table=table), slots)


def _held(buffer: Tensor, values: Tensor) -> Tensor:
    return buffer[: len(values)].copy_(values)


def _held_table(buffer: Tensor, table: Tensor) -> Tensor:
    """At its full width, for the longer requests of later replays. Stale columns are never read."""
    buffer[: len(table), : table.shape[1]] = table
    return buffer[: len(table)]
