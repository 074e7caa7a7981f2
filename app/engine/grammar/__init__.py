"""Token masks from llguidance, computed in vLLM's engine core process. Nothing here imports vLLM."""
