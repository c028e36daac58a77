"""The entry point of vllm_platform.py. vLLM calls it before its platforms can be imported."""


def platform_name():
    return "vllm_platform.InterpretedPlatform"
