"""The Renderer stage: a request body in, prompt token ids and a grammar out."""
