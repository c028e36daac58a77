"""One call of a model with its cache: what the arguments say of the tokens, and running it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .attention import NO_CACHE
from .history import Inputs
from .model_cache import ModelCache, PassCache, find_cache
from .models import Description

Arguments = dict[str, Any]

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
_PER_TOKEN = ("input_ids", "position_ids", *_TOKEN_TYPES)
# Tensors that `Inputs` and the mask account for, or that leave the keys alone.
_ACCOUNTED = ("input_ids", "attention_mask", "position_ids", "labels", "logits_to_keep")


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = [*value.values()]
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def brings_content(arguments: Arguments) -> bool:
    """Whether there are embeddings, images or the like, and not only facts about them."""
    tensors = _tensors([value for name, value in arguments.items() if name not in _ACCOUNTED])
    return any(tensor.is_floating_point() and tensor.dim() > 1 for tensor in tensors)


def read_inputs(model: PreTrainedModel, arguments: Arguments) -> Inputs:
    others = {name: value for name, value in arguments.items() if name not in _ACCOUNTED}
    if model.config.get_text_config() is not model.config:  # these mark images, so zeros are text
        for name in _TOKEN_TYPES:
            if (types := others.get(name)) is not None and not types.any():
                del others[name]
    ids, positions = (arguments.get(name) for name in ("input_ids", "position_ids"))
    ids, positions = (None if each is None else each.clone() for each in (ids, positions))
    has_content = ids is None or brings_content(others)
    return Inputs(ids, positions, has_content or bool(_tensors(others)), has_content)


def size_of(arguments: Arguments) -> tuple[int, int]:
    """The rows and the new columns."""
    ids = arguments.get("input_ids")
    tokens = arguments.get("inputs_embeds") if ids is None else ids
    if tokens is None or tokens.dim() != (3 if ids is None else 2):
        raise ValueError(
            "paged_cache: the model must be given input_ids [batch, columns] or inputs_embeds "
            f"[batch, columns, hidden size], got {None if tokens is None else list(tokens.shape)}"
        )
    return tokens.shape[0], tokens.shape[1]


def cut(arguments: Arguments, start: int, stop: int) -> Arguments:
    """The arguments for some of the new columns. All of their tensors end at the last column."""
    count, arguments = size_of(arguments)[1], dict(arguments)
    for name in ("attention_mask", *_PER_TOKEN):
        if (tensor := arguments.get(name)) is not None:
            offset = tensor.shape[-1] - count
            first = 0 if name == "attention_mask" else offset + start
            arguments[name] = tensor[..., first : offset + stop].contiguous()
    return arguments


def run_pass(cache: PassCache, forward: Callable[..., Any], arguments: Arguments) -> Any:
    """Call the model for the pass that is open."""
    cache._is_called = True
    try:
        outputs = forward(**arguments)
        cache._pass.check_finished()
    finally:
        cache._is_called = False
        cache._roll_back()
    return outputs


def own_cache(arguments: Arguments, layers: Description) -> ModelCache:
    cache = find_cache(arguments.values())
    if not isinstance(cache, ModelCache):
        raise ValueError(NO_CACHE)
    if cache._pass.layers != layers:
        raise ValueError(
            f"paged_cache: the cache must have the model's {len(layers)} layers, got "
            f"{len(cache._pass.layers)} of another model"
        )
    return cache


def call_model(
    model: PreTrainedModel, cache: ModelCache, forward: Callable[..., Any], arguments: Arguments
) -> Any:
    mask = arguments.get("attention_mask")
    if mask is None or (isinstance(mask, Tensor) and mask.dim() == 2):
        cache._batch.begin(*size_of(arguments), mask, read_inputs(model, arguments))
    elif not cache._pass.is_open:  # or the mask function has made this mask, and begun the pass
        raise ValueError("paged_cache: the model must be given a 2-D attention mask or none")
    return run_pass(cache, forward, arguments)


def checked_forward(model: PreTrainedModel, layers: Description) -> Callable[..., Any]:
    """A `forward` that begins the pass, outside any graph, and notes its tokens."""
    forward = model.forward
    names = [*inspect.signature(type(model).forward).parameters][1:]

    def replacement(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        arguments = dict(zip(names, args, strict=False), **kwargs)
        if (cache := find_cache(arguments.values())) is not None and cache._is_called:
            return forward(*args, **kwargs)
        return call_model(model, own_cache(arguments, layers), forward, arguments)

    return in_place_of(forward, replacement)


def in_place_of(original: Callable[..., Any], replacement: Any) -> Callable[..., Any]:
    """`generate` reads signatures. `functools.wraps` would also copy torch.compile's marks."""
    replacement.__signature__ = inspect.signature(original)
    return replacement
