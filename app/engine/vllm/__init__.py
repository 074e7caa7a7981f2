"""The code that drives vLLM, or runs inside it."""
