raise ImportError("hidden: SGLang would spend seconds on importing vLLM")
