"""OpenAI's completions API: a raw prompt in, raw text out."""
