"""Checks a model, puts jitkv's mask and attention functions into it, and takes them out again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from jitkv.cache import LatentLayer, RecurrentLayer

from .attention import NO_CACHE, attend, keep_latents, up_projections
from .masks import MaskFunction, mask_shape, read_mask
from .model_cache import ModelCache, PassCache, find_cache
from .models import Description, cache_keyword, takes

_NAME = "jitkv"


def _make_mask(
    q_offset: Any,
    mask_function: MaskFunction,
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    **others: Any,
) -> Tensor:
    """The mask function. Its result is explained in masks.py."""
    is_traced = isinstance(q_offset, PassCache)
    has_overlay = use_vmap or "allow_is_bidirectional_skip" in others
    if is_traced and not has_overlay and mask_function.__name__ != "or_mask":
        # torch.compile cannot look into the function, but a stock mask has only its size to tell.
        is_chunked = mask_shape(chunk=local_size) in q_offset._pass.mask_shapes
        shape = mask_shape(chunk=local_size) if is_chunked else mask_shape(local_size)
    else:
        cache = q_offset if is_traced else getattr(q_offset, "cache", None)
        shape = _read_and_begin(cache, mask_function, **others)
    return torch.empty(shape, device=device)


@torch.compiler.disable
def _read_and_begin(
    cache: PassCache | None,
    mask_function: MaskFunction,
    batch_size: int,
    q_length: int,
    attention_mask: Tensor | None,
    **_: Any,
) -> tuple[int, ...]:
    shape = read_mask(mask_function)
    if cache is None:
        raise ValueError(NO_CACHE)
    if isinstance(cache, ModelCache) and not cache._is_called:
        # A part of the model was called, or a compiled whole, so the tokens went by unseen.
        cache._batch.begin_unseen(batch_size, q_length, attention_mask)
    return shape


AttentionInterface.register(_NAME, attend)
AttentionMaskInterface.register(_NAME, _make_mask)


def _run_recurrent(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    cache = find_cache([*args, *kwargs.values()])
    if cache is None:
        raise ValueError(NO_CACHE)
    hidden = args[0] if args else kwargs.pop("hidden_states")
    layer: Any = cache.layers[module.layer_idx]
    return layer.run(lambda part: module._stock_forward(part, *args[1:], **kwargs), hidden)


class _Uncopyable:
    """A copy of the model would keep functions that run the original."""

    def __reduce__(self) -> NoReturn:
        raise TypeError("paged_cache: the model cannot be copied or pickled inside the block")


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)


@contextmanager
def attending(model: PreTrainedModel, layers: Description) -> Iterator[None]:
    """Inside the block, the language model attends through jitkv. A vision tower does not."""
    with ExitStack() as stack:
        stack.enter_context(replaced(model, "_jitkv_block", _Uncopyable()))
        config = model.config.get_text_config()
        stack.enter_context(replaced(config, "_attn_implementation_internal", _NAME))
        for module in _latent_modules(model):
            stack.enter_context(replaced(module, "expand_kv", keep_latents))
        for module in _recurrent_modules(model, layers):
            # An enclosing block has done this already.
            if not hasattr(module, "_stock_forward"):
                stack.enter_context(replaced(module, "_stock_forward", module.forward))
                stack.enter_context(replaced(module, "forward", MethodType(_run_recurrent, module)))
        yield


def unwrapped(model: torch.nn.Module) -> PreTrainedModel:
    """The model itself, or the one inside a wrapper such as an adapter's."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
    raise ValueError(f"paged_cache: the model must be transformers', got {type(model).__name__}")


def check_model(model: PreTrainedModel, layers: Description) -> None:
    """Refuse what a config does not show, and a forward pass would not."""
    name = type(model).__name__
    if model.is_remote_code():
        raise ValueError("paged_cache: the model must be transformers' own, got remote code")
    if not takes(model, cache_keyword(model)):
        raise ValueError(f"paged_cache: the model must take a cache, which {name} does not")
    flags = ("attention_backend", "sdpa", "flash_attn", "flex_attn")
    if not any(getattr(model, f"_supports_{flag}") for flag in flags):
        raise ValueError(
            "paged_cache: the model must attend through transformers' attention interface, but "
            f"{name} has only attention code of its own"
        )
    devices = {str(parameter.device) for parameter in model.parameters()}
    if len(devices) != 1:
        raise ValueError(f"paged_cache: the model must be on one device, got {sorted(devices)}")
    expected = [number for number, layer in enumerate(layers) if isinstance(layer, RecurrentLayer)]
    if [module.layer_idx for module in _recurrent_modules(model, layers)] != expected:
        raise ValueError(
            f"paged_cache: by its config, layers {expected} of {name} are recurrent, but they do "
            "not each have one module with such a convolution"
        )
    for module in _recurrent_modules(model, layers):
        if any(
            type(each) is torch.nn.Linear and each.bias is not None for each in module.children()
        ):
            raise ValueError(
                f"paged_cache: the projections of {type(module).__name__} must have no bias, as "
                "padding would then change its state"
            )
    latent_modules = _latent_modules(model)
    if len(latent_modules) != sum(isinstance(layer, LatentLayer) for layer in layers):
        raise ValueError(
            f"paged_cache: the latent layers of {name} must be those of its config, and cache "
            "their latents rather than whole keys"
        )
    for module in latent_modules:
        if type(module.kv_b_proj) is not torch.nn.Linear:
            raise ValueError(
                "paged_cache: kv_b_proj is folded into the query, so it must be a plain Linear, "
                f"got {type(module.kv_b_proj).__name__}"
            )
    if latent_modules:
        _check_expansion(latent_modules[0])


@torch.no_grad()
def _check_expansion(module: Any) -> None:
    """`expand_kv` will not be called, so it must be nothing but the up-projection."""
    up_keys, up_values = up_projections(module)
    latent = up_keys.new_zeros(1, 1, 1, module.kv_lora_rank)
    latent[..., 0] = 1
    rotary = up_keys.new_ones(1, 1, 1, module.qk_rope_head_dim)
    found = torch.cat(type(module).expand_kv(module, latent, rotary), -1)[0, :, 0]
    parts = [up_keys[..., 0], rotary[0, 0].expand(len(up_keys), -1), up_values[..., 0]]
    if not torch.allclose(found.to(latent), torch.cat(parts, -1), rtol=0.01):
        raise ValueError(
            f"paged_cache: {type(module).__name__}.expand_kv must only multiply the latent by "
            "kv_b_proj, which is folded into the query, but it does more"
        )


def _latent_modules(model: PreTrainedModel) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "expand_kv")]


def _recurrent_modules(model: PreTrainedModel, layers: Description) -> list[Any]:
    """Each has the number of a recurrent layer, and the convolution whose inputs that keeps."""
    shapes = {
        n: each.shapes[0] for n, each in enumerate(layers) if isinstance(each, RecurrentLayer)
    }
    return [
        module
        for module in model.modules()
        for child in module.children()
        if isinstance(child, torch.nn.Conv1d)
        and shapes.get(getattr(module, "layer_idx", -1)) == (child.in_channels, *child.kernel_size)
    ]
