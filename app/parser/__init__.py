"""The Parser stage: it runs a job on an Engine, and turns the token ids into the reply's bytes."""
