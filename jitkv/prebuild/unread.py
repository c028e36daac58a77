"""Finds what a config says about its attention heads under names that jitkv does not read.

Models spell their shapes in ever new ways. Such a field is never interpreted: if it could
contradict the shapes that were read, the config is refused.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ..cache import AttentionLayer, LatentLayer

_ABOUT_HEADS = re.compile(r"(^|_)(n?heads?|kv|(attention|query)_groups?)(_|$)")
_ABOUT_SHARING = re.compile(r"multi_?query|grouped_?query|(?<![a-z])[gm]qa(?![a-z])")
_IS_SIZE = re.compile(r"(^|_)(dims?|sizes?|channels|d|rank)(_|$)")
_ABOUT_ATTENTION = re.compile(r"attn|attention|query|swa|sliding|local|global")
_ABOUT_KV = re.compile(r"kv|key|group")
# Parts of a model that have heads and no place in a KV cache, and numbers that count no heads.
_BESIDE_THE_POINT = re.compile(
    r"linear|mamba|ssm|delta|index|vision|visual|audio|sampler|mtp|layer(s|_ids?)?$|bits|scal"
)


def contradiction(
    config: Mapping[str, Any],
    read: Collection[str],
    layers: Sequence[AttentionLayer | LatentLayer],
) -> str | None:
    """The first field, of those not `read`, that does not fit the `layers`, with its value."""
    unread = {name: value for name, value in config.items() if name not in read}
    for path, name, value in _fields_in(unread):
        if _BESIDE_THE_POINT.search(path.replace("per_layer", "each")):
            continue
        if type(value) is int and value > 0 and _is_a_shape(path, name):
            if not any(_fits(name, value, layer) for layer in layers):
                return f"{path} = {value}"
        elif value and _ABOUT_SHARING.search(f"{name} {value}".lower()):
            is_switch = isinstance(value, bool) or name.endswith(("type", "impl"))
            if is_switch and all(_has_no_sharing(layer) for layer in layers):
                return f"{path} = {value}"
    return None


def _fields_in(config: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """The path, name and value of each field, also in sections about attention or layers."""
    pending = [(str(name), str(name), value) for name, value in config.items()]
    while pending:
        path, name, value = pending.pop()
        if isinstance(value, dict):
            if "." in path or re.search(r"attn|attention|block|layer|head|kv|gqa", name):
                pending += [(f"{path}.{key}", str(key), one) for key, one in value.items()]
        elif isinstance(value, list | tuple):
            pending += [(path, name, one) for one in value]
        else:
            yield path, name, value


def _is_a_shape(path: str, name: str) -> bool:
    is_specific = _IS_SIZE.search(name) or _ABOUT_KV.search(name) or _ABOUT_ATTENTION.search(path)
    return bool(is_specific and _ABOUT_HEADS.search(name))


def _fits(name: str, value: int, layer: AttentionLayer | LatentLayer) -> bool:
    query_heads = layer.query_heads or 1
    if isinstance(layer, LatentLayer):
        if name.endswith("rank"):
            return value == layer.latent_size
        return bool(_IS_SIZE.search(name)) or value in (1, query_heads)  # heads are not cached
    if _IS_SIZE.search(name):
        return value in (layer.head_size, layer.value_size)
    if re.search(r"(in|per)_(group|kv)", name):
        return value == query_heads // layer.heads
    return value == (layer.heads if _ABOUT_KV.search(name) else query_heads)


def _has_no_sharing(layer: AttentionLayer | LatentLayer) -> bool:
    return isinstance(layer, AttentionLayer) and 1 < layer.heads == layer.query_heads
