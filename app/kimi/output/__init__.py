"""Generated token ids as reasoning, text and tool calls."""
