"""The Engine stage: prompt token ids in, generated token ids out."""
