"""Reads the attention shapes of a model from its config.json."""

import json
import logging
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..cache import AttentionLayer, LatentLayer
from .unread import contradiction

_log = logging.getLogger("jitkv")
_MAX_FILE_BYTES = 16 << 20
_MAX_LAYERS = 4096
_HUB_NAME = r"\w[\w.-]*/\w[\w.-]*"
_NESTED = ("text_config", "llm_config", "language_config", "thinker_config")
# Other names are left to transformers, or make the config be refused: see unread.py.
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
_READ = {
    *(spelling for name, others in _SPELLINGS.items() for spelling in (name, *others)),
    *(spelling for names in _OTHER_LAYERS for spelling in names.values()),
    *(f"{name}_per_layer" for name in _SHAPES),
    *("v_head_dim", "kv_lora_rank", "qk_rope_head_dim", "multi_query", "per_layer_config"),
}
# Families of models in which a field that is left out has a fixed default, and is not derived.
_NOT_DERIVED = {
    "head_dim": ("gemma", "qwen3"),
    "num_key_value_heads": ("gemma", "qwen2", "qwen3", "mistral", "mixtral"),
}
_INSTEAD = (
    "In place of the config, pass --heads, --head-size and --query-heads (for MLA, --latent-size "
    "and --query-heads) with --dtype, once for each shape of layer, or give jitkv.warm the layers"
)


@dataclass(frozen=True)
class Model:
    """What decides which kernels a model needs."""

    layers: tuple[AttentionLayer | LatentLayer, ...]
    dtype: str = "bfloat16"
    rotary_fractions: tuple[float | Fraction, ...] = (1,)
    norms_heads: bool = False
    is_sparse: bool = False  # whether its latent layers attend to what an indexer chooses

    def describe(self) -> Iterator[str]:
        """A line for each shape of layer."""
        for layer in dict.fromkeys(self.layers):
            if isinstance(layer, LatentLayer):
                yield (
                    f"MLA: {layer.query_heads or 1} query heads, latent size {layer.latent_size}, "
                    f"rotary size {layer.rotary_size}"
                )
            else:
                yield (
                    f"attention: {layer.query_heads or layer.heads} query heads, {layer.heads} KV "
                    f"heads, head size {layer.head_size}, "
                    f"value size {layer.value_size or layer.head_size}"
                )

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
        config = _parse(data)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    try:
        return model_of(config)
    except ValueError as error:
        raise ValueError(f"{file}: {error}. {_INSTEAD}") from None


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
    levels = _levels(outer)
    dtypes = [level.get("dtype") or level.get("torch_dtype") for level in reversed(levels)]
    config = levels[-1]
    fields = _Fields(config)
    for name in _SPELLINGS:  # checks the file's own values before transformers sees them
        fields.optional(name)
    if (count := fields.optional("num_hidden_layers") or 1) > _MAX_LAYERS:
        raise ValueError(f"num_hidden_layers must be at most {_MAX_LAYERS}, got {count}")
    kind = next((str(one["model_type"]) for one in reversed(levels) if one.get("model_type")), "")
    resolved = _read_with_transformers(levels)
    config = config | (resolved or {})
    layers = [_layer(_Fields(config | changes)) for changes in ({}, *_layer_changes(config))]
    layers = list(dict.fromkeys(layers))
    if field := contradiction(config, _READ, layers):
        can_help = resolved is None and not find_spec("transformers")
        raise ValueError(
            f"its attention's shapes are not certain, since jitkv does not read {field}"
            + ("; installing transformers may help" if can_help else "")
        )
    if resolved is None and isinstance(layers[0], AttentionLayer):
        _check_derived(config, kind, layers[0])
    return Model(
        tuple(layers),
        str(next(filter(None, dtypes), Model.dtype)),
        tuple(dict.fromkeys(_rotary_fractions(config, layers[0]))),
        kind.startswith(("qwen3", "gemma3", "gemma4")) or bool(config.get("use_qk_norm")),
        bool(config.get("index_topk")),
    )


def _levels(outer: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The config, and those nested in it, down to the language model's."""
    levels = [dict(outer)]
    while key := next((key for key in _NESTED if isinstance(levels[-1].get(key), dict)), None):
        levels.append(levels[-1][key])
    return levels


def _read_with_transformers(levels: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The language model's fields with its type's defaults, if transformers knows that type.

    It gets the innermost config that names a type, so a vision tower's faults do not matter.
    """
    named = next((level for level in reversed(levels) if level.get("model_type")), None)
    if named is None or not find_spec("transformers"):
        return None
    from transformers import CONFIG_MAPPING, AutoConfig

    if (kind := str(named["model_type"])) not in CONFIG_MAPPING:
        return None
    with tempfile.TemporaryDirectory() as folder:  # it reads only UTF-8, and no byte-order mark
        Path(folder, "config.json").write_text(json.dumps(named))
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            if named is not levels[-1]:
                config = config.get_text_config()
            fields = config.to_dict()
        except Exception as error:  # its validators raise types of their own
            cause = " ".join(str(error).split())
            raise ValueError(f"not a valid {kind} config: {cause}") from None
    aliases = config.attribute_map.items()
    return fields | {name: fields[own] for name, own in aliases if fields.get(own) is not None}


def _check_derived(config: Mapping[str, Any], kind: str, layer: AttentionLayer) -> None:
    """Without its type's defaults, a size that a config leaves out follows only from custom."""
    fields = _Fields(config)
    for name, size in (("head_dim", layer.head_size), ("num_key_value_heads", layer.heads)):
        if fields.optional(name):
            continue
        asks_for_it = name == "num_key_value_heads" and name in config  # with a null
        if kind.startswith(_NOT_DERIVED[name]) and not asks_for_it:
            raise ValueError(
                f"{name} is missing, and {kind} does not derive it; transformers may know it"
            )
        _log.warning("jitkv: the config has no %s; its other sizes make that %d", name, size)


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
    if config.get("model_type") == "mimo_v2_flash" and "swa_num_key_value_heads" not in config:
        # transformers saves no field for it: its code doubles the KV heads of sliding layers.
        yield {"num_key_value_heads": 2 * _Fields(config).required("num_key_value_heads")}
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
    size = fields.optional("rotary_dim", least=0) or fields.optional("qk_rope_head_dim", least=0)
    if isinstance(layer, AttentionLayer) and size:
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
