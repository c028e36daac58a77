"""The supported models, and what each of their layers keeps."""

import inspect
from collections.abc import Sequence
from itertools import cycle

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from jitkv.cache import AttentionLayer, LatentLayer

# Their attention hands what the cache returns straight to the attention function.
MODEL_TYPES = (
    "deepseek_v3",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
)


def _windows(config: PreTrainedConfig) -> list[int | None]:
    if config.model_type in ("llama", "deepseek_v3"):  # these ignore a window in their config
        return [None]
    if config.model_type == "mistral":
        return [config.sliding_window]
    sliding = [kind == "sliding_attention" for kind in config.layer_types]
    return [config.sliding_window if slides else None for slides in sliding]


def layers_of(
    config: PreTrainedConfig, windows: Sequence[int | None] | None = None
) -> list[AttentionLayer | LatentLayer]:
    """The layers of a model's cache. `windows`, repeated over the layers, replaces its own."""
    if config.model_type not in MODEL_TYPES:
        raise ValueError(
            f"paged_cache: the model's type must be one of {', '.join(MODEL_TYPES)}, "
            f"got {config.model_type!r}"
        )
    config = config.get_text_config()
    if not getattr(config, "is_causal", True) or getattr(
        config, "use_bidirectional_attention", False
    ):
        raise ValueError("paged_cache: the model's attention must be causal, got bidirectional")
    count, query_heads = config.num_hidden_layers, config.num_attention_heads
    if config.model_type == "deepseek_v3":
        if windows is not None:
            raise ValueError(f"paged_cache: latent layers take no windows, got {windows}")
        return [LatentLayer(config.kv_lora_rank, config.qk_rope_head_dim, query_heads)] * count
    if windows is not None and not (isinstance(windows, Sequence) and windows):
        raise ValueError(f"paged_cache: windows must be a list with an entry, got {windows!r}")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // query_heads
    return [
        AttentionLayer(config.num_key_value_heads, head_size, window, query_heads=query_heads)
        for _, window in zip(range(count), cycle(windows or _windows(config)), strict=False)
    ]


def check_model(model: PreTrainedModel) -> None:
    """Refuse what `layers_of` cannot see in a config."""
    if model.is_remote_code():
        raise ValueError("paged_cache: the model must be transformers' own, got remote code")
    devices = {str(parameter.device) for parameter in model.parameters()}
    if len(devices) != 1:
        raise ValueError(f"paged_cache: the model must be on one device, got {sorted(devices)}")
    count = model.config.get_text_config().num_hidden_layers
    indices = [module.layer_idx for module in model.modules() if hasattr(module, "o_proj")]
    if indices != list(range(count)):
        raise ValueError(
            f"paged_cache: the model must have its config's {count} layers, in order, "
            f"got layers {indices}"
        )
    for module in latent_modules(model):
        if type(module.kv_b_proj) is not torch.nn.Linear:
            raise ValueError(
                "paged_cache: kv_b_proj is folded into the query, so it must be a plain Linear, "
                f"got {type(module.kv_b_proj).__name__}"
            )


def cache_keyword(model: PreTrainedModel) -> str:
    """Later releases of transformers have renamed `past_key_values`, and warn about it."""
    return (
        "cache"
        if "cache" in inspect.signature(type(model).forward).parameters
        else "past_key_values"
    )


def latent_modules(model: PreTrainedModel) -> list[torch.nn.Module]:
    return [module for module in model.modules() if hasattr(module, "expand_kv")]
