"""The parts of the APIs that keep something between requests: responses, conversations, files."""
