"""Made-up tools, conversations, schemas and replies."""
