"""`paged_cache`, and what it adds to `generate`: reusing prefixes, and cheap decode steps."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from . import calls
from .batch import NEW_BATCH, Batch, WatchedCache
from .calls import Arguments
from .history import Inputs
from .hooks import attending, check_model, replaced, unwrapped
from .model_cache import ModelCache, find_cache
from .models import Description, LengthRules, cache_keyword, describe, layers_of

Forward = Callable[..., Any]


@contextmanager
def paged_cache(
    model: PreTrainedModel,
    max_tokens: int | None = None,
    dtype: torch.dtype | str | None = None,
    windows: Sequence[int | None] | None = None,
    **options: Any,
) -> Iterator[ModelCache]:
    """Yield the cache to pass to `model`. Inside the block, the model attends through jitkv.

    `dtype` is the cache's, by default the model's. `windows`, repeated over the layers, replaces
    the model's own. `max_tokens` and the other options are `PagedKVCache`'s.
    """
    model = unwrapped(model)
    layers = describe(model.config)
    check_model(model, layers)
    options |= {"dtype": model.dtype if dtype is None else dtype}
    paged = WatchedCache(
        layers_of(model.config, windows), max_tokens, device=model.device, **options
    )
    cache = ModelCache(Batch(paged, layers, LengthRules.of(model.config)), model.dtype)
    with ExitStack() as stack:
        stack.callback(cache._roll_back)
        stack.enter_context(attending(model, layers))
        stack.enter_context(replaced(model, "forward", calls.checked_forward(model, layers)))
        if hasattr(model, "generate"):
            stack.enter_context(replaced(model, "generate", _checked_generate(model, layers)))
        yield cache


def _checked_generate(model: Any, layers: Description) -> Forward:
    stock = model.generate

    def generate(*args: Any, **kwargs: Any) -> Any:
        cache = calls.own_cache(kwargs, layers)
        if cache._is_generating:  # the wrapper of another block on this model has come first
            return stock(*args, **kwargs)
        named = dict(zip(("inputs", "generation_config"), args, strict=False), **kwargs)
        generation = Generation(model, cache, named)
        if generation.chunk_size:
            kwargs["prefill_chunk_size"] = None
        with generation.installed():
            return stock(*args, **kwargs)

    return calls.in_place_of(stock, generate)


class Generation:
    """One call of `generate`. Its prompt either continues the cached batch or replaces it.

    To a prompt that replaces it, the cache looks empty, so transformers prepares what it would for
    a new cache. The first forward pass then leaves out the columns that `match` has found.
    """

    def __init__(self, model: Any, cache: ModelCache, arguments: Arguments) -> None:
        def setting(name: str) -> Any:
            configs = (arguments.get("generation_config"), model.generation_config)
            values = (getattr(config, name, None) for config in configs)
            return arguments.get(name, next((each for each in values if each is not None), None))

        _check_settings(setting)
        self._model, self._cache, self._batch = model, cache, cache._batch
        self._is_first, self._can_compile = True, False
        self._is_stock_loop = arguments.get("custom_generate") is None
        has_content = calls.brings_content(arguments)
        # transformers chunks a prompt before `match` has seen it, so it is left only those with
        # images, which cannot be cut here.
        self.chunk_size = None if has_content else setting("prefill_chunk_size")

        ids = arguments.get("input_ids") if arguments.get("inputs") is None else arguments["inputs"]
        embeddings, mask = arguments.get("inputs_embeds"), arguments.get("attention_mask")
        tokens = ids if embeddings is None else embeddings
        count = 1 if tokens is None else tokens.shape[1]
        self._prompt_columns = count if mask is None else mask.shape[-1]
        self._has_all_ids = embeddings is None and self._prompt_columns == count
        copies = max(setting("num_beams") or 1, setting("num_return_sequences") or 1)
        ids, mask = (None if x is None else x.repeat_interleave(copies, 0) for x in (ids, mask))

        cache._roll_back()
        self._batch.notice_changes()
        if mask is None or self._prompt_columns == count:
            self._replaces = has_content or ids is None or self._is_new(ids, mask)
        elif embeddings is None:  # the mask shows that the ids are only the new tokens
            self._batch.read_mask(len(mask), count, mask)
            self._replaces = False
        else:
            raise ValueError(
                f"paged_cache: inputs_embeds must be the whole prompt, whose mask has "
                f"{self._prompt_columns} columns, got {count}"
            )

    def _is_new(self, prompt: Tensor, mask: Tensor | None) -> bool:
        """Rows that ids cannot make again go on, if the prompt continues them."""
        history = self._batch.history
        if not history.content_until:
            return True
        ids, real = prompt.cpu().numpy(), None if mask is None else mask.bool().cpu().numpy()
        if history.is_continued_by(ids, real):
            return False
        if history.is_needed_by(ids, real):
            raise ValueError(
                "paged_cache: the cached text came with embeddings or images, so a prompt without "
                f"them must be all {self._batch.size} x {self._batch.columns} cached tokens and "
                f"more, got other ones; pass those inputs again, or {NEW_BATCH}"
            )
        return True

    @contextmanager
    def installed(self) -> Iterator[None]:
        model, cache = self._model, self._cache
        prepare, forward = model.prepare_inputs_for_generation, model.forward
        get_compiled_call = model.get_compiled_call

        def prepare_inputs(input_ids: Tensor, **kwargs: Any) -> Arguments:
            return self._prepare(prepare, input_ids, kwargs)

        def call(*args: Any, **arguments: Any) -> Any:
            if torch.compiler.is_compiling() or cache._is_called or args:
                return forward(*args, **arguments)
            return self._run(forward, forward, **arguments)

        def compiled_call(config: Any) -> Forward:
            return functools.partial(self._run, model, get_compiled_call(config))

        with (
            replaced(
                model, "prepare_inputs_for_generation", calls.in_place_of(prepare, prepare_inputs)
            ),
            replaced(model, "forward", calls.in_place_of(forward, call)),
            replaced(model, "get_compiled_call", compiled_call),
            replaced(cache, "_is_generating", True),
            replaced(cache, "_looks_empty", self._replaces),
        ):
            yield

    def _prepare(self, prepare: Forward, input_ids: Tensor, kwargs: Arguments) -> Arguments:
        cache = self._cache
        # For a cache that can be compiled, transformers would make masks before the pass begins.
        cache._looks_compileable = False
        try:
            arguments = prepare(input_ids, **kwargs)
            if find_cache(arguments.values()) is not None:
                return arguments
            # Phi-3 drops its cache when LongRoPE changes the frequencies, to run all tokens again.
            if not (self._has_all_ids or cache._looks_empty):
                raise ValueError(
                    "paged_cache: at this length the model runs its whole text again, so generate "
                    "must be given the ids of all of it"
                )
            cache._looks_empty = True
            arguments = prepare(input_ids, **kwargs | {"next_sequence_length": None})
            return arguments | {cache_keyword(self._model): cache}
        finally:
            cache._looks_compileable = True

    def _run(self, forward: Forward, decode: Forward, /, **arguments: Any) -> Any:
        cache, batch = self._cache, self._batch
        if find_cache(arguments.values()) is not cache:
            return forward(**arguments)
        if self._is_first or cache._looks_empty:
            return self._prefill(forward, arguments)
        size, count = calls.size_of(arguments)
        if count > 1 or batch.columns < self._prompt_columns or not self._is_stock_loop:
            return calls.call_model(self._model, cache, forward, arguments)
        positions = arguments.get("position_ids")
        inputs = Inputs(arguments["input_ids"], positions, is_opaque=False, has_content=False)
        batch.begin_decoding(size, arguments.get("attention_mask"), inputs)
        if not self._can_compile:
            return calls.run_pass(cache, forward, arguments)
        arguments.pop("attention_mask", None)  # it grows, and a graph's inputs must not
        return calls.run_pass(cache, decode, arguments)

    def _prefill(self, forward: Forward, arguments: Arguments) -> Any:
        model, cache, batch = self._model, self._cache, self._batch
        count = calls.size_of(arguments)[1]
        chunk_size = self.chunk_size if self._is_first else None
        # Logits are wanted from the prompt's last token on, and drafts may follow it.
        start, last = 0, count - 1
        if self._is_first and self._has_all_ids:
            last = min(last, self._prompt_columns - 1)
        if cache._looks_empty:
            batch.retire()
            cache._looks_empty = False
            inputs = calls.read_inputs(model, arguments)
            if not inputs.is_opaque:
                wants_all = arguments.get("output_hidden_states")
                start = batch.resume(
                    arguments.get("attention_mask"), inputs, 0 if wants_all else last
                )
        elif self._has_all_ids and count >= self._prompt_columns:
            start = batch.columns  # assisted decoding feeds the cached columns again
        self._is_first = cache._length_was_read = False

        starts = range(start, last + 1, chunk_size or count)
        for first, stop in zip(starts, [*starts[1:], count], strict=True):
            chunk = arguments if stop - first == count else calls.cut(arguments, first, stop)
            outputs = calls.call_model(model, cache, forward, chunk)
        # A model that asks for the cache's length would need a graph for each length.
        self._can_compile = "position_ids" in arguments and not cache._length_was_read
        return outputs


def _check_settings(setting: Callable[[str], Any]) -> None:
    if setting("use_cache") is False:
        raise ValueError(
            "paged_cache: generate needs use_cache=True, got False (which may be the model's own "
            "default)"
        )
    for name, neutral in (("guidance_scale", 1), ("assistant_early_exit", None)):
        if setting(name) not in (None, neutral):
            raise ValueError(
                f"paged_cache: {name} runs the model a second time with another cache, which is "
                f"not possible inside the block, got {name}={setting(name)!r}"
            )
