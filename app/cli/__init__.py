"""The `kimi-serve` command."""
