"""Small models with seeded random weights."""

import torch
import transformers

VOCABULARY = 128
_SMALL = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.2,
    "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None, "tie_word_embeddings": False,
}  # fmt: skip
_WINDOWED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_SETTINGS = {
    "llama": {},
    "mistral": {"sliding_window": 12},
    "qwen2": {},
    "qwen3": {**_WINDOWED, "use_sliding_window": True},
    "gemma2": {**_WINDOWED, "attn_logit_softcapping": 0.5},
    "gemma3_text": _WINDOWED,
    "deepseek_v3": {
        "num_key_value_heads": 4, "head_dim": 16, "kv_lora_rank": 32, "q_lora_rank": 24,
        "qk_rope_head_dim": 16, "qk_nope_head_dim": 24, "v_head_dim": 20,
        "first_k_dense_replace": 1, "n_routed_experts": 4, "num_experts_per_tok": 2,
        "n_group": 1, "topk_group": 1, "moe_intermediate_size": 16,
    },
}  # fmt: skip
MODEL_TYPES = [*_SETTINGS, "gemma3"]


def build(config, device="cpu", dtype=torch.float32):
    """Eager attention is the dense reference: it alone honours every option."""
    torch.manual_seed(0)
    with torch.device(device):
        options = {"attn_implementation": "eager", "dtype": dtype}
        return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def small_model(model_type, device="cpu", **settings):
    if model_type == "gemma3":
        vision = {
            "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1,
            "num_attention_heads": 1, "image_size": 8, "patch_size": 4,
        }  # fmt: skip
        text = _SMALL | _WINDOWED
        return build(transformers.Gemma3Config(text_config=text, vision_config=vision), device)
    settings = _SMALL | _SETTINGS[model_type] | settings
    return build(transformers.AutoConfig.for_model(model_type, **settings), device)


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
