"""The attention function. It honours each argument that it is given, or refuses it by name."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from jitkv.cache import AttentionLayer, LatentLayer, SharedLayer

from .forward_pass import ForwardPass
from .masks import describe_mask

NO_CACHE = "paged_cache: inside the block, every call of the model must be given the cache"

# Models hand all their keyword arguments down. No attention of transformers reads these.
_PASSING_BY = frozenset(
    {
        "cache_position", "image_grid_thw", "labels", "logits_to_keep", "mm_token_type_ids",
        "num_items_in_batch", "output_hidden_states", "output_router_logits", "position_ids",
        "return_dict", "shift_labels", "token_type_ids", "use_cache", "video_grid_thw",
    }
)  # fmt: skip


def _refuse_use(how: str) -> NoReturn:
    raise ValueError(
        "paged_cache: the model must hand its cached keys and values straight to transformers' "
        f"attention interface, but it works on them itself ({how})"
    )


class CachedStates:
    """What the cache gives a model in place of all its keys, and of all its values.

    It carries the new tokens to the attention function. Any other use of it is refused.
    """

    def __init__(self, forward_pass: ForwardPass, number: int, key: Tensor, value: Tensor) -> None:
        self.forward_pass, self.number = forward_pass, number
        self.new_key, self.new_value = key, value

    def to(self, device: Any) -> "CachedStates":
        """Layers that share keys move them to their own device, and the model has only one."""
        return self if isinstance(device, torch.device) else _refuse_use("to")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse_use(name)

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse_use("indexing")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        _refuse_use(function.__name__)


def attend(
    module: Any,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, columns, size]`, and returns `[batch, columns, heads, size]`."""
    if type(key) is not CachedStates or value is not key:
        raise ValueError(f"{NO_CACHE}, and every attention layer must use it")
    forward_pass, number = key.forward_pass, key.number
    is_shared = isinstance(forward_pass.layers[forward_pass.numbers[-1]], SharedLayer) and (
        getattr(module, "layer_idx", number) != number
    )
    number = module.layer_idx if is_shared else number
    step, place = forward_pass.enter(number)
    _check_arguments(
        forward_pass.mask_shapes[number], number, attention_mask, sliding_window, others
    )

    paged, layer, columns = forward_pass.paged, forward_pass.layers[number], query.shape[2]
    if not is_shared:
        _check_sizes(forward_pass, number, key.new_key, key.new_value)
        keys, values = forward_pass.to_rows(key.new_key), forward_pass.to_rows(key.new_value)
        # Their dtypes differ under autocast.
        paged.write(step, place, keys, values if values.dtype == keys.dtype else values.to(keys))
    elif not isinstance(layer, SharedLayer) or layer.source != key.number:
        raise ValueError(
            f"paged_cache: by its config, layer {number} is {layer}, but it reads the keys of "
            f"layer {key.number}"
        )
    elif columns < forward_pass.columns:  # Gemma 4 runs only the columns whose logits it needs
        query = torch.nn.functional.pad(query, (0, 0, forward_pass.columns - columns, 0))

    rows = forward_pass.to_rows(query.detach() if query.requires_grad else query)
    sinks = None if s_aux is None else s_aux.detach().float()
    if isinstance(layer, LatentLayer):
        # Fold the keys' up-projection into the query, and apply the values' to the result.
        up_keys, up_values = up_projections(module)
        split, scale = up_keys.shape[1], scaling or rows.shape[-1] ** -0.5
        absorbed = torch.einsum("thd,hdl->thl", rows[..., :split], up_keys)
        rows = torch.cat([absorbed, rows[..., split:]], -1)
        latents = paged.attend(step, place, rows, scale, softcap, sinks)
        out = torch.einsum("thl,hdl->thd", latents, up_values)
    else:
        out = paged.attend(step, place, rows, scaling, softcap, sinks)
    forward_pass.leave()
    out = forward_pass.to_rectangle(out)
    return (out if columns == forward_pass.columns else out[:, -columns:]), None


def _check_arguments(
    expected: tuple[int, ...], number: int, mask: Any, window: int | None, others: dict[str, Any]
) -> None:
    shape = getattr(mask, "shape", None)
    if shape != expected:
        raise ValueError(
            f"paged_cache: by its config, layer {number} has {describe_mask(expected)}, but it got "
            f"{describe_mask(shape)}"
        )
    if window and window != expected[0]:
        raise ValueError(
            f"paged_cache: layer {number}'s attention got sliding_window={window}, but "
            f"{describe_mask(expected)}"
        )
    for name, given in others.items():
        if given is None or name in _PASSING_BY:
            continue
        if name in ("dropout", "output_attentions") and not given:
            continue
        if name != "is_causal" or not given:
            shown = "a tensor" if isinstance(given, Tensor) else repr(given)
            raise ValueError(
                f"paged_cache: jitkv's attention cannot honour the argument {name}, which is "
                f"{shown} in layer {number}"
            )


def _check_sizes(forward_pass: ForwardPass, number: int, key: Tensor, value: Tensor) -> None:
    layer, size, columns = forward_pass.layers[number], forward_pass.size, forward_pass.columns
    if isinstance(layer, AttentionLayer):
        heads, key_size = layer.heads, layer.head_size
        value_size = layer.value_size or key_size
    elif isinstance(layer, LatentLayer):
        heads, key_size, value_size = 1, layer.latent_size, layer.rotary_size
    else:
        heads = key_size = value_size = 0
    if key.shape != (size, heads, columns, key_size) or value.shape != (
        size,
        heads,
        columns,
        value_size,
    ):
        raise ValueError(
            f"paged_cache: by its config, layer {number} is {layer}, but for {size} x {columns} "
            f"tokens it stores keys {list(key.shape)} and values {list(value.shape)}"
        )


def up_projections(module: Any) -> tuple[Tensor, Tensor]:
    """A latent layer's, each `[heads, size, latent size]`: for the keys, and for the values."""
    up = module.kv_b_proj.weight.detach().unflatten(0, (module.num_heads, -1))
    return up[:, : module.qk_nope_head_dim], up[:, module.qk_nope_head_dim :]


def keep_latents(latent: CachedStates, rotary: CachedStates) -> tuple[CachedStates, CachedStates]:
    """Stands in for a latent layer's `expand_kv`."""
    return latent, rotary
