"""The HTTP APIs. Each is a reader into `Request` and a writer from events."""
