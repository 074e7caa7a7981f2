"""What the server keeps for each API key, in SQLite or PostgreSQL. It knows nothing of the APIs."""
