"""Everything that touches vLLM. Only the Engine deployment imports it."""
