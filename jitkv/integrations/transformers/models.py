"""All that is particular to some models: how their configs describe what each layer keeps.

A description is only a claim. Every forward pass checks it against what the model really does.
"""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedConfig, PreTrainedModel

from jitkv.cache import AttentionLayer, LatentLayer, RecurrentLayer, SharedLayer
from jitkv.cache.layers import Layer

# One entry for each layer of the model. None stands for a layer that keeps nothing.
Description = tuple[Layer | None, ...]

_ATTENDING = ("full_attention", "sliding_attention", "chunked_attention")
_RECURRENT = ("linear_attention", "conv")
_STATELESS = ("mlp", "moe")
_CROSS_ATTENTION_FIELDS = ("add_cross_attention", "cross_attention_layers")
# Heads, head size, state size, groups and kernel size, in the two spellings that configs have.
_MAMBA_2_FIELDS = (
    ("mamba_n_heads", "mamba_d_head", "mamba_d_state", "mamba_n_groups", "mamba_d_conv"),
    ("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel"),
)


def layers_of(config: PreTrainedConfig, windows: Sequence[int | None] | None = None) -> list[Layer]:
    """The layers of a model's cache. `windows`, repeated over the layers, replaces its own.

    A layer that keeps nothing, such as an MLP that stands alone, is left out.
    """
    layers = [layer for layer in describe(config) if layer is not None]
    if windows is None:
        return layers
    if any(isinstance(layer, LatentLayer) for layer in layers):
        raise ValueError(f"paged_cache: latent layers take no windows, got {windows}")
    if not (isinstance(windows, Sequence) and windows):
        raise ValueError(f"paged_cache: windows must be a list with an entry, got {windows!r}")
    return [
        dataclasses.replace(layer, window=windows[number % len(windows)])
        if isinstance(layer, AttentionLayer)
        else layer
        for number, layer in enumerate(layers)
    ]


def describe(config: PreTrainedConfig) -> Description:
    has_encoder, config = config.is_encoder_decoder, config.get_text_config()
    if has_encoder or any(getattr(config, field, None) for field in _CROSS_ATTENTION_FIELDS):
        raise ValueError("paged_cache: the model must be a decoder alone, got cross-attention")
    if getattr(config, "alibi", False):
        raise ValueError("paged_cache: jitkv's attention adds no bias to its logits, got alibi")
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if is_bidirectional or not getattr(config, "is_causal", True):
        raise ValueError("paged_cache: the model's attention must be causal, got bidirectional")
    try:
        kinds = _kinds(config)
        return tuple(_layer(config, kinds, number) for number in range(len(kinds)))
    except AttributeError as error:
        raise ValueError(
            f"paged_cache: the config of {config.model_type} must describe its layers, but {error}"
        ) from None


def _kinds(config: Any) -> list[str]:
    if kinds := getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None):
        return kinds
    # A config keeps any field of its file, but the model reads only those of the class.
    slides = hasattr(type(config), "sliding_window") and config.sliding_window
    return ["sliding_attention" if slides else "full_attention"] * config.num_hidden_layers


def _layer(whole: Any, kinds: list[str], number: int) -> Layer | None:
    kind = kinds[number]
    config = whole.per_layer_config[number] if whole.is_heterogeneous else whole
    if kind in _STATELESS:
        return None
    if kind in _RECURRENT and (shapes := _state_shapes(config)):
        return RecurrentLayer(shapes)
    if kind not in _ATTENDING:
        raise ValueError(
            f"paged_cache: jitkv cannot keep the state of layer {number} of {whole.model_type}, "
            f"whose type is {kind!r}"
        )
    query_heads = config.num_attention_heads
    own = kinds[: len(kinds) - (getattr(config, "num_kv_shared_layers", None) or 0)]
    if number >= len(own) and kind in own:  # it reads the last layer of its type that has keys
        return SharedLayer(len(own) - 1 - own[::-1].index(kind), query_heads)
    if getattr(config, "kv_lora_rank", None):
        return LatentLayer(config.kv_lora_rank, config.qk_rope_head_dim, query_heads)
    heads = getattr(config, "num_key_value_heads", None) or query_heads
    window = config.sliding_window if kind == "sliding_attention" else None
    return AttentionLayer(
        heads=2 * heads if window and whole.model_type == "mimo_v2_flash" else heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // query_heads,
        window=window,
        value_size=getattr(config, "v_head_dim", None),
        query_heads=query_heads,
        chunk=config.attention_chunk_size if kind == "chunked_attention" else None,
    )


def _state_shapes(config: Any) -> list[tuple[int, ...]] | None:
    """The convolution's last inputs, and then the recurrent state if there is one."""
    if hasattr(config, "linear_num_value_heads"):  # Gated DeltaNet
        heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
        key_size, value_size = config.linear_key_head_dim, config.linear_value_head_dim
        channels = 2 * key_heads * key_size + heads * value_size
        return [(channels, config.linear_conv_kernel_dim), (heads, key_size, value_size)]
    for fields in _MAMBA_2_FIELDS:
        if all(hasattr(config, field) for field in fields):
            heads, size, state_size, groups, kernel = (getattr(config, field) for field in fields)
            return [(heads * size + 2 * groups * state_size, kernel), (heads, size, state_size)]
    if hasattr(config, "conv_L_cache"):  # LFM2's short convolution
        return [(config.hidden_size, config.conv_L_cache)]
    return None


class LengthRules(NamedTuple):
    """The lengths past which a model's keys depend on more than the tokens before them."""

    long_rope: int | None  # a pass that is longer rotates all its tokens by other frequencies
    dynamic_rope: int | None  # the same, but by other frequencies for each length
    temperature: int | None  # Llama 4 scales queries by their column, which counts padding

    @staticmethod
    def of(config: PreTrainedConfig) -> "LengthRules":
        config = config.get_text_config()
        given = getattr(config, "rope_parameters", None) or {}
        long_rope = dynamic_rope = temperature = None
        for rope in (given, *(each for each in given.values() if isinstance(each, dict))):
            if rope.get("rope_type") == "longrope":
                long_rope = rope["original_max_position_embeddings"]
            elif "dynamic" in rope.get("rope_type", ""):
                dynamic_rope = config.max_position_embeddings - 1
        if getattr(config, "attn_temperature_tuning", False):
            temperature = config.floor_scale - 1
        return LengthRules(long_rope, dynamic_rope, temperature)

    @property
    def longest_with_fixed_rope(self) -> int | None:
        return self.long_rope or self.dynamic_rope

    def salt(self, length: int) -> str | None:
        """Sets apart the prefixes of passes that reach `length` tokens."""
        return "LongRoPE" if self.long_rope and length > self.long_rope else None

    def can_be_shared(self, length: int, padded_columns: int) -> bool:
        """Whether another pass of the same salt would give the same keys."""
        limits = ((length, self.dynamic_rope), (padded_columns, self.temperature))
        return all(limit is None or size <= limit for size, limit in limits)


def cache_keyword(model: PreTrainedModel) -> str:
    """Later releases of transformers have renamed `past_key_values`, and warn about it."""
    return "cache" if takes(model, "cache") else "past_key_values"


def takes(model: PreTrainedModel, argument: str) -> bool:
    return argument in inspect.signature(type(model).forward).parameters
