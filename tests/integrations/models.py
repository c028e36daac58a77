"""Small models with seeded random weights, and comparing their generations."""

import dataclasses

import tokenizers
import torch
import transformers

from jitkv.integrations.transformers import paged_cache

VOCABULARY, WINDOW = 128, 12
LENGTHS = [19, 3, 11]
# A config gets those of these fields that its class has.
_SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2,
    "max_position_embeddings": 256, "tie_word_embeddings": False, "is_decoder": True,
    "sliding_window": WINDOW, "attention_chunk_size": WINDOW, "use_cache": True,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    # Other spellings.
    "n_inner": 96, "ffn_dim": 96, "dff": 96, "ffn_hidden_size": 96, "intermediate_size_mlp": 96,
    "decoder_ffn_dim": 96, "decoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.2,
    "word_embed_proj_dim": 64, "rotary_dim": 8, "n_shared_experts": 1, "index_num_heads": 2,
    "mamba_d_ssm": 128, "audio_vocab_size": VOCABULARY,
    # Experts.
    "num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "moe_num_experts": 4,
    "num_experts_per_tok": 2, "moe_k": 2, "moe_topk": 2, "n_group": 1, "topk_group": 1,
    "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "first_k_dense_replace": 1,
    "shared_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16,
    # Latents.
    "kv_lora_rank": 32, "q_lora_rank": 24, "qk_rope_head_dim": 16, "qk_nope_head_dim": 24,
    "v_head_dim": 16,
    # Recurrent layers.
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8,
    "linear_value_head_dim": 12, "mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8,
    "mamba_chunk_size": 8, "mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8,
    "n_groups": 2, "chunk_size": 8,
    # Embeddings for each layer.
    "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8,
}  # fmt: skip
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}
_RECURRENT = {"layer_types": ["linear_attention", "full_attention"]}
_SHARED = {
    "num_hidden_layers": 4, "layer_types": _WINDOWED["layer_types"] * 2, "num_kv_shared_layers": 2
}  # fmt: skip
_SETTINGS = {
    "qwen3": {**_WINDOWED, "use_sliding_window": True},
    "gemma2": {**_WINDOWED, "attn_logit_softcapping": 0.5},
    "gemma3_text": _WINDOWED,
    "gemma3n_text": {**_SHARED, "activation_sparsity_pattern": [0.0] * 4, "laurel_rank": 4},
    "gemma4_text": {**_SHARED, "global_head_dim": 32},
    "llama4_text": {"no_rope_layers": [1, 0], "floor_scale": 8},
    "deepseek_v3": {"v_head_dim": 20},
    "mimo_v2_flash": {"v_head_dim": 24},
    "qwen3_next": _RECURRENT,
    "qwen3_5_text": _RECURRENT,
    "qwen3_5_moe_text": _RECURRENT,
    "granitemoehybrid": _RECURRENT,
    "olmo_hybrid": {"num_hidden_layers": 4},
    "bamba": {"attn_layer_indices": [1]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
}


def tiny_settings(config_class):
    fields = {field.name for field in dataclasses.fields(config_class)}
    names = {config_class.attribute_map.get(name, name): size for name, size in _SIZES.items()}
    settings = {name: size for name, size in names.items() if name in fields}
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = 4
    for name, part in config_class.sub_configs.items():
        part = type(getattr(config_class(), name)) if part is transformers.AutoConfig else part
        if issubclass(part, transformers.PreTrainedConfig):
            settings[name] = {"model_type": part.model_type, **tiny_settings(part)}
    return settings | _SETTINGS.get(config_class.model_type, {})


def tiny_config(model_type, **settings):
    """A setting of `...` leaves the type's own default."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    settings = tiny_settings(config_class) | settings
    return config_class(**{name: value for name, value in settings.items() if value is not ...})


def build(config, device="cpu", dtype=torch.float32, auto=transformers.AutoModelForCausalLM):
    """Eager attention is the dense reference: it alone honours every option."""
    torch.manual_seed(0)
    with torch.device(device):
        model = auto.from_config(config, attn_implementation="eager", dtype=dtype)
    model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, pad_token_id=0)
    return model.eval()


def small_model(model_type, device="cpu", **settings):
    return build(tiny_config(model_type, **settings), device)


def long_rope_model():
    """Its frequencies change past 16 tokens."""
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    return small_model("phi3", original_max_position_embeddings=16, rope_parameters=rope)


def word_tokenizer(**options):
    """Token n is the word "wn"."""
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)})
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options)


def gemma_3_1b(window, device, shrunk):
    """Five windowed layers, then a full one. Shrunk, it keeps its heads and one such round."""
    sizes = (VOCABULARY, 64, 96, 6, 32) if shrunk else (262144, 1152, 6912, 26, 256)
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim")
    config = transformers.Gemma3TextConfig(
        **dict(zip(names, sizes, strict=True)), num_attention_heads=4, num_key_value_heads=1,
        query_pre_attn_scalar=sizes[-1], sliding_window=window, max_position_embeddings=32768,
    )  # fmt: skip
    return build(config, device)


def left_padded(lengths, device="cpu"):
    width = max(lengths)
    mask = torch.arange(width) >= width - torch.tensor(lengths)[:, None]
    tokens = torch.randint(1, VOCABULARY, mask.shape) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def generate(model, inputs, **options):
    torch.manual_seed(1)
    options = {"max_new_tokens": 8, "disable_compile": True, **options}
    return model.generate(**inputs, return_dict_in_generate=True, output_logits=True, **options)


def assert_same(result, expected, atol=2e-4):
    torch.testing.assert_close(result.logits, expected.logits, atol=atol, rtol=0)
    assert torch.equal(result.sequences, expected.sequences)


def check_generate(model, inputs, **options):
    expected = generate(model, inputs, **options)
    with paged_cache(model, max_tokens=512, page_size=4) as cache:
        assert_same(generate(model, inputs, past_key_values=cache, **options), expected)
    return cache


def snapshot(model):
    configs = (model.config, model.config.get_text_config())
    methods = [
        [n for n, value in vars(each).items() if callable(value)] for each in model.modules()
    ]
    return methods, [(config._attn_implementation, config.to_dict()) for config in configs]
