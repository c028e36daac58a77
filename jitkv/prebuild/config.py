"""Reads the attention shapes of a model from its config.json."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..cache import AttentionLayer, LatentLayer

_MAX_FILE_BYTES = 16 << 20
_MAX_LAYERS = 4096
_HUB_NAME = r"\w[\w.-]*/\w[\w.-]*"
_NESTED = ("text_config", "llm_config", "language_config", "thinker_config")
_SPELLINGS = {
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "multi_query_group_num"),
    "head_dim": ("kv_channels",),
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
}
_SHAPES = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
# What a config calls the shapes of its sliding layers, or of its global ones.
_OTHER_LAYERS = (
    {name: f"swa_{name}" for name in _SHAPES},
    {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"},
)


@dataclass(frozen=True)
class Model:
    """What decides which kernels a model needs."""

    layers: tuple[AttentionLayer | LatentLayer, ...]
    dtype: str = "bfloat16"
    rotary_fractions: tuple[float | Fraction, ...] = (1,)
    norms_heads: bool = False

    def shard(self, ranks: int) -> "Model":
        """One rank's share. KV heads are replicated when there are fewer of them than ranks."""

        def shard_layer(layer: AttentionLayer | LatentLayer) -> AttentionLayer | LatentLayer:
            heads = layer.heads if isinstance(layer, AttentionLayer) else 1
            query_heads = layer.query_heads or heads
            if ranks < 1 or query_heads % ranks or (heads % ranks and ranks % heads):
                raise ValueError(
                    f"the tensor-parallel size must divide the {query_heads} query heads, and "
                    f"divide or be a multiple of the {heads} KV heads, got {ranks}"
                )
            layer = replace(layer, query_heads=query_heads // ranks)
            if isinstance(layer, AttentionLayer):
                return replace(layer, heads=max(1, heads // ranks))
            return layer

        return replace(self, layers=tuple(map(shard_layer, self.layers)))


def read_model(path: Path) -> Model:
    """From a config.json, the folder that holds it, or a name on the Hugging Face hub."""
    path = path.expanduser()
    if not path.exists() and path.suffix != ".json" and re.fullmatch(_HUB_NAME, str(path)):
        path = _download(str(path))
    file = path / "config.json" if path.is_dir() else path
    if not file.exists():
        raise ValueError(f"{file} does not exist: give a model's config.json or its folder")
    with file.open("rb") as stream:
        data = stream.read(_MAX_FILE_BYTES + 1)
    try:
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError(f"too large for a config, at over {_MAX_FILE_BYTES >> 20} MiB")
        return model_of(_parse(data))
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


def _download(name: str) -> Path:
    if not find_spec("huggingface_hub"):
        raise ValueError(f"{name} does not exist; a name on the hub needs the transformers extra")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # of the HTTP library, or its own
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{name} does not exist here, and the hub said: {cause}") from None


def _parse(data: bytes) -> dict[str, Any]:
    # Bytes that are not UTF-8 can only be in strings that do not matter here.
    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        config = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"expected a JSON object, got {type(config).__name__}")
    return config


def model_of(outer: Mapping[str, Any]) -> Model:
    config, dtype = dict(outer), None
    while True:
        dtype = config.get("dtype") or config.get("torch_dtype") or dtype
        inner = next((config[key] for key in _NESTED if isinstance(config.get(key), dict)), None)
        if inner is None:
            break
        config = inner
    fields = _Fields(config)
    for name in _SPELLINGS:  # checks the file's own values before transformers sees them
        fields.optional(name)
    if (count := fields.optional("num_hidden_layers") or 1) > _MAX_LAYERS:
        raise ValueError(f"num_hidden_layers must be at most {_MAX_LAYERS}, got {count}")
    config = _with_defaults(config)
    layers = [_layer(_Fields(config | changes)) for changes in ({}, *_layer_changes(config))]
    kind = str(config.get("model_type", ""))
    return Model(
        tuple(dict.fromkeys(layers)),
        str(dtype or Model.dtype),
        tuple(dict.fromkeys(_rotary_fractions(config, layers[0]))),
        kind.startswith(("qwen3", "gemma3", "gemma4")) or bool(config.get("use_qk_norm")),
    )


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """A saved config may leave out what its model type has by default, which transformers knows."""
    kind = config.get("model_type")
    if isinstance(kind, str) and find_spec("transformers"):
        from transformers import CONFIG_MAPPING

        if kind in CONFIG_MAPPING:
            try:
                return config | CONFIG_MAPPING[kind].from_dict(dict(config)).to_dict()
            except Exception as error:  # its validators raise types of their own
                cause = " ".join(str(error).split())
                raise ValueError(f"not a valid {kind} config: {cause}") from None
    if str(kind).startswith(("gemma", "qwen3")) and not config.get("head_dim"):
        raise ValueError(
            f"head_dim is missing, and {kind} does not derive it: install transformers"
        )
    return config


class _Fields:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.get = config.get

    def optional(self, name: str, least: int = 1) -> int | None:
        for spelling in (name, *_SPELLINGS.get(name, ())):
            if (value := self.get(spelling)) is None:
                continue
            if type(value) not in (int, float) or value % 1 or not least <= value < 1 << 31:
                raise ValueError(
                    f"{spelling} must be an integer of at least {least}, got {value!r}"
                )
            return int(value)
        return None

    def required(self, name: str, least: int = 1) -> int:
        if (value := self.optional(name, least)) is None:
            raise ValueError(f"{name} is missing")
        return value

    def fraction(self, name: str) -> float | None:
        value = self.get(name)
        if value is not None and not (type(value) in (int, float) and 0 <= value <= 1):
            raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}")
        return value or None


def _objects_in(value: object) -> list[dict[str, Any]]:
    values = value.values() if isinstance(value, dict) else ()
    return [one for one in values if isinstance(one, dict)]


def _layer_changes(config: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """How some of the model's layers differ from the shapes at the top of its config."""
    if per_layer := _objects_in(config.get("per_layer_config")):
        yield from per_layer
        return
    for names in _OTHER_LAYERS:
        yield {name: config[other] for name, other in names.items() if config.get(other)}
    lists = {name: config.get(f"{name}_per_layer") for name in _SHAPES}
    columns = {name: sizes for name, sizes in lists.items() if isinstance(sizes, list)}
    for sizes in zip(*columns.values(), strict=False):
        yield dict(zip(columns, sizes, strict=True))


def _rotary_fractions(
    config: Mapping[str, Any], layer: AttentionLayer | LatentLayer
) -> Iterator[float | Fraction]:
    """The part of a head that is rotated, for each kind of layer."""
    fields = _Fields(config)
    usual: float | Fraction = (
        fields.fraction("partial_rotary_factor") or fields.fraction("rotary_pct") or 1
    )
    if isinstance(layer, AttentionLayer) and (size := fields.optional("rotary_dim", least=0)):
        usual = Fraction(size, layer.head_size)
    rope = config.get("rope_parameters")
    for one in _objects_in(rope) or [rope if isinstance(rope, dict) else {}]:
        if one.get("rope_type") == "proportional":  # a whole table, some of its angles zero
            yield 1
        else:
            yield _Fields(one).fraction("partial_rotary_factor") or usual


def _layer(fields: _Fields) -> AttentionLayer | LatentLayer:
    """One stands for all of its shape: neither their number nor a window is compiled in."""
    query_heads = fields.required("num_attention_heads")
    if latent_size := fields.optional("kv_lora_rank"):
        return LatentLayer(latent_size, fields.required("qk_rope_head_dim", least=0), query_heads)
    heads = fields.optional("num_key_value_heads") or query_heads
    if fields.get("multi_query") and not fields.get("new_decoder_architecture"):
        heads = 1
    if query_heads % heads:
        raise ValueError(f"{query_heads} attention heads cannot share {heads} KV heads")
    if (head_size := fields.optional("head_dim")) is None:
        head_size, rest = divmod(fields.required("hidden_size"), query_heads)
        if rest:
            raise ValueError("head_dim is missing, and the heads do not divide hidden_size")
    value_size = fields.optional("v_head_dim")
    return AttentionLayer(heads, head_size, value_size=value_size, query_heads=query_heads)
