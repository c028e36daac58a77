"""Runs a stock model on named sequences, each with its own number of new tokens."""

import itertools
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from jitkv.cache import AttentionLayer, PagedKVCache, RecurrentLayer
from jitkv.cache.drafts import Indices
from jitkv.cache.prefixes import TokenIds, token_array

from .calls import run_pass
from .forward_pass import ForwardPass, Run
from .hooks import attending, check_model, unwrapped
from .model_cache import PassCache
from .models import Description, LengthRules, cache_keyword, describe, layers_of, takes


class _Offsets(Tensor):
    """Stands for the cache's length: added to `arange(rows)`, it gives each row's position."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ == "add" and all(isinstance(each, Tensor) for each in args):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args)
        raise ValueError(
            "ragged_steps: the model must take its positions from position_ids, but it uses the "
            f"cache's length ({function.__name__}), and each sequence has its own"
        )


class _RaggedCache(PassCache):
    def get_seq_length(self, layer_idx: int = 0) -> Any:
        assert self._pass.step is not None
        positions = self._pass.step.positions
        offsets = positions - torch.arange(len(positions), device=positions.device)
        return offsets.as_subclass(_Offsets)


class RaggedStep:
    """What `ragged_steps` yields. Call it for each step."""

    def __init__(self, model: PreTrainedModel, cache: PagedKVCache, layers: Description) -> None:
        self._model, self._paged = model, cache
        self._cache = _RaggedCache(ForwardPass(cache, layers))
        self._arguments = {
            cache_keyword(model): self._cache,
            "use_cache": True,
            "return_dict": True,
        }
        self._selects_logits = takes(model, "logits_to_keep")
        self._is_recurrent = any(isinstance(layer, RecurrentLayer) for layer in layers)
        self._longest = LengthRules.of(model.config).longest_with_fixed_rope
        self._vocabulary = model.config.get_text_config().vocab_size
        self._is_in_block = True

    @torch.no_grad()
    def __call__(
        self,
        tokens: Mapping[Any, TokenIds],
        parents: Mapping[Any, Indices] | None = None,
        all_logits: bool = False,
    ) -> Tensor:
        """Append `tokens[name]`, integers `[new tokens]`, to each sequence; a new name starts one.

        Returns the logits after each sequence's last token, `[sequences, vocabulary]`, in the order
        of `tokens`. With `all_logits` they are those after every new token, `[new tokens of all,
        vocabulary]`. `parents` is `begin_step`'s, and makes trees of drafts.
        """
        paged, forward_pass = self._paged, self._cache._pass
        before = {name: paged.length(name) for name in tokens if name in paged}
        ids, counts = self._read(tokens, before)
        step = paged.begin_step(counts, parents=parents)
        forward_pass.open(step, 1, len(ids))
        forward_pass.runs = _runs([*counts.values()]) if self._is_recurrent else None
        try:
            # Some models change their positions in place.
            inputs = {"input_ids": ids[None], "position_ids": step.positions[None].clone()}
            kept: Any = slice(None) if all_logits else step.starts[1:].long() - 1
            if self._selects_logits and not all_logits:
                inputs["logits_to_keep"], kept = kept, slice(None)
            return run_pass(self._cache, self._model, inputs | self._arguments).logits[0, kept]
        except BaseException:
            for name in counts:
                if name in before and not self._is_recurrent:
                    paged.truncate(name, before[name])
                else:
                    paged.free(name)
            raise

    def _read(
        self, tokens: Mapping[Any, TokenIds], before: Mapping[Hashable, int]
    ) -> tuple[Tensor, dict[Hashable, int]]:
        """All ids on the device, and how many each sequence has."""
        if not self._is_in_block:
            raise ValueError("ragged_steps: a step works only inside its `with` block")
        if not tokens:
            raise ValueError("ragged_steps: tokens must name at least one sequence, got none")
        most = self._paged.max_length + 1
        arrays = {name: token_array("ragged_steps", ids, most) for name, ids in tokens.items()}
        ids = np.concatenate([*arrays.values()])
        if len(bad := ids[(ids < 0) | (ids >= self._vocabulary)]):
            raise ValueError(
                f"ragged_steps: token ids must be from 0 to {self._vocabulary - 1}, got {bad[0]}"
            )
        counts = {name: len(each) for name, each in arrays.items()}
        for name, count in counts.items():
            if self._longest and before.get(name, 0) + count > self._longest:
                raise ValueError(
                    f"ragged_steps: sequence {name!r} would pass {self._longest} tokens, where the "
                    "model changes the rotary frequencies of every sequence in the step"
                )
        return torch.from_numpy(ids).to(self._paged.device), counts


def _runs(counts: list[int]) -> list[Run]:
    runs, sequence, row = [], 0, 0
    for count, equal in itertools.groupby(counts):
        size = len([*equal])
        runs.append(Run(slice(sequence, sequence + size), slice(row, row + size * count)))
        sequence, row = sequence + size, row + size * count
    return runs


@contextmanager
def ragged_steps(model: PreTrainedModel, cache: PagedKVCache) -> Iterator[RaggedStep]:
    """Yield a function that runs one step of `model` on sequences of `cache`.

    The cache must have the layers of `layers_of(model.config)`, with any windows.
    """
    model = unwrapped(model)
    layers = describe(model.config)
    check_model(model, layers)
    if not takes(model, "position_ids") or model.get_output_embeddings() is None:
        raise ValueError(
            "ragged_steps: the model must take position_ids and return logits, which "
            f"{type(model).__name__} does not"
        )
    if not isinstance(cache, PagedKVCache):
        raise ValueError(f"ragged_steps: cache must be a PagedKVCache, got {type(cache).__name__}")
    windows = [getattr(layer, "window", None) for layer in cache.layers]
    has_windows = any(isinstance(layer, AttentionLayer) for layer in layers)
    expected = layers_of(model.config, windows if has_windows else None)
    if list(cache.layers) != expected or cache.device != model.device:
        raise ValueError(
            f"ragged_steps: the cache must have the layers of layers_of(model.config), on "
            f"{model.device}, got {len(cache.layers)} on {cache.device}, "
            f"the first {cache.layers[0]}"
        )
    run_step = RaggedStep(model, cache, layers)
    with attending(model, layers):
        try:
            yield run_step
        finally:
            run_step._is_in_block = False
