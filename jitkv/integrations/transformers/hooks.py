"""Puts jitkv's mask and attention functions into a model, and takes them out again."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

from jitkv.cache import PagedKVCache

from .model_cache import ModelCache, PagedLayer, QueryOffset
from .models import cache_keyword, check_model, latent_modules, layers_of

_NAME = "jitkv"
_PREPARE_INPUTS = "prepare_inputs_for_generation"
_NO_CACHE = "paged_cache: inside the block, every call of the model must be given the cache"


@torch.compiler.disable
def _begin_forward(
    batch_size: int,
    q_length: int,
    q_offset: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None,
    device: torch.device,
    config: PreTrainedConfig,
    **_: Any,
) -> Tensor:
    """The mask function. `generate` calls it outside the compiled graph: the step starts here."""
    if not isinstance(q_offset, QueryOffset):
        raise ValueError(_NO_CACHE)
    cached, layers = len(q_offset.batch.cache.layers), config.get_text_config().num_hidden_layers
    if cached != layers:  # only its last layer ends a pass
        raise ValueError(
            f"paged_cache: the cache must have the model's {layers} layers, got {cached}"
        )
    if q_length > 1:
        rows = torch.arange(batch_size, device=device)[:, None]
        queries = torch.arange(q_offset, q_offset + q_length - 1, device=device)
        if mask_function(rows, 0, queries, queries + 1).any():
            raise ValueError("paged_cache: the mask must be causal, which that of images is not")
    q_offset.batch.begin(batch_size, q_length, attention_mask)
    # Models take any 4-D mask as finished, and do not ask again.
    return torch.empty(0, 0, 0, 0, device=device)


def _attend(
    module: Any,
    query: Tensor,
    layer: PagedLayer,
    _value: Any,
    _mask: Tensor,
    scaling: float,
    dropout: float = 0.0,
    softcap: float | None = None,
    output_attentions: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    if not isinstance(layer, PagedLayer):
        raise ValueError(_NO_CACHE)
    if dropout or output_attentions:
        raise ValueError("paged_cache: attention takes no dropout and returns no weights")
    batch = layer.batch
    assert batch.step is not None
    rows = batch.to_rows(query.detach())
    if hasattr(module, "kv_b_proj"):
        # Fold the keys' up-projection into the query, and apply the values' to the result.
        split = module.qk_nope_head_dim
        up = module.kv_b_proj.weight.detach().unflatten(0, (module.num_heads, -1))
        absorbed = torch.einsum("thd,hdl->thl", rows[..., :split], up[:, :split])
        rows = torch.cat([absorbed, rows[..., split:]], -1)
        latents = batch.cache.attend(batch.step, layer.index, rows, scaling)
        out = torch.einsum("thl,hdl->thd", latents, up[:, split:])
    else:
        out = batch.cache.attend(batch.step, layer.index, rows, scaling, softcap)
    return batch.to_rectangle(out, query.shape[0], query.shape[2]), None


def _keep_latents(latent: PagedLayer, rotary: PagedLayer) -> tuple[PagedLayer, PagedLayer]:
    return latent, rotary


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _begin_forward)


def _compile_only_decoding(model: PreTrainedModel) -> Callable[..., Callable[..., Any]]:
    """`generate` would also compile the chunks of a prefill, once for each of their shapes."""
    get_compiled_call, keyword = model.get_compiled_call, cache_keyword(model)

    def replacement(compile_config: Any) -> Callable[..., Any]:
        compiled = get_compiled_call(compile_config)

        def call(**inputs: Any) -> Any:
            cache = inputs.get(keyword)
            decoding = isinstance(cache, ModelCache) and cache._batch.decoding
            return (compiled if decoding else model)(**inputs)

        return call

    return replacement


def _refuse_repeats(input_ids: Tensor, inputs: dict[str, Any], columns: int) -> None:
    """`generate` has ways to feed cached tokens again, and they would pass for new ones."""
    if inputs.get("use_cache") is False:
        raise ValueError(
            "paged_cache: generate needs use_cache=True, got False (which may be the model's own "
            "default)"
        )
    if not columns or not inputs.get("is_first_iteration"):
        return
    # What is left of the prompt without the cached columns. A chunk shows it in its positions.
    left, positions = inputs.get("next_sequence_length"), inputs.get("position_ids")
    if (left is not None and left < 1) or (positions is not None and not positions.numel()):
        raise ValueError(
            f"paged_cache: the prompt must be longer than the {columns} columns cached; "
            "reset() starts a new batch"
        )
    uncut = left is None and positions is not None and positions.shape == input_ids.shape
    if uncut and inputs.get("attention_mask") is None and not inputs["position_ids"][:, 0].any():
        raise ValueError(
            f"paged_cache: assisted decoding would feed the {columns} cached columns again; "
            "reset() starts a new batch"
        )


def _checked_inputs(model: PreTrainedModel) -> Callable[..., Any]:
    prepare_inputs, keyword = getattr(model, _PREPARE_INPUTS), cache_keyword(model)

    @functools.wraps(prepare_inputs)  # `generate` reads its signature
    def replacement(input_ids: Tensor, *args: Any, **inputs: Any) -> Any:
        if isinstance(cache := inputs.get(keyword), ModelCache):
            _refuse_repeats(input_ids, inputs, cache.get_seq_length())
        return prepare_inputs(input_ids, *args, **inputs)

    return replacement


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name)
        attributes.update(before)


@contextmanager
def paged_cache(
    model: PreTrainedModel,
    max_tokens: int,
    dtype: torch.dtype | str | None = None,
    windows: Sequence[int | None] | None = None,
    **options: Any,
) -> Iterator[ModelCache]:
    """Yield the cache to pass to `model`. Inside the block, the model attends through jitkv.

    `dtype` is the cache's, by default the model's. `windows`, repeated over the layers, replaces
    the model's own. The other options are `PagedKVCache`'s.
    """
    layers = layers_of(model.config, windows)
    check_model(model)
    config = model.config.get_text_config()
    dtype = model.dtype if dtype is None else dtype
    paged = PagedKVCache(layers, max_tokens, dtype=dtype, device=model.device, **options)
    cache = ModelCache(paged, model.dtype)
    with ExitStack() as stack:
        stack.callback(cache._batch.remove_columns, 0)  # those of a pass that failed
        stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        config._attn_implementation = _NAME
        stack.enter_context(_replaced(model, "get_compiled_call", _compile_only_decoding(model)))
        if hasattr(model, _PREPARE_INPUTS):
            stack.enter_context(_replaced(model, _PREPARE_INPUTS, _checked_inputs(model)))
        for module in latent_modules(model):
            stack.enter_context(_replaced(module, "expand_kv", _keep_latents))
        yield cache
