"""vLLM and SGLang as engines for language models."""
