"""Kimi on Ray Serve and vLLM. The public import paths are in `main` and `scaling`."""
