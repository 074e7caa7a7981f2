"""Who may call, and how much: API keys, quotas and the replica's own capacity."""
