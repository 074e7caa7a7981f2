"""How the stages call each other: routing, token streams and failover."""
