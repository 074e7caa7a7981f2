"""Token masks from llguidance, for vLLM's engine core process. Nothing here imports vLLM."""
