"""Who may use an Engine's KV cache, and who waits."""
