"""Kimi's prompts and output formats. Nothing here imports Ray, vLLM, torch or asyncio."""
