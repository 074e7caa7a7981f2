"""The HTTP APIs. Each has a reader, which makes a `Request`, and a writer for events."""
