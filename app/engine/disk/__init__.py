"""The disk tier of the KV cache: vLLM's own, with a limit, checksums and a private folder."""
