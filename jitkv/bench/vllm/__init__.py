"""Times the whole vLLM engine with several attention back ends: `python -m jitkv.bench.vllm`."""
