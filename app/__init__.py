"""Kimi on Ray Serve and vLLM. `app.main:build` is the only public name."""
