"""Where each kernel's source is. A header defines `run_NAME(params, context)`."""

# For a platform, or else for all, where {} stands for "cpu" or "gpu".
HEADERS = {
    "write": {"all": "write/write.{}.h"},
    "write_page_scaled": {"all": "write/write_page_scaled.{}.h"},
    "rotary_write": {"all": "write/rotary_write.{}.h"},
    "gather": {"all": "gather/gather.{}.h"},
    "compute_slots": {"all": "slots/compute_slots.{}.h"},
    "copy_pages": {"all": "copy/copy_pages.{}.h"},
    "batched_copy": {"all": "copy/batched_copy.{}.h"},
    "decode": {
        "cpu": "attention/cpu/kernel.h",
        "cuda": "attention/decode/sm80_mma.h",
        "hip": "attention/decode/gfx9_mfma.h",
    },
    "prefill": {"cuda": "attention/prefill/sm90_wgmma.h", "hip": "attention/prefill/gfx9_mfma.h"},
    "find_prefixes": {"all": "attention/prefixes/find.{}.h"},
    "decode_wide": {"cuda": "attention/decode/sm90_mla.h"},
    "decode_plain": {"all": "attention/decode/simt.h"},
}


def header_of(name: str, platform: str) -> str:
    """Empty if there is none."""
    headers = HEADERS.get(name, {})
    return headers.get(platform, headers.get("all", "")).format(
        "cpu" if platform == "cpu" else "gpu"
    )
