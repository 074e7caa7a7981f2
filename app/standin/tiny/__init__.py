"""Kimi K2.6's architecture, tiny and random, on vLLM's GPU worker with no GPU.
`docs/reference-suite.md` says what is real and what is replaced."""
