from absent import stand_in

stand_in(__name__)


def copy_all_layer_kv_cache_cpu(*args, **kwargs):
    """Only warmed up: under SGLANG_NATIVE_MOVE_KV_CACHE, torch moves the accepted drafts."""
