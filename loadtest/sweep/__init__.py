"""How many agents a running server serves."""
