"""A conversation as the token ids of a Kimi prompt."""
